"""What must hold for every workload, at the tiny size on generated data."""

import math

import pytest

from algoray.workloads.registry import base_names, find_facts
from tests.launch import interrupted, steps, train
from tests.shared_files import ROOT

TINY = {"size": "tiny", "synthetic": True, "eval_period": 3600}
CASES = [
    pytest.param(name, framework, marks=pytest.mark.release, id=f"{name}-{framework}")
    for name in base_names()
    for framework in ("jax", "pytorch")
]


def metrics(result):
    return {name: value for name, value in result.metrics.items() if "/" in name}


@pytest.mark.parametrize(("workload", "framework"), CASES)
def test_metrics_do_not_depend_on_workers_or_evaluation_batch(workload, framework, tmp_path):
    """The weights are the initial ones, since the submission does nothing."""
    submission = ROOT / "tests/submissions/idle.py"
    options = {**TINY, **steps(1), "submission": submission}
    size = find_facts(workload, "tiny").batch_size
    one = train(workload, framework, tmp_path / "one", eval_batch_size=size, **options)
    two = train(workload, framework, tmp_path / "two", 2, eval_batch_size=3 * size, **options)
    assert one.weights_digest == two.weights_digest
    assert any(name.startswith("validation/") for name in metrics(one))
    assert metrics(two) == pytest.approx(metrics(one), rel=1e-5, abs=1e-6)


@pytest.mark.parametrize(("workload", "framework"), CASES)
def test_fully_sharded_run_resumes_to_the_same_weights(workload, framework, tmp_path):
    options = {**TINY, **steps(6), "shard": "full", "hparams": {"warmup_factor": 0.0}}
    unbroken = train(workload, framework, tmp_path, 2, **options)
    interrupted(unbroken, after_step=1)
    resumed = train(workload, framework, tmp_path, 2, resume=True, **options)
    assert resumed.preemption_count == 1
    assert resumed.weights_digest == unbroken.weights_digest
    assert metrics(resumed) == metrics(unbroken)


@pytest.mark.release
@pytest.mark.parametrize("workload", base_names())
def test_pmap_era_submission_runs_on_two_devices(workload, tmp_path):
    submission = ROOT / "tests/submissions/jax_pmap.py"
    options = {**TINY, **steps(2), "submission": submission, "devices_per_worker": 2}
    result = train(workload, "jax", tmp_path, **options)
    assert (result.steps, result.ended_by) == (2, "max_steps")


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["jax", "pytorch"])
@pytest.mark.parametrize("workload", base_names())
def test_a_tiny_trial_trains_and_evaluates(workload, framework, tmp_path):
    options = {**TINY, **steps(2), "keep_checkpoints": 0, "hparams": {"warmup_factor": 0.0}}
    result = train(workload, framework, tmp_path, loader_workers=0, **options)
    assert (result.steps, result.ended_by) == (2, "max_steps")
    assert math.isfinite(result.metrics[f"validation/{find_facts(workload).target.metric}"])
