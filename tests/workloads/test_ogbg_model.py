import math
from dataclasses import replace

import numpy as np
import pytest

import algoray
from algoray.datasets.ogbg.packs import GraphsTuple, official_packs
from algoray.runner.data import BatchShard
from algoray.workloads.ogbg.metrics import figures
from algoray.workloads.registry import find_facts
from tests.launch import steps, train
from tests.workloads.exercises import Tiny, check_dropout
from tests.workloads.parity import FRAMEWORKS, check_parity

quick = pytest.mark.usefixtures("quick_compiling")
in_both = pytest.mark.parametrize("framework", FRAMEWORKS)
TASKS = [
    "1@2 0@1 1@-0.5 0@-1 ?@4 0@0",
    "0@0.5 ?@3 1@0.5 0@-1 1@-2 0@-1.5",
    "1@1 1@-2 ?@0 0@1 0@-3 1@0.25",
    "0@-1 0@0.5 0@-2 ?@1 0@-0.5 0@-3",
    "?@0 1@1 1@-1 1@2 1@0.5 1@-2",
]


def scored(tasks, official=True):
    cells = [[cell.replace("?", "-1").split("@") for cell in task.split()] for task in tasks]
    labels, logits = np.array(cells, np.float32).T
    return figures(logits, labels.astype(np.int8), official=official)


@in_both
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("ogbg", marks=pytest.mark.slow),
        *(
            pytest.param(f"ogbg_{variant}", marks=pytest.mark.release)
            for variant in ("gelu", "silu", "model_size")
        ),
    ],
)
def test_ogbg_is_the_official_model(name, framework):
    def as_graphs(batch):
        return {**batch, "inputs": GraphsTuple(**batch["inputs"], globals={})}

    check_parity(name, framework, adapt_batch=as_graphs, outputs=framework == "pytorch")


@pytest.mark.parametrize(("name", "key"), [("ogbg", "Dense_15"), ("ogbg_model_size", "Dense_18")])
def test_the_output_layer_is_the_last_one(name, key):
    workload = algoray.load_workload(name, "jax")
    assert [key for key in workload.param_shapes if workload.is_output_params(key)] == [key]


@pytest.mark.parametrize(
    ("tasks", "figure"),
    [
        (TASKS[:1], 0.75),
        (TASKS[1:2], 0.45),
        (TASKS[2:3], 0.6388889),
        (TASKS[3:4], math.nan),
        (TASKS[4:], 1),
        (["1@30 0@20"], 0.5),
        (["1@nan 0@0"], math.nan),
    ],
)
def test_average_precision_is_the_official_figure(tasks, figure):
    assert scored(tasks)["mean_average_precision"] == pytest.approx(figure, abs=1e-7, nan_ok=True)


def test_a_task_with_only_positives_counts_only_officially():
    assert list(scored(TASKS[:4]).values()) == pytest.approx([0.6129630, 0.65, 0.6912671])
    assert list(scored(TASKS).values()) == pytest.approx([0.7097222, 0.64, 0.7271920])
    assert scored(TASKS, official=False)["mean_average_precision"] == pytest.approx(0.6129630)


@in_both
def test_smoothing_is_spread_over_the_tasks(framework):
    import torch

    workload = algoray.load_workload("ogbg", framework, size="tiny")
    array = np.asarray if framework == "jax" else torch.tensor
    labels, logits = array(np.eye(1, 128, dtype="f4")), array(np.full((1, 128), 2, "f4"))
    losses = workload.loss_fn(labels, logits, None, 0.1)
    assert np.asarray(losses["per_example"])[0, :2] == pytest.approx([0.3253656, 2.1253655])
    assert losses["n_valid_examples"] == 128
    with pytest.raises(ValueError, match="one shape"):
        workload.loss_fn(labels, logits, labels[0])
    with pytest.raises(ValueError, match="no model state"):
        workload.model_fn(None, {}, {}, None, None, False)


def test_the_official_subset_is_the_same_for_any_batch_and_workers():
    tiny = Tiny("ogbg", "pytorch")
    tiny.source = replace(tiny.facts.dataset, official_eval_batch=64).synthetic()
    report = tiny.evaluate(64)
    assert abs(report["mean_average_precision"] - report["full_mean_average_precision"]) > 1e-3
    for batch_size, workers in [(10, 2), (96, 3), (256, 1)]:
        assert tiny.evaluate(batch_size, workers) == pytest.approx(report, rel=1e-5)


def test_pytorch_gets_its_own_pack_in_the_official_types():
    import torch

    tiny = Tiny("ogbg", "pytorch")
    batch = tiny.place(tiny.source.train_batch(0, 0, BatchShard(32, rank=1, workers=2)))
    graphs = batch["inputs"]
    assert (graphs.nodes.shape, graphs.edges.shape, graphs.globals) == ((417, 9), (896, 3), {})
    assert {part.dtype for part in (*graphs[2:4], *graphs[5:])} == {torch.int64}
    assert (batch["weights"].dtype, batch["weights"].shape) == (torch.bool, (17, 128))
    assert graphs.senders.max() < 417


@pytest.mark.slow
@quick
def test_each_device_under_pmap_computes_what_the_joined_packs_do():
    import jax

    tiny = Tiny("ogbg", "jax")
    batch = tiny.source.train_batch(0, 0, BatchShard(32, devices_per_worker=2))
    split = jax.tree.map(lambda leaf: leaf.reshape(2, -1, *leaf.shape[1:]), batch)

    def forward(batch):
        return tiny.logits(tiny.params, batch, "EVAL")

    apart = jax.jit(jax.vmap(forward))(tiny.workload.finish_per_device(split))
    np.testing.assert_allclose(apart.reshape(-1, 128), jax.jit(forward)(batch), atol=1e-4)


@in_both
@pytest.mark.slow
@quick
def test_dropout_follows_each_call(framework):
    check_dropout("ogbg", framework)


@in_both
@pytest.mark.release
@quick
def test_tiny_ogbg_overfits(framework):
    before, after = Tiny("ogbg", framework).overfit(16, steps=120, learning_rate=0.01)
    assert before["mean_average_precision"] < 0.7
    assert after["mean_average_precision"] > 0.999


def test_the_shapes_tell_how_many_packs_were_joined():
    source = find_facts("ogbg").dataset.synthetic()
    for devices in (1, 2, 3, 4):
        graphs = source.train_batch(0, 0, BatchShard(24 * devices, 0, 1, devices))["inputs"]
        assert official_packs(graphs) == devices
    # These packs have grown to hold the largest molecule.
    assert official_packs(source.train_batch(0, 0, BatchShard(4, 0, 1, 4))["inputs"]) is None


@pytest.mark.release
def test_four_devices_that_each_keep_to_their_pack_learn_what_one_does(tmp_path):
    options = {"size": "tiny", "synthetic": True, "submission": "nesterov", **steps(3)}
    options["hparams"] = {"dropout_rate": 0.0, "warmup_factor": 0.0}
    one, four = (
        train("ogbg", "jax", tmp_path / str(n), devices_per_worker=n, **options) for n in (1, 4)
    )
    assert four.metrics["validation/loss"] == pytest.approx(one.metrics["validation/loss"], 1e-4)
