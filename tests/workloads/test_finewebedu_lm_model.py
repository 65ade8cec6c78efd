import math

import numpy as np
import pytest

import algoray
from algoray.runner.data import BatchShard
from algoray.runner.facts import Setup
from algoray.workloads.finewebedu_lm.facts import FACTS
from tests.workloads.exercises import Tiny
from tests.workloads.parity import FRAMEWORKS, at_full_size, check_parity

quick = pytest.mark.usefixtures("quick_compiling")
in_both = pytest.mark.parametrize("framework", FRAMEWORKS)


@at_full_size(["finewebedu_lm"])
def test_finewebedu_lm_is_the_official_model(name, framework):
    check_parity(name, framework, outputs=False)


def test_perplexity_is_the_exponential_of_the_mean_over_real_tokens():
    def report(loss):
        batch = {"weights": np.float32([[1, 1], [0, 0]])}
        losses = np.float32([[loss - 1, loss + 1], [np.nan, 0]])
        return FACTS.metric.report([FACTS.metric.tally({"loss": losses}, batch, None)] * 2)

    assert report(3.104564) == pytest.approx({"loss": 3.104564, "ppl": 22.2995})
    assert report(1000)["ppl"] == math.inf


@in_both
@pytest.mark.slow
@quick
def test_evaluating_in_pieces_gives_the_loss_of_training(framework, monkeypatch):
    monkeypatch.setattr("algoray.workloads.finewebedu_lm.jax_model._EVAL_POSITIONS", 8)
    monkeypatch.setattr("algoray.workloads.finewebedu_lm.torch_model._EVAL_TOKENS", 96)
    tiny = Tiny("finewebedu_lm", framework)
    batch = tiny.train_batch()
    assert batch["weights"] is None
    losses = tiny.workload.loss_fn(batch["targets"], tiny.logits(tiny.params, batch, "EVAL"))
    assert losses["n_valid_examples"] == 8 * 32
    pieces = tiny.workload.predict(tiny.params, None, batch)["loss"]
    np.testing.assert_allclose(pieces, losses["per_example"], rtol=1e-5)


@in_both
@pytest.mark.slow
@quick
def test_no_position_sees_the_future_even_under_a_negative_scale(framework):
    tiny = Tiny("finewebedu_lm", framework)
    if tiny.jax:
        tiny.params["blocks_0"]["CausalAttn_0"]["attn_scale"] *= -1
    else:
        tiny.params.layers[0].attn.attn_scale.data *= -1
    batch = tiny.source.train_batch(0, 0, BatchShard(8))
    changed = np.where(np.arange(32) < 20, batch["inputs"], 99)
    one_hot = np.eye(512, dtype=np.float32)[changed]
    before, after = (
        np.asarray(tiny.logits(tiny.params, tiny.place(batch | {"inputs": inputs}), "EVAL"))
        for inputs in (batch["inputs"], one_hot)
    )
    np.testing.assert_allclose(before[:, :20], after[:, :20], atol=1e-6)
    assert not np.allclose(before[:, 20], after[:, 20], atol=1e-3)
    outputs = [key for key in tiny.workload.param_shapes if tiny.workload.is_output_params(key)]
    assert outputs == ["embed" if tiny.jax else "embed_tokens.weight"]


@in_both
@pytest.mark.release
def test_bf16_is_near_float32(framework):
    plain, rounded = (
        Tiny("finewebedu_lm", framework, Setup(precision)).evaluate(64)["loss"]
        for precision in ("float32", "bf16")
    )
    assert 0 < abs(plain - rounded) < 0.01


@in_both
@pytest.mark.release
@quick
def test_tiny_finewebedu_lm_overfits(framework):
    before, after = Tiny("finewebedu_lm", framework).overfit(4, steps=100, learning_rate=0.01)
    assert before["ppl"] > 400
    assert after["ppl"] < 1.02


def test_the_small_size_has_ten_million_parameters_besides_the_embedding():
    workload = algoray.load_workload("finewebedu_lm", "pytorch", size="small")
    sizes = {name: weights.numel() for name, weights in workload.build().named_parameters()}
    assert round((sum(sizes.values()) - sizes["embed_tokens.weight"]) / 1e6, 1) == 10.6
