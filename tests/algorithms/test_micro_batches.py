from dataclasses import replace

import jax
import numpy as np
import pytest
import torch

import algoray
from algoray.algorithms.registry import built_in
from algoray.algorithms.splitting import micro_batch_count
from algoray.algorithms.starter import write_starter
from algoray.runner.spec import ForwardPassMode
from algoray.workloads.registry import find_facts
from tests.algorithms.stepping import Stepper
from tests.shared_files import ROOT

KEY = np.zeros(2, np.uint32)


def after_steps(name, framework, parts, count=2):
    """Return the workload, and its first and last weights and its statistics as flat arrays."""
    workload = algoray.load_workload(name, framework, size="tiny")
    workload.micro_batches = parts
    params, statistics = workload.init_model_fn(KEY)

    def flat(tree):
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)] or [[]])

    def weights():
        return flat(params if framework == "jax" else [w.detach() for w in params.parameters()])

    start = weights()
    point = {"warmup_factor": 0.0, "dropout_rate": 0.0, "learning_rate": 0.1}
    run = Stepper(built_in("nesterov", framework), workload, point, params, statistics)
    for _, batch in zip(range(count), workload.batches("train", synthetic=True), strict=False):
        run.step(batch)
    params, statistics = run.params, run.model_state
    return (
        workload,
        start,
        weights(),
        flat(statistics if framework == "jax" else [*params.buffers()]),
    )


@pytest.mark.parametrize(
    ("name", "framework"),
    [
        pytest.param("digits", "jax", marks=pytest.mark.slow),
        # The rows of `wmt` hold unequal numbers of tokens.
        ("wmt", "pytorch"),
        *(
            pytest.param(name, framework, marks=pytest.mark.release)
            for name in ("wmt", "criteo1tb", "fastmri", "finewebedu_lm", "imagenet_vit")
            for framework in ("jax", "pytorch")
            if (name, framework) != ("wmt", "pytorch")
        ),
    ],
)
def test_four_micro_batches_give_the_weights_of_one_batch(name, framework):
    (_, start, whole, _), (_, _, split, _) = (after_steps(name, framework, n) for n in (1, 4))
    assert np.linalg.norm(split - whole) < 1e-4 * np.linalg.norm(whole - start)


@pytest.mark.parametrize("framework", [pytest.param("jax", marks=pytest.mark.release), "pytorch"])
@pytest.mark.parametrize("name", ["librispeech_conformer", "librispeech_deepspeech"])
def test_a_batch_that_holds_pairs_of_arrays_trains_in_parts(name, framework):
    _, start, split, _ = after_steps(name, framework, 4)
    assert 0 < np.linalg.norm(split - start) < np.inf


def test_pytorchs_running_statistics_are_those_of_the_first_of_four_ranks():
    workload, _, _, ours = after_steps("cifar", "pytorch", 4, count=1)
    model, _ = workload.init_model_fn(KEY)
    batch = next(workload.batches("train", synthetic=True))
    first = {key: rows[:2] for key, rows in batch.items()}
    workload.model_fn(model, first, None, ForwardPassMode.TRAIN, None, True)
    counted = [torch.full_like(b, 4) if b.ndim == 0 else b for b in model.buffers()]
    np.testing.assert_allclose(ours, np.concatenate([np.ravel(b) for b in counted]), atol=1e-6)


def test_auto_stays_within_an_official_gpus_share():
    resnet, warnings = find_facts("imagenet_resnet"), []
    counts = [micro_batch_count("auto", resnet, rows, print) for rows in (1024, 512, 256, 128, 700)]
    assert counts == [4, 2, 1, 1, 4]
    assert micro_batch_count("auto", replace(resnet, batch_size=1), 7, print) == 7
    assert micro_batch_count(4, find_facts("ogbg"), 512, warnings.append) == len(warnings) == 1
    with pytest.raises(algoray.UsageError, match="Use --micro-batches 4"):
        micro_batch_count(3, resnet, 1024, print)


def test_a_submission_that_does_not_split_its_batches_is_refused(tmp_path):
    submission = ROOT / "tests/submissions/idle.py"
    with pytest.raises(algoray.UsageError, match="does not support --micro-batches"):
        algoray.run("digits", "jax", submission, micro_batches=2, in_process=True, out=tmp_path)


@pytest.mark.parametrize("framework", ["jax", "pytorch"])
def test_the_helper_gives_a_submission_the_gradient_of_the_mean_loss(framework):
    workload, mode = algoray.load_workload("digits", framework, size="tiny"), ForwardPassMode.TRAIN
    params, _ = workload.init_model_fn(KEY)
    # Its last 30 rows are padding, so the micro-batches count unequal examples.
    batch = next(workload.batches("validation", 300))

    def losses(params, rows, key=KEY):
        logits, state = workload.model_fn(params, rows, None, mode, key, True)
        return workload.loss_fn(rows["targets"], logits, rows["weights"]), state

    def found(parts):
        workload.micro_batches, helper = parts, algoray.micro_batches
        if framework == "jax":
            return jax.jit(lambda: helper.gradients(workload, params, batch, KEY, losses))()
        params.zero_grad()
        loss = helper.backward(workload, params, batch, lambda rows, _: losses(params, rows)[0])
        return loss.detach(), [weight.grad for weight in params.parameters()]

    for whole, split in zip(*map(jax.tree.leaves, (found(1), found(4))), strict=True):
        np.testing.assert_allclose(split, whole, atol=1e-6)


@pytest.mark.parametrize("framework", ["jax", "pytorch"])
def test_a_submission_is_refused_if_it_only_speaks_of_splitting(framework, tmp_path):
    (file,) = write_starter(tmp_path / "mine.py", framework)
    options = {"micro_batches": 2, "in_process": True, "max_steps": 2, "quiet": True}
    assert algoray.run("digits", submission=file, out=tmp_path / "splits", **options).steps == 2
    asks = 'getattr(self.workload, "micro_batches", 1)', 'getattr(workload, "micro_batches", 1)'
    file.write_text(file.read_text().replace(asks[framework == "jax"], "1  # micro_batches"))
    with pytest.raises(algoray.UsageError, match="does not support --micro-batches"):
        algoray.run("digits", submission=file, out=tmp_path / "whole", **options)
