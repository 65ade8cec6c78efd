"""Logging, divergence, a step's parts, and optimizers that are given as objects."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import algoray
from tests.launch import interrupted, steps

# Each logs its own count of steps, and breaks one tensor in step 130.
COUNTING = {
    "pytorch": """
import torch
import algoray

class Mine(torch.optim.SGD):
    def __init__(self, params, lr=0.1):
        super().__init__(params, lr)
        self.count = 0
        algoray.log({"made": 1})

    @torch.no_grad()
    def step(self):
        super().step()
        algoray.log({"count": torch.tensor(self.count), "constant": 7})
        if self.count == 130:
            self.param_groups[0]["params"][3].fill_(torch.nan)
        self.count += 1
""",
    "jax": """
import jax
import jax.numpy as jnp
import optax
import algoray

def Mine(learning_rate=0.1):
    def update(grads, count, params=None):
        jax.lax.cond(count >= 0, lambda: algoray.log({"count": count}), lambda: None)
        algoray.log({"constant": 7})
        updates = jax.tree.map(lambda g: -learning_rate * g, grads)
        updates["Dense_1"]["bias"] += jnp.where(count == 130, jnp.nan, 0)
        return updates, count + 1

    return optax.GradientTransformation(lambda _: jnp.zeros((), int), update)
""",
}
BROKEN = {"pytorch": "net.layer2.bias", "jax": "Dense_1/bias"}
both = pytest.mark.parametrize(
    "framework", [pytest.param("jax", marks=pytest.mark.slow), "pytorch"]
)


def run(framework, tmp_path, **options):
    (tmp_path / "mine.py").write_text(COUNTING[framework])
    options = {"in_process": True, "seed": 0, "quiet": True, "overwrite": True} | options
    return algoray.run(
        "digits", optimizer=f"{tmp_path}/mine.py:Mine", out=tmp_path / "r", **options
    )


def column(result, name):
    with Path(result.folder, "measurements.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row.get(name)]
    return [(int(row["global_step"]), float(row[name])) for row in rows]


@both
def test_what_an_optimizer_logs_is_kept_at_its_step_across_a_resume(framework, tmp_path):
    options = {"set": {"log_every": 4}, "eval_every_steps": 5, **steps(10)}
    interrupted(run(framework, tmp_path, **options), after_step=5)
    result = run(framework, tmp_path, resume=True, overwrite=False, **options)
    assert column(result, "count") == [(step, step) for step in range(10)]
    assert column(result, "constant") == [(step, 7) for step in range(10)]
    assert column(result, "made") == ([(0, 1)] if framework == "pytorch" else [])
    # The warm-up has 200 steps, and under plain descent an update is the rate times the gradient.
    rates = [0.1 / 200, 0.4 / 200, 0.8 / 200]
    assert column(result, "learning_rate") == list(
        zip((0, 4, 8), map(pytest.approx, rates), strict=True)
    )
    norms = zip(column(result, "update_norm"), column(result, "grad_norm"), strict=True)
    assert [moved[1] / gradient[1] for moved, gradient in norms] == pytest.approx(rates, rel=1e-2)
    wanted = {"learning_rate": 0.1, "schedule": "cosine", "warmup_factor": 0.05, "log_every": 4}
    assert wanted.items() <= result.hyperparameters.items()


def test_logging_refuses_the_names_of_evaluations_and_is_idle_outside_a_trial():
    assert algoray.log({"fine": 1}) is None
    with pytest.raises(algoray.UsageError, match="validation/loss"):
        algoray.log({"validation/loss": 0})


@both
def test_a_diverged_trial_says_where_and_how_to_be_exact(framework, tmp_path):
    found = run(framework, tmp_path, eval_every_steps=190, **steps(400)).divergence
    assert (found.earliest_step, found.latest_step) == (130, 131)
    assert found.rerun_with == "--seed 0 --max-steps 132 --set log_every=1"
    exact = run(framework, tmp_path, set={"log_every": 1}, **steps(132)).divergence
    assert (exact.earliest_step, exact.latest_step, exact.rerun_with) == (130, 130, None)
    assert exact.tensor == f"the update of {BROKEN[framework]}"


@both
def test_a_profile_splits_the_step_and_counts_the_states_bytes(framework, tmp_path):
    options = {"in_process": True, "seed": 0, "quiet": True, **steps(12)}
    result = algoray.run("digits", framework, "adamw", profile=True, out=tmp_path / "a", **options)
    weights = 64 * 128 + 128 + 128 * 10 + 10
    assert result.optimizer_state_bytes == 2 * 4 * weights + (4 if framework == "jax" else 0)
    assert list(result.step_parts_s) == ["forward", "backward", "optimizer"]
    assert result.step_parts_s["forward"] > 0


@pytest.mark.slow
def test_bench_step_takes_an_optimizer(say):
    line = "bench step digits --optimizer torch.optim.SGD --set momentum=0.9 --in-process --json"
    (row,) = json.loads(say(f"{line} --steps 3 --warm-up 2"))["steps"]
    assert (row["framework"], row["optimizer_state_bytes"]) == ("pytorch", 4 * 9610)
    assert row["step_parts_s"]["backward"] > 0


def test_an_installed_class_is_the_same_as_its_name(tmp_path):
    options = {"in_process": True, "seed": 0, "quiet": True, **steps(3)}
    result = algoray.run("digits", optimizer=torch.optim.AdamW, out=tmp_path, **options)
    assert (result.submission, result.framework) == ("torch.optim.AdamW", "pytorch")
    with pytest.raises(algoray.UsageError, match="Give the class or the function"):
        algoray.run("digits", optimizer=torch.optim.SGD([torch.zeros(1)]), out=tmp_path)


NOTEBOOK = {
    "pytorch": """
import torch
PULL = 0.9

def blended(m, g):
    return m.lerp_(g, 1 - PULL)

class Mine(torch.optim.Optimizer):
    def __init__(self, params, lr=0.5):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for w in self.param_groups[0]["params"]:
            m = blended(self.state[w].setdefault("m", torch.zeros_like(w)), w.grad)
            w -= self.param_groups[0]["lr"] * m
""",
    "jax": """
from typing import NamedTuple
import jax, optax

class State(NamedTuple):
    m: object

def Mine(learning_rate=0.5):
    def update(grads, state, params=None):
        m = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, state.m, grads)
        return jax.tree.map(lambda m: -learning_rate * m, m), State(m)

    return optax.GradientTransformation(lambda w: State(optax.tree.zeros_like(w)), update)
""",
}
CELL = """
import algoray
options = dict(in_process=True, seed=0, step_hint=8, eval_every_steps=4, stop_at_target=False)
print(algoray.run("digits", optimizer=Mine, resume=True, quiet=True, **options).to_json())
"""


@pytest.mark.slow
@pytest.mark.parametrize("framework", [pytest.param("jax", marks=pytest.mark.release), "pytorch"])
def test_an_optimizer_without_a_file_trains_and_resumes_in_another_process(framework, tmp_path):
    def in_a_new_kernel(cells):
        done = subprocess.run(
            [sys.executable, "-"], input=cells, cwd=tmp_path, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return algoray.Result(**json.loads(done.stdout))

    first = in_a_new_kernel(NOTEBOOK[framework] + CELL)
    assert (first.submission, first.framework) == ("notebook.Mine", framework)
    (tmp_path / "mine.py").write_text(NOTEBOOK[framework])
    from_file = in_a_new_kernel(CELL.replace("=Mine", '="mine.py:Mine"'))
    assert from_file.weights_digest == first.weights_digest
    interrupted(first, after_step=4)
    again = in_a_new_kernel("\n\n" + NOTEBOOK[framework] + CELL)
    assert (again.preemption_count, again.weights_digest) == (1, first.weights_digest)
