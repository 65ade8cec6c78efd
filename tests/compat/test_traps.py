"""The habits of published submissions, on one worker and on two."""

import pytest

from tests.launch import interrupted, steps, train
from tests.submitting import notes, rows, submission

ONE_AND_TWO = pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
COMMON = """
import collections
from algoperf import random_utils, spec
from algorithmic_efficiency import param_utils

Lookahead = collections.namedtuple("Lookahead", "count")
plain_update = update_params


def get_batch_size(workload_name):
    raise ValueError(workload_name)


@before("init_optimizer_state")
def _(workload, params, model_state, hyperparameters, rng):
    assert workload.metrics_logger is None and not hasattr(hyperparameters, "grad_clip")
    assert type(hyperparameters.every) is int and hyperparameters.fused is True
    assert random_utils.split(rng, 3).shape == (3, 2)


def data_selection(workload, input_queue, *_):
    return input_queue


def update_params(batch, global_step, eval_results, train_state, **others):
    assert (others["workload"].metrics_logger is None) == (rank() > 0)
    note([global_step, eval_results, dict(train_state)])
    if global_step == 6:
        raise spec.TrainingCompleteError
    next(batch)
    return plain_update(batch=next(batch), **others)
"""


@ONE_AND_TWO
@pytest.mark.parametrize("framework", ["jax", "pytorch"])
def test_the_calling_convention(framework, workers, tmp_path):
    path = submission(tmp_path, framework, COMMON)
    point = {"every": 3, "fused": True, "misspelt": 1}
    options = {"ruleset": "external", "hparams": point, "eval_period": 1e-6}
    result = train("digits", framework, tmp_path, workers, submission=path, **options)
    assert (result.steps, result.ended_by, result.batch_size) == (7, "submission", 64)
    assert "default batch size of 64" in result.warnings[0] and "misspelt" in result.warnings[1]
    seen = [notes(path, rank) for rank in range(workers)]
    assert all(each == seen[0] for each in seen)
    _, eval_results, train_state = seen[0][-1]
    assert [step for step, _ in eval_results] == [row["global_step"] for row in rows(result)[:-1]]
    assert train_state["accumulated_submission_time"] >= eval_results[-1][1]["score"] > 0
    assert seen[0][0][2]["last_eval_time"] == 0


JAX_HABITS = """
import chex, jraph, numpy as np, jax.numpy as jnp
from absl import logging
from algoperf import jax_sharding_utils, param_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

OWN = NamedSharding(Mesh(jax.devices(), ("batch",)), PartitionSpec("batch"))


@jax.tree_util.register_pytree_node_class
class OnHost:
    def __init__(self, arrays):
        self.arrays = arrays

    def tree_flatten(self):
        return (), self.arrays

    @classmethod
    def tree_unflatten(cls, arrays, _):
        return cls(arrays)


def init_optimizer_state(workload, params, model_state, hyperparameters, rng):
    assert hyperparameters is None
    assert param_utils.jax_param_types(workload.param_shapes) == workload.model_params_types
    zeros = jax.tree_map(lambda shape: jnp.zeros(shape.shape_tuple), workload.param_shapes)
    init, update = optax.sgd(0.1, momentum=0.9)
    state = {"slots": jax_sharding_utils.replicate(init(zeros)), "later": None}
    return {**state, "host": OnHost(np.zeros(2))}, update


def step(workload, update, slots, params, batch, rng, rate, smoothing):
    def mean_loss(params):
        mode = spec.ForwardPassMode.TRAIN
        logits, _ = workload.model_fn(params, batch, None, mode, rng, True, dropout_rate=rate)
        losses = workload.loss_fn(batch["targets"], logits, label_smoothing=smoothing)
        return losses["summed"] / losses["n_valid_examples"]

    loss, grads = jax.value_and_grad(mean_loss)(params)
    updates, slots = update(jax.tree.map(lambda g: jnp.clip(g, a_min=-1), grads), slots)
    return slots, optax.apply_updates(params, updates), loss


def update_params(workload, optimizer_state, current_param_container, batch, rng, global_step, **_):
    (state, update), same = optimizer_state, jax_sharding_utils.get_replicate_sharding()
    assert batch["inputs"].shape == (64, 64) and batch["inputs"].sharding.is_equivalent_to(OWN, 2)
    workload.model_fn(current_param_container, batch, None, spec.ForwardPassMode.TRAIN, rng, False)
    slots, params, loss = jax.jit(
        step,
        static_argnums=(0, 1),
        donate_argnums=(2, 3),
        in_shardings=(same, same, OWN, same, same, same),
        out_shardings=same,
    )(workload, update, state["slots"], current_param_container, batch, rng, 0.0, 0.1)
    if loss > 0:
        state["host"].arrays += jax.device_get(params)["Dense_0"]["bias"][:2]
    if workload.metrics_logger is not None:
        workload.metrics_logger.append_scalar_metrics({"loss": loss}, global_step)
    note([state["host"].arrays.tolist(), state["later"] is None])
    return ({**state, "slots": slots}, update), params, None


def prepare_for_eval(optimizer_state, current_param_container, **_):
    params = jax.jit(lambda same: same, donate_argnums=0)(current_param_container)
    state, update = optimizer_state
    return ({**state, "later": jax.tree.map(jnp.zeros_like, params)}, update), params, None
"""

PYTORCH_HABITS = """
import torch.distributed as dist, torch.distributed.nn as dist_nn
from algoperf import pytorch_utils

USE_DDP = pytorch_utils.pytorch_setup()[0]
RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
assert USE_DDP == (WORLD > 1) and int(os.environ["LOCAL_RANK"]) == RANK


class Spread(torch.optim.Optimizer):
    # Each rank keeps the momentum of every WORLD-th parameter.
    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.calls = 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        params, lr = self.param_groups[0]["params"], self.param_groups[0]["lr"]
        for first in range(0, len(params), WORLD):
            group = params[first : first + WORLD]
            mine, grads = group[RANK], [p.grad for p in group]
            work = dist.reduce_scatter(mine.grad, grads, op=dist.ReduceOp.AVG, async_op=True)
            work.get_future().wait()
            momentum = self.state[mine].setdefault("m", torch.zeros_like(mine))
            mine.sub_(momentum.mul_(0.9).add_(mine.grad), alpha=lr)
            dist.all_gather(group, mine)


class Average:
    def __init__(self):
        self.seen = []


def init_optimizer_state(workload, model, model_state, hyperparameters, rng):
    assert isinstance(model, torch.nn.parallel.DistributedDataParallel) == USE_DDP
    assert not any(name.startswith("module.") for name in workload.param_shapes)
    optimizer = Spread(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1))
    return {"optimizer": optimizer, "scheduler": scheduler, "average": Average(), "count": 0}


def update_params(workload, optimizer_state, current_param_container, batch, rng, global_step, **_):
    model, state = current_param_container, optimizer_state
    model.require_backward_grad_sync = False
    state["optimizer"].zero_grad()
    logits, _ = workload.model_fn(
        params=model,
        augmented_and_preprocessed_input_batch=batch,
        model_state=None,
        mode=spec.ForwardPassMode.TRAIN,
        rng=rng,
        update_batch_norm=True,
    )
    assert model.training
    losses = workload.loss_fn(label_batch=batch["targets"], logits_batch=logits)
    summed, count = losses["summed"], losses["n_valid_examples"]
    if USE_DDP:
        summed, count = dist_nn.all_reduce(summed), dist_nn.all_reduce(count)
    (summed / count).backward()
    state["optimizer"].step()
    state["scheduler"].step()
    state["count"] += 1
    state["average"].seen.append(torch.rand(()))
    if workload.metrics_logger is not None:
        workload.metrics_logger.append_scalar_metrics({"loss": summed / count}, global_step)
    note([state["count"], state["optimizer"].calls, float(sum(state["average"].seen))])
    return state, model, None
"""


def logged_losses(result):
    return [row["loss"] for row in rows(result, "measurements.csv") if "loss" in row]


@pytest.mark.parametrize(
    ("framework", "base", "added"),
    [
        pytest.param("jax", "jax", JAX_HABITS, id="jit", marks=pytest.mark.slow),
        pytest.param("jax", "jax_pmap", "", id="pmap", marks=pytest.mark.release),
        pytest.param("pytorch", "pytorch", PYTORCH_HABITS, id="pytorch"),
    ],
)
def test_habits_train_alike_on_one_worker_and_two_and_survive_a_resume(
    framework, base, added, tmp_path
):
    path = submission(tmp_path, base, added)
    options = {"submission": path, "eval_period": 3600, **steps(5)}
    losses = []
    for workers in (1, 2):
        out = tmp_path / str(workers)
        unbroken = train("digits", framework, out, workers, **options)
        losses.append(logged_losses(unbroken))
        before = notes(path) if added else None
        interrupted(unbroken, after_step=1)
        resumed = train("digits", framework, out, workers, resume=True, **options)
        assert resumed.weights_digest == unbroken.weights_digest
        assert logged_losses(resumed) == losses[-1]
        assert not added or notes(path) == before[1:]
    assert len(losses[0]) == 5 and losses[1] == pytest.approx(losses[0], abs=1e-5)


@pytest.mark.slow
def test_pmap_gets_a_device_axis_its_dropout_rate_and_other_keys_on_each_host(tmp_path):
    added = """
    @before("update_params")
    def _(batch, current_param_container, rng, **_):
        kernel = current_param_container["Dense_0"]["kernel"]
        note([batch["inputs"].shape, kernel.shape, len(kernel.sharding.device_set), rng.tolist()])
    """
    path = submission(tmp_path, "jax_pmap", added)
    options = {"ruleset": "external", "hparams": {"dropout_rate": 0.25}, "devices_per_worker": 2}
    result = train("digits", "jax", tmp_path, 2, submission=path, **options, **steps(2))
    (*first, first_key), (*second, second_key) = notes(path, 0)[1], notes(path, 1)[1]
    assert first == second == [[2, 16, 64], [2, 64, 128], 2]
    assert first_key != second_key
    assert rows(result, "measurements.csv")[0]["dropout"] == 0.25


def test_each_trial_has_its_own_temporary_folder_and_module_globals(tmp_path):
    added = """
    import tempfile
    STEPS = []

    @before("update_params")
    def _(**_):
        STEPS.append(1)
        note([len(STEPS), tempfile.gettempdir()])
    """
    import algoray

    path = submission(tmp_path, "pytorch", added)
    for out in "ab":
        algoray.run("digits", submission=path, out=tmp_path / out, in_process=True, **steps(1))
    (first, first_folder), (second, second_folder) = notes(path)
    assert first == second == 1 and first_folder != second_folder
