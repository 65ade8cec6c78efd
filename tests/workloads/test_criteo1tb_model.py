import numpy as np
import pytest

import algoray
from tests.workloads.exercises import Tiny, check_dropout
from tests.workloads.parity import FRAMEWORKS, check_parity

quick = pytest.mark.usefixtures("quick_compiling")
pytestmark = pytest.mark.parametrize("framework", FRAMEWORKS)


@pytest.mark.parametrize(
    "name",
    [
        # The base network with a small table; the others take 2 GiB a copy.
        pytest.param("criteo1tb_test", marks=pytest.mark.slow),
        *(
            pytest.param(f"criteo1tb{variant}", marks=pytest.mark.release)
            for variant in ("", "_embed_init", "_layernorm", "_resnet")
        ),
    ],
)
def test_criteo1tb_is_the_official_model(name, framework):
    check_parity(name, framework, outputs=framework == "jax")


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("criteo1tb", "top_mlp.9"),
        ("criteo1tb_layernorm", "top_mlp.13"),
        ("criteo1tb_resnet", "top_mlp.4.module.0"),
    ],
)
def test_the_output_layer_is_the_last_one(name, layer, framework):
    workload = algoray.load_workload(name, framework, size="tiny")
    outputs = [key for key in workload.param_shapes if workload.is_output_params(key)]
    assert outputs == (["Dense_7"] if framework == "jax" else [f"{layer}.weight", f"{layer}.bias"])


@quick
def test_dropout_follows_each_call(framework):
    check_dropout("criteo1tb_resnet", framework)


@quick
def test_batches_have_the_official_form_and_smoothing_is_ignored(framework):
    tiny = Tiny("criteo1tb", framework)
    batch = tiny.train_batch()
    shapes = {key: tuple(value.shape) for key, value in batch.items()}
    weights = {} if tiny.jax else {"weights": (8,)}
    assert shapes == {"inputs": (8, 39), "targets": (8,), **weights}
    logits = tiny.logits(tiny.params, batch, "EVAL")
    plain, smoothed = (tiny.workload.loss_fn(batch["targets"], logits, None, a) for a in (0, 0.5))
    assert np.array_equal(plain["per_example"], smoothed["per_example"])
    assert plain["n_valid_examples"] == 8


@pytest.mark.release
@quick
def test_tiny_criteo1tb_overfits(framework):
    before, after = Tiny("criteo1tb", framework).overfit(32, steps=150, learning_rate=0.01)
    assert before["loss"] > 0.3
    assert after["loss"] < 0.001
