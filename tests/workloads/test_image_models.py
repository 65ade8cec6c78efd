import numpy as np
import pytest

from algoray.runner.data import BatchShard
from algoray.runner.facts import Setup
from algoray.runner.spec import ForwardPassMode
from algoray.workloads.registry import build_workload, find_facts
from tests.workloads.parity import at_full_size, check_parity

BASES = ["cifar", "imagenet_resnet", "imagenet_vit"]
VARIANTS = [f"imagenet_resnet_{name}" for name in ("silu", "gelu", "large_bn_init")]
VARIANTS += [f"imagenet_vit_{name}" for name in ("glu", "post_ln", "map")]


@at_full_size(BASES, VARIANTS)
def test_it_is_the_official_model(name, framework):
    check_parity(name, framework)


def on_device(framework, batch):
    import jax
    import torch

    return jax.tree.map(jax.numpy.asarray if framework == "jax" else torch.tensor, batch)


def channels_last(framework, inputs):
    return np.asarray(inputs) if framework == "jax" else inputs.numpy().transpose(0, 2, 3, 1)


class Tiny:
    def __init__(self, name, framework, **setup):
        self.framework = framework
        self.facts = find_facts(name, "tiny")
        self.workload = build_workload(self.facts, framework, Setup(**setup))
        self.source = self.facts.dataset.synthetic()
        self.key = np.array([0, 0], np.uint32)

    def finished(self, shard):
        host = self.source.train_batch(0, 0, shard)
        return self.workload.finish_batch(on_device(self.framework, host))

    def forward(self, params, state, mode, update=False, **more):
        import jax

        def run(params, batch, state):
            return self.workload.model_fn(
                params, batch, state, ForwardPassMode[mode], self.key, update, **more
            )

        batch = self.finished(BatchShard(8))
        if self.framework == "jax":
            logits, state = jax.jit(run)(params, batch, state)
            return np.asarray(logits), state
        return run(params, batch, state)[0].detach().numpy(), None


@pytest.mark.parametrize(
    ("name", "mean", "stddev"),
    [
        ("cifar", (0.49139968, 0.48215827, 0.44653124), (0.24703233, 0.24348505, 0.26158768)),
        ("imagenet_resnet", (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    ],
)
def test_the_device_makes_the_official_batch_of_uint8_pixels(name, mean, stddev, framework):
    tiny = Tiny(name, framework)
    host, batch = tiny.source.train_batch(0, 0, BatchShard(8)), tiny.finished(BatchShard(8))
    assert host["inputs"].dtype == np.uint8
    assert set(batch) == {"inputs", "targets"}
    assert str(batch["inputs"].dtype).endswith("float32")
    assert str(batch["targets"].dtype) == {"jax": "int32", "pytorch": "torch.int64"}[framework]
    expected = (host["inputs"] / 255 - mean) / stddev
    np.testing.assert_allclose(channels_last(framework, batch["inputs"]), expected, atol=1e-5)


@pytest.mark.parametrize(("workers", "devices"), [(1, 1), (2, 1), (2, 2)])
def test_mixup_spans_the_global_batch(framework, workers, devices):
    if framework == "pytorch" and devices > 1:
        workers, devices = workers * devices, 1
    tiny = Tiny("imagenet_vit", framework)
    index = next(
        i for i in range(99) if 0.1 < tiny.source.train_batch(0, i, BatchShard(8))["mix"][0] < 0.4
    )
    host = tiny.source.train_batch(0, index, BatchShard(8))
    shares = [BatchShard(8, rank, workers, devices) for rank in range(workers)]
    hosts = [on_device(framework, tiny.source.train_batch(0, index, shard)) for shard in shares]
    parts = [tiny.workload.finish_batch(part) for part in hosts]

    def mixed(rows):
        return host["mix"][0] * rows + (1 - host["mix"][0]) * np.roll(rows, 1, 0)

    pixels = (host["inputs"] - np.array(tiny.workload.train_mean)) / tiny.workload.train_stddev
    inputs = np.concatenate([channels_last(framework, part["inputs"]) for part in parts])
    np.testing.assert_allclose(inputs, mixed(pixels), atol=1e-5)
    targets = np.concatenate([part["targets"] for part in parts])
    np.testing.assert_allclose(targets, mixed(np.eye(1000)[host["targets"]]), atol=1e-6)
    assert targets.dtype == np.float32


def test_batch_norm_follows_each_frameworks_official_rules(framework):
    tiny = Tiny("cifar", framework)
    params, state = tiny.workload.init_model_fn(tiny.key)

    def stem(state):
        if framework == "jax":
            return [np.array(state["batch_stats"]["BatchNorm_init"][k]) for k in ("mean", "var")]
        return [params.bn1.running_mean.numpy().copy(), params.bn1.running_var.numpy().copy()]

    evaluated, _ = tiny.forward(params, state, "EVAL")
    frozen, same = tiny.forward(params, state, "TRAIN")
    np.testing.assert_array_equal(stem(same), [np.zeros(8), np.ones(8)])
    trained, moved = tiny.forward(params, state, "TRAIN", update=True)
    assert not np.allclose(trained, evaluated, atol=1e-4)
    # Without an update JAX uses the running statistics, and PyTorch those of the batch.
    np.testing.assert_allclose(frozen, evaluated if framework == "jax" else trained, atol=1e-6)

    inputs = tiny.finished(BatchShard(8))["inputs"]
    if framework == "jax":
        import jax

        kernel, axes = params["Conv_init"]["kernel"], ("NHWC", "HWIO", "NHWC")
        seen = jax.lax.conv_general_dilated(inputs, kernel, (1, 1), "SAME", None, None, axes)
    else:
        seen = params.conv1(inputs).detach()
    seen = channels_last(framework, seen).reshape(-1, 8).astype(float)
    expected = [0.1 * seen.mean(0), 0.9 + 0.1 * seen.var(0, ddof=framework == "pytorch")]
    np.testing.assert_allclose(stem(moved), expected, atol=1e-5)


def test_vit_norms_have_the_official_epsilon(framework):
    """The parity figures cannot tell 1e-6 from 1e-5."""
    tiny = Tiny("imagenet_vit_map", framework)
    if framework == "pytorch":
        import torch

        norms = [m for m in tiny.workload.build().modules() if isinstance(m, torch.nn.LayerNorm)]
        assert [norm.eps for norm in norms] == [1e-6] * 4
        return
    import jax
    from flax import linen as nn

    found = []

    def record(call, args, kwargs, context):
        if isinstance(context.module, nn.LayerNorm) and context.method_name == "__call__":
            found.append(context.module.epsilon)
        return call(*args, **kwargs)

    with nn.intercept_methods(record):
        jax.eval_shape(tiny.workload.init, tiny.key)
    assert found == [1e-6] * 4


def with_a_head(tiny):
    """Return fresh weights whose output layer is not zero."""
    params, state = tiny.workload.init_model_fn(tiny.key)
    head = np.random.default_rng(0).normal(size=(16, 1000)).astype(np.float32)
    if "vit" in tiny.facts.name and tiny.framework == "jax":
        params["head"]["kernel"] = head
    elif "vit" in tiny.facts.name:
        params.head.weight.data.copy_(on_device("pytorch", head.T))
    return params, state


def test_vit_drops_at_the_rate_of_each_call_and_only_in_training(framework):
    tiny = Tiny("imagenet_vit", framework)
    weights = with_a_head(tiny)
    plain, _ = tiny.forward(*weights, "TRAIN")
    assert not np.allclose(tiny.forward(*weights, "TRAIN", dropout_rate=0.5)[0], plain, atol=1e-2)
    np.testing.assert_allclose(
        tiny.forward(*weights, "EVAL", dropout_rate=0.5)[0], plain, atol=1e-5
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["imagenet_resnet", "imagenet_vit"])
def test_bf16_computes_nearly_the_same_and_returns_float32(name, framework):
    exact, rough = (Tiny(name, framework, precision=kind) for kind in ("float32", "bf16"))
    weights = with_a_head(exact)
    expected, found = (tiny.forward(*weights, "TRAIN", True)[0] for tiny in (exact, rough))
    assert found.dtype == np.float32
    assert 1e-4 < np.linalg.norm(found - expected) / np.linalg.norm(expected) < 5e-2
