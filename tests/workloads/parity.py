"""Comparing a workload with what the official model computes on known weights."""

import json
import math
import zlib
from pathlib import Path

import numpy as np
import pytest

import algoray
from algoray.runner.spec import ForwardPassMode

FIGURES = Path(__file__).parent / "figures"
FRAMEWORKS = ("jax", "pytorch")
# At the full size, JAX takes 20 to 50 seconds to compile each model whose name begins so.
_SLOW_TO_COMPILE = ("fastmri", "finewebedu_lm", "imagenet", "librispeech", "wmt")


def at_full_size(bases, variants=()):
    """Run a test for each name in each framework; the costly pairs are release tests."""

    def case(name, framework):
        is_costly = name in variants or (framework == "jax" and name.startswith(_SLOW_TO_COMPILE))
        marks = pytest.mark.release if is_costly else pytest.mark.slow
        return pytest.param(name, framework, marks=marks)

    cases = [case(name, framework) for name in (*bases, *variants) for framework in FRAMEWORKS]
    return pytest.mark.parametrize(("name", "framework"), cases)


def fill(name, shape, mean, std):
    """Return the values behind the figures: seeded by name, repeating after a prime."""
    normal = np.random.RandomState(zlib.crc32(name.encode())).standard_normal
    return np.resize((mean + std * normal(min(math.prod(shape), 1_000_003))).astype("f4"), shape)


def filled(name, entry):
    return fill(name, entry["shape"], entry["fill_mean"], entry["fill_std"])


def assert_close(ours, figure, rtol, what):
    ours, figure = np.asarray(ours, np.float64), np.asarray(figure, np.float64)
    assert ours.shape == figure.shape, what
    assert np.linalg.norm(ours - figure) <= rtol * np.linalg.norm(figure), what


def thinned(values):
    flat = np.asarray(values).reshape(-1)
    return flat[:: max(1, flat.size // 2048) | 1]


class JaxModel:
    def __init__(self, workload):
        import jax

        self.workload = workload
        self.params, self.state = workload.init_model_fn(jax.random.PRNGKey(0))

    @staticmethod
    def flat(tree):
        from flax.traverse_util import flatten_dict

        return flatten_dict(tree or {}, sep="/")

    def values(self):
        return self.flat(self.params)

    def is_output(self, name):
        return self.workload.is_output_params(name.split("/")[0])

    def load(self, figures):
        from flax.traverse_util import unflatten_dict

        def tree(entries, rest):
            new = {name: filled(name, entry) for name, entry in entries.items()}
            return unflatten_dict(rest | new, sep="/")

        self.params = tree(figures["params"], {})
        self.state = self.state and tree(figures["state"], self.flat(self.state))

    def tensor(self, array):
        return array

    def run(self, batch, case):
        import jax

        def loss(params, state, batch):
            return _loss(self.workload, params, batch, state, case, jax.random.PRNGKey(0))

        arguments = self.params, self.state, batch
        if "grad_norm" not in case:
            return *jax.jit(loss)(*arguments)[1], {}
        grads, (logits, losses) = jax.jit(jax.grad(loss, has_aux=True))(*arguments)
        return logits, losses, self.flat(grads)


class TorchModel:
    def __init__(self, workload):
        self.workload = workload
        self.model, _ = workload.init_model_fn(np.array([0, 0], np.uint32))

    @staticmethod
    def flat(tree):
        return tree

    def values(self):
        return {name: p.detach().cpu().numpy() for name, p in self.model.named_parameters()}

    def is_output(self, name):
        return self.workload.is_output_params(name)

    def load(self, figures):
        tensors = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        for name, entry in (figures["params"] | figures["state"]).items():
            tensors[name].data.copy_(self.tensor(filled(name, entry)))

    def tensor(self, array):
        import torch

        return torch.from_numpy(array).to(next(self.model.parameters()).device)

    def run(self, batch, case):
        buffers = [buffer.clone() for buffer in self.model.buffers()]
        self.model.zero_grad()
        summed, (logits, losses) = _loss(self.workload, self.model, batch, None, case, None)
        grads = {}
        if "grad_norm" in case:
            summed.backward()
            grads = {name: p.grad.cpu() for name, p in self.model.named_parameters()}
        for buffer, before in zip(self.model.buffers(), buffers, strict=True):
            buffer.copy_(before)
        return logits.detach().cpu(), {k: v.detach().cpu() for k, v in losses.items()}, grads


def _loss(workload, params, batch, state, case, rng):
    mode = ForwardPassMode[case["mode"].upper()]
    logits, _ = workload.model_fn(
        params, batch, state, mode, rng, case["update_batch_norm"],
        dropout_rate=case["dropout_rate"],
    )  # fmt: skip
    losses = workload.loss_fn(
        label_batch=batch["targets"],
        logits_batch=logits,
        mask_batch=batch.get("weights"),
        label_smoothing=case["label_smoothing"],
    )
    return losses["summed"], (logits[0] if isinstance(logits, tuple) else logits, losses)


def _batch(figures, arrays, tensor):
    entries = {key[6:]: arrays[key] for key in arrays.files if key.startswith("batch/")}
    for key, entry in figures.get("batch_fill", {}).items():
        entries[key] = filled(f"batch/{key}", entry)
    batch = {}
    for key in sorted(entries):
        outer, _, inner = key.partition("/")
        value = tensor(entries[key])
        if inner.isdigit():
            batch[outer] = (*batch.get(outer, ()), value)
        else:
            batch[outer] = batch.get(outer, {}) | {inner: value} if inner else value
    return batch


def assert_initialised_alike(name, values, entry):
    """Both sides are one draw, so each statistic may differ by five standard errors."""
    mean, std, size = entry["init_mean"], entry["init_std"], values.size
    if size == 1 and std == 0 and not math.isclose(values.item(), mean, rel_tol=1e-3):
        return  # One random number says nothing about its distribution.
    rounding = 1e-3 * max(abs(mean), std)
    assert abs(values.mean(dtype="f8") - mean) <= 5 * std * math.sqrt(2 / size) + rounding, name
    assert abs(values.std(dtype="f8") - std) <= 5 * std / math.sqrt(size) + rounding, name


def check_parity(name, framework, *, adapt_batch=lambda batch: batch, outputs=True, workload=None):
    """Assert names, shapes, types, initial statistics, logits, losses and gradient norms."""
    figures = json.loads((FIGURES / f"{name}.{framework}.json").read_text())
    arrays = np.load(FIGURES / f"{name}.{framework}.npz")
    workload = workload or algoray.load_workload(name, framework)
    model = (JaxModel if framework == "jax" else TorchModel)(workload)

    values = model.values()
    assert set(values) == set(figures["params"])
    if framework == "pytorch":
        assert list(values) == list(figures["params"])
    assert sum(value.size for value in values.values()) == figures["num_params"]
    shapes, types = model.flat(workload.param_shapes), model.flat(workload.model_params_types)
    for key, entry in figures["params"].items():
        assert list(shapes[key].shape_tuple) == list(values[key].shape) == entry["shape"], key
        assert types[key].name == entry["type"], key
        assert not outputs or model.is_output(key) == entry["is_output"], key
        assert_initialised_alike(key, np.asarray(values[key]), entry)
    del values

    model.load(figures)
    batch = adapt_batch(_batch(figures, arrays, model.tensor))
    rtol = figures["rtol"]
    for label, case in figures["cases"].items():
        logits, losses, grads = model.run(batch, case)
        assert list(logits.shape) == case["logits_shape"]
        assert_close(thinned(logits), arrays[f"{label}/logits"], rtol, f"{label} logits")
        assert_close(thinned(losses["per_example"]), arrays[f"{label}/per_example"], rtol, label)
        assert_close(losses["summed"], case["summed"], rtol, f"{label} summed")
        assert float(losses["n_valid_examples"]) == case["n_valid_examples"]
        if norms := case.get("grad_norm"):
            ours = [np.linalg.norm(np.asarray(grads[key], np.float64)) for key in norms]
            assert_close(ours, list(norms.values()), rtol, f"{label} gradient norms")
