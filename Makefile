PYTHON ?= python3
BIN := .venv/bin
TWO_AT_ONCE := --numprocesses 2 --dist loadfile
# A Ray keeps two cores busy by itself, so these run alone.
ON_RAY := tests/cluster tests/compat/test_other_nodes.py tests/test_benchmarks.py

.PHONY: setup demo test test-slow test-release test-oldest-ray lint gpu-check

setup: .venv/installed

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/algoray run digits --workers 2 --device cpu --out results/demo --overwrite

test: setup
	$(BIN)/pytest $(TWO_AT_ONCE)

test-slow: setup
	$(BIN)/pytest -m "slow and not release" $(TWO_AT_ONCE) $(addprefix --ignore ,$(ON_RAY))
	$(BIN)/pytest -m "slow and not release" $(ON_RAY)

test-release: setup
	$(BIN)/pytest -m release $(TWO_AT_ONCE) $(addprefix --ignore ,$(ON_RAY))
	$(BIN)/pytest -m release $(ON_RAY)
	$(MAKE) test-oldest-ray

# The oldest Ray that is supported, in front of the one that is installed.
OLDEST_RAY := $(CURDIR)/.venv/ray-2.59
test-oldest-ray: setup
	test -d $(OLDEST_RAY) || $(BIN)/pip install --quiet --no-deps --target $(OLDEST_RAY) 'ray==2.59.*'
	PYTHONPATH=$(OLDEST_RAY):$(CURDIR) $(BIN)/pytest -m "not release" tests/cluster

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It installs nothing, since the machine may be offline: it uses .venv if there is one.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)
