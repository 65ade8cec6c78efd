import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

from algoray.runner.data import BatchShard
from algoray.runner.facts import Setup
from algoray.workloads.registry import build_workload, find_facts
from algoray.workloads.wmt.facts import length_penalty
from algoray.workloads.wmt.masks import visible
from tests.workloads.exercises import Tiny, check_dropout
from tests.workloads.parity import at_full_size, check_parity, fill

quick = pytest.mark.usefixtures("quick_compiling")
VARIANTS = ("wmt_post_ln", "wmt_attention_temp", "wmt_glu_tanh")


@at_full_size(["wmt"], VARIANTS)
def test_wmt_is_the_official_model(name, framework):
    check_parity(name, framework)


def search_tables(framework, tables_BLVV):
    """Search with a decoder whose logits depend on the position and the last token."""
    rows, length = tables_BLVV.shape[:2]
    row_B1 = np.arange(rows)[:, None]
    if framework == "jax":
        import jax.numpy as jnp

        from algoray.workloads.wmt.jax_search import beam_search

        tables = jnp.asarray(tables_BLVV)
        found = beam_search(lambda c, last, at, _: (tables[row_B1, at, last], c), (), rows, length)
    else:
        import torch

        from algoray.workloads.wmt.torch_search import beam_search

        tables = torch.from_numpy(tables_BLVV)
        found = beam_search(lambda last, at, _: tables[row_B1, at, last], rows, length, "cpu")
    return [np.asarray(part) for part in found]


def plain_search(next_logits, length):
    """The benchmark's search for one row, with no cache and no early stop."""
    live, finished = [(0.0, [])], []
    for n in range(1, length):
        grown = [
            (score + step, [*ids, token])
            for (score, ids), logits in zip(live, next_logits([i for _, i in live]), strict=True)
            for token, step in enumerate(log_softmax(logits.astype(float)))
        ]
        best = sorted(grown, reverse=True)[:8]
        finished += [(score / length_penalty(n), ids) for score, ids in best if ids[-1] == 2]
        live = [(score, ids) for score, ids in best if ids[-1] != 2][:4]
    score, ids = max(finished or live)
    return ids + [0] * (length - 1 - len(ids)), score


@quick
def test_beam_search_gives_the_official_answers(framework):
    tables = np.stack([fill(f"beam/{number}", [10, 8, 8], 0, 2) for number in (0, 1, 3, 5)])
    tables[:, :3, :, 2] -= 6
    answers, scores = search_tables(framework, tables)
    assert answers.tolist() == [
        [0, 7, 3, 4, 0, 6, 2, 0, 0],
        [4, 0, 5, 0, 5, 2, 0, 0, 0],
        [7, 6, 3, 0, 2, 0, 0, 0, 0],
        [5, 5, 1, 7, 2, 0, 0, 0, 0],
    ]
    assert scores == pytest.approx([-3.54253, -2.75288, -2.64363, -2.41647], abs=1e-5)


@quick
def test_stopping_early_never_changes_an_answer(framework):
    rng = np.random.default_rng(0)
    tables = rng.normal(0, 3, (60, 24, 12, 12)).astype(np.float32)
    # From rows that end at once to rows that never do.
    tables[..., 2] += np.linspace(4, -20, len(tables))[:, None, None]
    expected = [
        plain_search(lambda live, t=table: [t[len(ids), ([0, *ids])[-1]] for ids in live], 24)[0]
        for table in tables
    ]
    assert 0 < sum(2 not in ids for ids in expected) < len(expected)
    assert search_tables(framework, tables)[0].tolist() == expected
    # These stop early, since no row of their batch keeps the search going.
    assert search_tables(framework, tables[:8])[0].tolist() == expected[:8]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("wmt", marks=pytest.mark.slow),
        *(pytest.param(name, marks=pytest.mark.release) for name in VARIANTS),
    ],
)
@quick
def test_the_cache_gives_what_decoding_from_the_start_gives(name, framework, monkeypatch):
    import jax
    import torch

    facts = find_facts(name, "tiny")
    facts = replace(facts, model=replace(facts.model, layers=2, length=10, vocabulary=16))
    monkeypatch.setattr("tests.workloads.exercises.find_facts", lambda *_: facts)
    tiny = Tiny(name, framework)
    params = tiny.params

    # An untrained model repeats one token. With noise, beams overtake each other.
    noise_LVV = fill("noise", [10, 16, 16], 0, 6) - np.float32(8) * (np.arange(16) == 2)
    model = sys.modules[type(tiny.workload).__module__]
    search = model.beam_search

    def noisy_search(step, *rest):
        def jax_step(cache, last, at, slots):
            logits, cache = step(cache, last, at, slots)
            return logits + jax.numpy.asarray(noise_LVV)[at, last], cache

        def torch_step(last, at, slots):
            return step(last, at, slots) + torch.from_numpy(noise_LVV)[at, last]

        # The score shows a wrong entry of the cache, even where the answer survives it.
        return [search(jax_step if tiny.jax else torch_step, *rest)]

    monkeypatch.setattr(model, "beam_search", noisy_search)
    inputs = np.array([[5, 9, 0, 7, 2, 0], [4, 2, 0, 0, 0, 0], [8, 8, 3, 11, 12, 2]])
    inputs = np.tile(inputs, (jax.device_count(), 1))
    batch = tiny.place({"inputs": inputs, "targets": inputs, "weights": inputs > 0})
    answers, scores = tiny._predict(params, None, batch)["decoded"]

    # Decoding may emit the id 0 and attend to it, where training would take it for padding.
    monkeypatch.setattr(
        model,
        "visible",
        lambda batch, *keys: visible({**batch, "targets": batch["targets"] + 1}, *keys),
    )

    def forward(batch):
        return tiny.logits(params, batch, "EVAL")

    forward = jax.jit(forward) if tiny.jax else forward
    for row, answer, score in zip(inputs[:3], answers.tolist(), scores.tolist(), strict=False):

        def next_logits(live, row=row):
            targets = np.ones((4, 10), int)
            targets[: len(live), : len(live[0])] = live
            batch = tiny.place({"inputs": np.tile(row, (4, 1)), "targets": targets})
            at, last = len(live[0]), [([0, *ids])[-1] for ids in live]
            return np.asarray(forward(batch))[: len(live), at] + noise_LVV[at, last]

        expected, expected_score = plain_search(next_logits, 10)
        assert (answer, score) == (expected, pytest.approx(expected_score, rel=1e-5))


@quick
def test_the_mask_selects_and_does_not_scale(framework):
    import torch

    tensor = np.asarray if framework == "jax" else torch.tensor
    loss_fn = build_workload(find_facts("wmt", "tiny"), framework).loss_fn
    logits, labels = fill("logits", [1, 3, 5], 0, 1), np.array([[4, 1, 0]])
    log_probs = log_softmax(logits, -1)[0]
    expected = -0.9 * log_probs[range(3), labels[0]] - 0.1 * log_probs.mean(-1)
    masked = loss_fn(tensor(labels), tensor(logits), tensor([[2, 1, 0]]), 0.1)
    np.testing.assert_allclose(masked["per_example"], [expected * [1, 1, 0]], rtol=1e-5)
    assert masked["n_valid_examples"] == 3
    unmasked = loss_fn(tensor(labels), tensor(logits), label_smoothing=0.1)
    assert float(unmasked["summed"]) == pytest.approx(expected.sum(), rel=1e-5)
    assert unmasked["n_valid_examples"] == 3


@pytest.mark.slow
@quick
def test_dropout_follows_each_call(framework):
    check_dropout("wmt", framework)


@pytest.mark.release
def test_bf16_stays_near_float32(framework):
    exact, rough = Tiny("wmt", framework), Tiny("wmt", framework, Setup(precision="bf16"))
    losses = [tiny.evaluate(40)["loss"] for tiny in (exact, rough)]
    assert losses[0] != losses[1] == pytest.approx(losses[0], rel=0.02)


@pytest.mark.release
def test_tiny_wmt_overfits_and_scores_alike_in_any_batches(framework):
    tiny = Tiny("wmt", framework)
    before, after = tiny.overfit(8, steps=150, learning_rate=0.01)
    assert before["bleu"] < 10
    assert after["bleu"] == pytest.approx(100)
    assert after["accuracy"] == 1
    whole = tiny.evaluate(8)
    assert 5 < whole["bleu"] < 90
    assert tiny.evaluate(32, workers=2) == pytest.approx(whole, rel=1e-5)


def test_submissions_get_the_official_batch(framework):
    workload = build_workload(find_facts("wmt"), framework)
    host = workload.facts.dataset.synthetic().train_batch(0, 0, BatchShard(4))
    if framework == "pytorch":
        import torch

        host = {key: torch.from_numpy(value) for key, value in host.items()}
    batch = {key: np.asarray(value) for key, value in workload.finish_batch(host).items()}
    keys = [
        side + end for side in ("inputs", "targets") for end in ("", "_position", "_segmentation")
    ]
    kind = (4, 256), "int32" if framework == "jax" else "int64"
    assert {k: (v.shape, v.dtype.name) for k, v in batch.items()} == dict.fromkeys(
        [*keys, "weights"], kind
    )
    assert (batch["weights"] == (batch["targets"] > 0)).all()
