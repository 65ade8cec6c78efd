"""`librispeech_conformer` in JAX. The classes' names are those of the official parameters."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from algoray.datasets.librispeech.preparing import CLASSES
from algoray.workloads.common import jax_speech
from algoray.workloads.common.jax_speech import XAVIER, BatchNorm, Layer, LayerNorm, dense
from algoray.workloads.common.positions import sinusoids
from algoray.workloads.common.workload import Pass
from algoray.workloads.librispeech_conformer.facts import (
    CONVOLUTION_WIDTH,
    MLP_RATIO,
    QUERY_GAIN,
    Conformer,
)


def _activation(sizes: Conformer, x: Any) -> Any:
    return nn.gelu(x) if sizes.use_gelu else nn.swish(x)


class FeedForwardModule(Layer):
    @nn.compact
    def __call__(self, x: Any, real_BT1: Any) -> Any:
        sizes = self.run.sizes
        hidden = _activation(sizes, dense(MLP_RATIO * sizes.width)(LayerNorm()(x)))
        # The official PyTorch model has no dropout between its two layers.
        hidden = self.dropout(hidden) * real_BT1
        return self.dropout(dense(sizes.width)(hidden) * real_BT1)


class QueryScaler(nn.Module):
    @nn.compact
    def __call__(self, queries: Any) -> Any:
        scale = self.param("scale", nn.initializers.zeros, queries.shape[-1:])
        return queries * (QUERY_GAIN * nn.softplus(scale))


class MultiHeadDotProductAttention(Layer):
    @nn.compact
    def __call__(self, x: Any, real_BT1: Any) -> Any:
        sizes = self.run.sizes
        project = functools.partial(nn.DenseGeneral, kernel_init=XAVIER)
        heads = sizes.heads, sizes.width // sizes.heads
        query, key, value = (project(heads, name=name)(x) for name in ("query", "key", "value"))
        scores = jnp.einsum("bqhe,bkhe->bhqk", QueryScaler()(query) * heads[1] ** -0.5, key)
        seen_B1TT = (real_BT1 * real_BT1.swapaxes(1, 2))[:, None] > 0
        weights = jax.nn.softmax(jnp.where(seen_B1TT, scores, np.finfo(np.float32).min))
        mixed = jnp.einsum("bhqk,bkhe->bqhe", weights, value) * sizes.attention_temperature
        return project(sizes.width, (-2, -1), name="out")(mixed)


class MultiHeadedSelfAttention(Layer):
    @nn.compact
    def __call__(self, x: Any, real_BT1: Any) -> Any:
        return self.dropout(MultiHeadDotProductAttention(self.run)(LayerNorm()(x), real_BT1))


class Conv(nn.Module):
    """A depthwise convolution over time, as shifted products, which fuse with their neighbours."""

    @nn.compact
    def __call__(self, x_BTD: Any) -> Any:
        kernel = self.param("kernel", XAVIER, (CONVOLUTION_WIDTH, 1, x_BTD.shape[-1]))
        frames, margin = x_BTD.shape[1], CONVOLUTION_WIDTH // 2
        padded = jnp.pad(x_BTD, ((0, 0), (margin, margin), (0, 0)))
        return sum(padded[:, n : n + frames] * kernel[n] for n in range(CONVOLUTION_WIDTH))


class ConvolutionBlock(Layer):
    @nn.compact
    def __call__(self, x: Any, real_BT1: Any) -> Any:
        sizes, x = self.run.sizes, LayerNorm()(x)
        gated = dense(sizes.width)(x) * nn.sigmoid(dense(sizes.width)(x)) * real_BT1
        hidden = _activation(sizes, BatchNorm(self.run)(Conv()(gated), real_BT1))
        return self.dropout(dense(sizes.width)(hidden))


class ConformerBlock(Layer):
    @nn.compact
    def __call__(self, x: Any, real_BT1: Any) -> Any:
        x += 0.5 * FeedForwardModule(self.run)(x, real_BT1)
        x += MultiHeadedSelfAttention(self.run)(x, real_BT1)
        x += ConvolutionBlock(self.run)(x, real_BT1)
        x += 0.5 * FeedForwardModule(self.run)(x, real_BT1)
        return LayerNorm()(x) if self.run.sizes.use_post_layer_norm else x


class Network(Layer):
    @nn.compact
    def __call__(self, features_BTM: Any, paddings_BT: Any) -> tuple[Any, Any]:
        x, paddings_BT = jax_speech.Subsample(self.run)(features_BTM, paddings_BT)
        x = self.dropout(x + sinusoids(*x.shape[1:]))
        for _ in range(self.run.sizes.layers):
            x = ConformerBlock(self.run)(x, 1 - paddings_BT[..., None])
        return dense(CLASSES)(LayerNorm()(x)), paddings_BT


class Workload(jax_speech.JaxSpeech[Conformer]):
    def model(self, how: Pass) -> nn.Module:
        return Network(jax_speech.Run(self.facts.model, how))
