import jax
import numpy as np
import pytest
import torch

import algoray
from algoray.algorithms.registry import built_in, names
from algoray.runner.data import BatchShard
from tests.algorithms.stepping import Stepper
from tests.launch import steps, train


def five_steps(name, workload, framework, params, place):
    # The default warm-ups would leave five steps too short to tell algorithms apart. The published
    # Muons differ between the frameworks.
    point = {"warmup_factor": 0.0} | ({"rule": "natural"} if name == "muon" else {})
    run = Stepper(built_in(name, framework), workload, point, params)
    source = workload.facts.dataset.synthetic()
    for step in range(5):
        batch = source.train_batch(0, step, BatchShard(256))
        # Official pixels reach 827, where training is chaotic and magnifies any rounding.
        run.step(workload.finish_batch(place({**batch, "inputs": batch["inputs"] / 255})))
    return run.params


def as_pytorch(params):
    return [np.array(layer[part]).T for layer in params.values() for part in ("kernel", "bias")]


@pytest.mark.parametrize("name", names())
def test_both_frameworks_take_the_same_steps_on_mnist(name):
    in_jax, in_torch = (algoray.load_workload("mnist", f) for f in ("jax", "pytorch"))
    params, _ = in_jax.init_model_fn(jax.random.PRNGKey(0))
    model, _ = in_torch.init_model_fn([0, 0])
    start = as_pytorch(params)
    for parameter, values in zip(model.parameters(), start, strict=True):
        parameter.data.copy_(torch.from_numpy(values))
    wanted = as_pytorch(five_steps(name, in_jax, "jax", params, lambda batch: batch))
    five_steps(name, in_torch, "pytorch", model, lambda b: jax.tree.map(torch.tensor, b))
    for parameter, values, initial in zip(model.parameters(), wanted, start, strict=True):
        apart = np.linalg.norm(parameter.detach().numpy() - values)
        assert apart < 1e-3 * np.linalg.norm(values - initial)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["muon", "schedule_free_adamw", "nesterov"])
@pytest.mark.parametrize("framework", [pytest.param("jax", marks=pytest.mark.release), "pytorch"])
def test_sharding_changes_no_algorithm(name, framework, tmp_path):
    """Three workers, so that PyTorch's rows split unevenly."""
    point = {"warmup_factor": 0.0, "grad_clip": 0.1}
    options = {"submission": name, "hparams": point, "batch_size": 48, **steps(10)}
    losses = [
        train("digits", framework, tmp_path / shard, workers, shard=shard, **options).metrics[
            "validation/loss"
        ]
        for shard, workers in (("none", 1), ("optimizer", 3), ("full", 3))
    ]
    assert losses[1:] == pytest.approx([losses[0]] * 2, abs=1e-5)
