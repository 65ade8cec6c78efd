"""`fastmri` in JAX."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from algoray.runner.data import Batch
from algoray.workloads.common.jax_classifier import summed_loss
from algoray.workloads.common.jax_layers import Dropout
from algoray.workloads.common.jax_workload import JaxWorkload
from algoray.workloads.common.workload import Pass
from algoray.workloads.fastmri.facts import UNet
from algoray.workloads.fastmri.metrics import slice_figures


def _lecun_normal(key: jax.Array, shape: Any, dtype: Any = jnp.float32) -> Any:
    """Draw Flax's default values as a matrix, which a CPU compiles eight times as quickly."""
    matrix = nn.initializers.lecun_normal()(key, (math.prod(shape[:-1]), shape[-1]), dtype)
    return matrix.reshape(shape)


_KERNEL_ONLY: dict[str, Any] = {"use_bias": False, "kernel_init": _lecun_normal}


def _instance_norm(x_BHWC: jax.Array) -> jax.Array:
    mean = x_BHWC.mean((1, 2), keepdims=True)
    variance = jnp.maximum(jnp.square(x_BHWC).mean((1, 2), keepdims=True) - jnp.square(mean), 0)
    return (x_BHWC - mean) * jax.lax.rsqrt(variance + 1e-5)


def _activate(model: UNet, x: jax.Array) -> jax.Array:
    return jnp.tanh(x) if model.use_tanh else nn.leaky_relu(x, 0.2)


# Flax names parameters after these two classes.
class ConvBlock(nn.Module):
    model: UNet
    width: int

    @nn.compact
    def __call__(self, x: jax.Array, how: Pass) -> jax.Array:
        for _ in range(2):
            x = nn.Conv(self.width, (3, 3), **_KERNEL_ONLY)(x)
            if self.model.use_layer_norm:
                x = nn.LayerNorm(reduction_axes=(1, 2, 3))(x)
            else:
                x = _instance_norm(x)
            drop = Dropout(broadcast_dims=(1, 2))
            x = drop(_activate(self.model, x), not how.train, how.dropout_rate)
        return x


class TransposeConvBlock(nn.Module):
    model: UNet
    width: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = nn.ConvTranspose(self.width, (2, 2), strides=(2, 2), **_KERNEL_ONLY)(x)
        return _activate(self.model, _instance_norm(x))


class _Network(nn.Module):
    model: UNet

    @nn.compact
    def __call__(self, images_BHW: jax.Array, how: Pass) -> jax.Array:
        x, skips = images_BHW[..., None], []
        for width in self.model.widths:
            skips.append(ConvBlock(self.model, width)(x, how))
            x = nn.avg_pool(skips[-1], (2, 2), strides=(2, 2))
        x = ConvBlock(self.model, 2 * x.shape[-1])(x, how)
        for skip in reversed(skips):
            x = TransposeConvBlock(self.model, skip.shape[-1])(x)
            if x.shape != skip.shape:
                short = [(0, want - have) for want, have in zip(skip.shape, x.shape, strict=True)]
                x = jnp.pad(x, short, "reflect")
            x = ConvBlock(self.model, skip.shape[-1])(jnp.concatenate([x, skip], -1), how)
        return nn.Conv(1, (1, 1))(x)[..., 0]


class Workload(JaxWorkload[UNet]):
    output_key = "Conv_0"

    def init(self, rng: jax.Array) -> tuple[Any, Any]:
        key = jax.random.split(rng)[0]
        return _Network(self.facts.model).init(key, jnp.zeros((1, 32, 32)), Pass())["params"], None

    def forward(
        self, params: Any, batch: Mapping[str, Any], model_state: Any, how: Pass
    ) -> tuple[Any, Any]:
        if self.facts.keeps_faults:
            self.warn_of_dropout(
                "fastmri in JAX ignores dropout_rate and trains without dropout", how
            )
            how = replace(how, dropout_rate=0.0)
        rngs = {"dropout": how.rng} if how.train else None
        network = _Network(self.facts.model)
        return network.apply({"params": params}, batch["inputs"], how, rngs=rngs), None

    def loss_fn(
        self,
        label_batch: Any,
        logits_batch: Any,
        mask_batch: Any = None,
        label_smoothing: Any = 0.0,
    ) -> dict[str, Any]:
        return summed_loss(jnp.abs(logits_batch - label_batch).mean((1, 2)), mask_batch)

    def predict(self, params: Any, model_state: Any, batch: Batch) -> dict[str, Any]:
        return slice_figures(self.forward(params, batch, model_state, Pass())[0], batch)
