PYTHON ?= python3
BIN := .venv/bin
PYTEST = $(BIN)/pytest --durations 10
TWO_AT_ONCE := --numprocesses 2 --dist loadfile

.PHONY: setup demo test test-slow test-release test-oldest-ray test-newest-jax a100 lint gpu-check

# Where PYTHONDONTWRITEBYTECODE is set, each of the tests' many processes would compile the source.
setup: .venv/installed
	$(BIN)/python -m compileall -q algoray/*/ algoray/*.py

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

demo: setup
	$(BIN)/algoray run digits --workers 2 --device cpu --out results/demo --overwrite

test: setup
	$(PYTEST) $(TWO_AT_ONCE)

test-slow: setup
	$(PYTEST) -m "slow and not release" $(TWO_AT_ONCE)

test-release: setup .venv/xla-cuda
	command -v pdflatex && command -v slurmctld || { apt-get update -qq && \
		apt-get install -qq --yes --no-install-recommends texlive-latex-base slurmctld slurmd slurm-client munge; }
	$(PYTEST) -m release $(TWO_AT_ONCE)
	$(MAKE) test-oldest-ray test-newest-jax

# The oldest Ray that is supported, in front of the one that is installed.
OLDEST_RAY := $(CURDIR)/.venv/ray-2.59
test-oldest-ray: setup
	test -d $(OLDEST_RAY) || $(BIN)/pip install --quiet --no-deps --target $(OLDEST_RAY) 'ray==2.59.*'
	PYTHONPATH=$(OLDEST_RAY):$(CURDIR) $(BIN)/pytest -m "not release" tests/cluster

# The newest JAX that is supported needs Python 3.12. This environment also lacks what a borrowed
# GPU machine may lack, and `gpu-check` must do without.
NEWEST := .venv/python-3.12
$(NEWEST)/installed: pyproject.toml
	test -d $(NEWEST) || micromamba create --quiet --yes --prefix $(CURDIR)/$(NEWEST) --channel conda-forge python=3.12 pip
	$(NEWEST)/bin/pip install --quiet --editable '.[jax,torch,workloads]' 'jax==0.11.*' pytest hypothesis pytest-timeout
	$(NEWEST)/bin/pip uninstall --quiet --yes ray tensorflow-datasets ruamel.yaml
	touch $@

test-newest-jax: $(NEWEST)/installed
	$(NEWEST)/bin/pytest -m "not release" -k jax tests/trainers tests/formats
	rm -f $(NEWEST)/gpu-check.json
	$(MAKE) gpu-check BIN=$(NEWEST)/bin ARGS="--tiny --minutes 30 --out $(NEWEST)/gpu-check.json"

# XLA's compiler for GPUs, in a folder of its own so that no other test's JAX loads it.
.venv/xla-cuda: .venv/installed
	rm -rf $@
	jax=$$($(BIN)/python -c 'import jax; print(jax.__version__)') && $(BIN)/python -m pip install --quiet --no-deps \
		--target $@ jax-cuda13-plugin==$$jax jax-cuda13-pjrt==$$jax \
		'nvidia-cuda-nvcc==13.0.*' 'nvidia-cuda-crt==13.0.*' 'nvidia-nvvm==13.0.*'

a100: .venv/xla-cuda
	PYTHONPATH=.venv/xla-cuda $(BIN)/python benchmarks/cpu_proofs/a100.py $(ARGS)

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# It installs nothing, since the machine may be offline: it uses .venv if there is one.
gpu-check:
	$(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)
