import functools
import importlib
from dataclasses import replace

import jax
import numpy as np
import optax
import pytest
import torch

import algoray
from algoray.runner.data import BatchShard
from algoray.runner.frameworks import family
from algoray.runner.spec import ForwardPassMode
from algoray.workloads.common import speech
from algoray.workloads.registry import build_workload, find_facts
from tests.workloads.exercises import Tiny
from tests.workloads.parity import FRAMEWORKS, at_full_size, check_parity, fill

BASES = CONFORMER, DEEPSPEECH = "librispeech_conformer", "librispeech_deepspeech"
VARIANTS = [
    *(f"{CONFORMER}_{name}" for name in ("attention_temperature", "layernorm", "gelu")),
    *(f"{DEEPSPEECH}_{name}" for name in ("tanh", "no_resnet", "norm_and_spec_aug")),
]
quick = pytest.mark.usefixtures("quick_compiling")
both = pytest.mark.parametrize("framework", FRAMEWORKS)


def tensors(framework, *arrays):
    convert = jax.numpy.asarray if framework == "jax" else torch.from_numpy
    return tuple(convert(np.asarray(array, np.float32)) for array in arrays)


def layers(framework):
    return importlib.import_module(f"algoray.workloads.common.{family(framework)}_speech")


class TinySpeech(Tiny):
    """Adds the running statistics, which JAX keeps beside the parameters."""

    def __init__(self, name, framework):
        super().__init__(name, framework, faults="fix")
        self.workload.use_specaug = False
        # `Tiny` drops the state; `_outline` has its shapes, and so spares a compilation.
        self.state = self.jax and jax.tree.map_with_path(
            lambda path, leaf: np.full(leaf.shape, path[-1].key == "var", np.float32),
            self.workload._outline[1],
        )
        predict = self._predict
        self._predict = lambda params, _, batch: predict(params, self.state, batch)

    def run(self, batch, mode="TRAIN", update=True, rate=0.0, **options):
        """Return the logits and the running statistics afterwards, as flat arrays."""
        model_fn = functools.partial(
            self.workload.model_fn, mode=ForwardPassMode[mode], update_batch_norm=update, **options
        )
        (logits, _), state = (jax.jit(model_fn) if self.jax else model_fn)(
            self.params, batch, self.state, rng=self.key, dropout_rate=rate
        )
        if self.jax:
            return np.asarray(logits), np.concatenate(jax.tree.leaves(state))
        return logits.detach().numpy(), torch.cat(list(self.params.buffers())).numpy()

    def _fit_jax(self, _, steps, learning_rate):
        adam = optax.adam(learning_rate)
        batch = self.place(next(self.source.eval_batches("validation", 0, BatchShard(4))))

        def loss(params, state):
            train = ForwardPassMode.TRAIN
            logits, state = self.workload.model_fn(params, batch, state, train, self.key, True, 0.0)
            return self.workload.loss_fn(batch["targets"], logits)["summed"], state

        @jax.jit
        def step(params, state, moments):
            gradients, state = jax.grad(loss, has_aux=True)(params, state)
            updates, moments = adam.update(gradients, moments)
            return optax.apply_updates(params, updates), state, moments

        carried = jax.device_get((self.params, self.state, adam.init(self.params)))
        for _ in range(steps):
            carried = step(*carried)
        self.params, self.state, _ = carried


@at_full_size(BASES, VARIANTS)
def test_speech_is_the_official_model(name, framework):
    workload = algoray.load_workload(name, framework, use_specaug=False)
    if "deepspeech" in name and framework == "jax":
        # The figures are without dropout, which no rate turns off in the official model.
        workload = build_workload(replace(workload.facts, official_faults="fix"), framework)
    check_parity(name, framework, workload=workload)


@both
@quick
def test_the_front_end_gives_the_official_features(framework):
    audio, padded = np.round(fill("mel/audio", [1, 1400], 0, 1000)), [np.arange(1400) >= 700]
    features, paddings = map(
        np.asarray, layers(framework).log_mel(*tensors(framework, audio, padded))
    )
    assert paddings.tolist() == [[0, 0, 0, 0, 0, 1, 1]]
    floor = [-1.13763, -1.22134, -1.21400, -1.51203, -1.33270]
    expected = [
        [-0.11360, 0.08345, 0.50532, 1.35967, 2.37886],
        [-0.73784, -0.47643, 0.35816, 1.33883, 2.35610],
        [-1.13763, -1.22134, -0.64120, -0.01511, 0.99716],
        floor,
        floor,
    ]
    frames = features[0, [0, 3, 4, 5, 6]]
    np.testing.assert_allclose(frames[:, [0, 1, 20, 40, 79]], expected, atol=2e-5)
    sums = [99.3358, 80.1819, -30.1839, -112.0103, -112.0103]
    np.testing.assert_allclose(frames.sum(1), sums, atol=2e-4)
    assert speech.front_end().weights_FM.sum() == pytest.approx(234.948, abs=1e-3)


def test_both_front_ends_agree_on_a_full_row():
    audio = np.round(fill("long", [1, 320_000], 0, 3000))
    padded = [np.arange(320_000) >= 160 * 1500 + 1]
    ours, theirs = (layers(f).log_mel(*tensors(f, audio, padded)) for f in FRAMEWORKS)
    assert ours[0].shape == (1, 1998, 80)
    np.testing.assert_allclose(ours[0], theirs[0], atol=2e-3)
    assert int((1 - ours[1]).sum()) == int((1 - theirs[1]).sum()) == 1501


@both
@quick
def test_spec_augment_masks_the_official_shares(framework):
    ones, paddings = tensors(framework, np.ones((400, 1100, 80)), [np.arange(1100) >= 1000] * 400)
    torch.manual_seed(0)
    key = [jax.random.PRNGKey(0)] * (framework == "jax")
    masked = (
        np.asarray(layers(framework).spec_augment(ones, paddings, speech.SpeechSizes(), *key)) == 0
    )
    frames, bands = masked.all(2), masked.all(1)
    assert frames[:, :1000].mean() == pytest.approx(0.22, abs=0.01)
    assert bands.mean() == pytest.approx(0.295, abs=0.02)
    assert not frames[:, 1000:].any()
    assert (masked == frames[:, :, None] | bands[:, None]).all()


@both
@quick
def test_ctc_leaves_masked_rows_out(framework):
    loss_fn = build_workload(find_facts(CONFORMER, "tiny"), framework).loss_fn
    logits = tensors(framework, np.zeros((3, 3, 4)), [[0, 0, 1], [0, 0, 0], [0, 1, 1]])
    labels = tensors(framework, [[2, 0], [3, 2], [3, 2]], [[0, 1], [0, 0], [0, 0]])
    # Three of 4² paths spell the first target and five of 4³ the second; the third cannot fit.
    expected = -np.log([3 / 16, 5 / 64])
    plain = loss_fn(labels, logits, label_smoothing=0.1)
    np.testing.assert_allclose(plain["per_example"][:2], expected, rtol=1e-5)
    assert float(plain["per_example"][2]) == pytest.approx(
        1e5 if framework == "jax" else np.inf, 0.01
    )
    assert plain["n_valid_examples"] == 5
    masked = loss_fn(labels, logits, *tensors(framework, [1, 1, 0]))
    assert float(masked["summed"]) == pytest.approx(expected.sum(), rel=1e-5)
    assert masked["n_valid_examples"] == {"jax": 3, "pytorch": 2}[framework]
    assert loss_fn(labels, logits, *tensors(framework, [0, 0, 0]))["n_valid_examples"] == 1


@both
def test_submissions_get_the_official_batch(framework):
    workload = build_workload(find_facts(DEEPSPEECH), framework)
    host = workload.facts.dataset.synthetic().train_batch(0, 0, BatchShard(2))
    batch = workload.finish_batch(host if framework == "jax" else jax.tree.map(torch.tensor, host))
    assert list(batch) == ["inputs", "targets"]
    for key, stored, width in (("inputs", "audio", 320_000), ("targets", "tokens", 256)):
        assert type(batch[key]) is (tuple if framework == "jax" else list)
        values, paddings = map(np.asarray, batch[key])
        assert values.dtype == paddings.dtype == np.float32
        assert values.shape == paddings.shape == (2, width)
        assert (values == host[stored] * (1 - paddings)).all()
        assert (paddings.argmax(1) == host[f"{stored}_length"]).all()


@both
@pytest.mark.parametrize(
    "name",
    [
        pytest.param(CONFORMER, marks=pytest.mark.release),
        pytest.param(DEEPSPEECH, marks=pytest.mark.slow),
    ],
)
@quick
def test_modes_choose_statistics_dropout_and_masks(name, framework):
    tiny = TinySpeech(name, framework)
    batch = tiny.train_batch()
    evaluated, start = tiny.run(batch, "EVAL", update=True, rate=0.5)
    assert set(start) == {0, 1}
    frozen, kept = tiny.run(batch, update=False)
    assert (kept == start).all()
    assert not np.allclose(frozen, evaluated, atol=1e-3)
    trained, moved = tiny.run(batch)
    np.testing.assert_allclose(trained, frozen, atol=1e-5)
    assert (moved != start).all()
    assert not np.allclose(tiny.run(batch, rate=0.5)[0], trained, atol=1e-3)
    if tiny.jax:
        chosen, _ = tiny.run(batch, use_running_average_bn=True)
        np.testing.assert_allclose(chosen, evaluated if name == CONFORMER else trained, atol=1e-5)
    tiny.workload.use_specaug = True
    assert not np.allclose(tiny.run(batch)[0], trained, atol=1e-3)


@pytest.mark.parametrize("name", BASES)
def test_a_submission_may_autocast(name):
    tiny = TinySpeech(name, "pytorch")
    batch = tiny.train_batch()
    exact = tiny.workload.loss_fn(batch["targets"], tiny.logits(tiny.params, batch))["summed"]
    with torch.autocast("cpu", torch.bfloat16):
        rough = tiny.workload.loss_fn(batch["targets"], tiny.logits(tiny.params, batch))["summed"]
    rough.backward()
    assert exact != rough.item() == pytest.approx(exact.item(), rel=0.01)
    assert all(parameter.grad.isfinite().all() for parameter in tiny.params.parameters())


@both
@pytest.mark.release
@pytest.mark.parametrize("name", BASES)
@quick
def test_tiny_models_overfit_and_score_alike_in_any_batches(name, framework):
    tiny = TinySpeech(name, framework)
    before, after = tiny.overfit(4, steps=250, learning_rate=0.01)
    assert before["textbook_wer"] >= 1
    assert after["wer"] == after["textbook_wer"] == 0
    whole = tiny.evaluate(4)
    assert whole["wer"] < 1
    assert tiny.evaluate(32, workers=2) == pytest.approx(whole, rel=1e-4)
