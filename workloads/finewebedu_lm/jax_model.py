"""`finewebedu_lm` in JAX."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from algoray.runner.data import Batch
from algoray.workloads.common.jax_classifier import JaxClassifier, cross_entropy
from algoray.workloads.common.workload import Pass
from algoray.workloads.finewebedu_lm.facts import EPSILON, Decoder

# Evaluation holds the logits of this many positions at a time, or they would take 13 GB a device.
_EVAL_POSITIONS = 64


def _linear(features: Any, std: float, dtype: Any, name: str) -> nn.Module:
    init = nn.initializers.normal(std)
    return nn.DenseGeneral(features, use_bias=False, dtype=dtype, kernel_init=init, name=name)


def _rotated_unit(x_BTHK: jax.Array, model: Decoder) -> jax.Array:
    rotations = model.rotations()[:, : x_BTHK.shape[1]]
    cos, sin = rotations[..., 0], rotations[..., 1]
    a, b = jnp.unstack(x_BTHK.astype(jnp.float32).reshape(*x_BTHK.shape[:3], -1, 2), axis=-1)
    x_BTHK = jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x_BTHK.shape)
    return jnp.asarray(x_BTHK / (jnp.linalg.norm(x_BTHK, axis=-1, keepdims=True) + EPSILON))


# Flax names parameters after these two classes.
class CausalAttn(nn.Module):
    model: Decoder
    dtype: Any

    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> Any:
        model, dtype = self.model, self.dtype
        heads = (model.heads, model.width // model.heads)
        query, key, value = (
            _linear(heads, model.init_std, dtype, name)(x_BTD) for name in ("query", "key", "value")
        )
        scale = self.param("attn_scale", nn.initializers.constant(model.attention_scale), ())
        query = (scale * _rotated_unit(query, model)).astype(dtype)
        key = _rotated_unit(key, model).astype(dtype)
        mixed_BTHK = jax.nn.dot_product_attention(query, key, value, scale=1.0, is_causal=True)
        out = _linear(model.width, model.residual_std, dtype, "attn_out_proj")
        return out(mixed_BTHK.reshape(x_BTD.shape))


class Mlp(nn.Module):
    model: Decoder
    dtype: Any

    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> Any:
        model = self.model
        gated = nn.glu(_linear(2 * model.hidden, model.init_std, self.dtype, "Dense_0")(x_BTD))
        return _linear(model.width, model.residual_std, self.dtype, "Dense_1")(gated)


class _Block(nn.Module):
    model: Decoder
    dtype: Any

    @nn.compact
    def __call__(self, x_BTD: jax.Array) -> Any:
        x_BTD = x_BTD + CausalAttn(self.model, self.dtype)(nn.RMSNorm(EPSILON)(x_BTD))
        return x_BTD + Mlp(self.model, self.dtype)(nn.RMSNorm(EPSILON)(x_BTD))


class _Network(nn.Module):
    """All of the model but its last product, with the embedding."""

    model: Decoder
    dtype: Any

    @nn.compact
    def __call__(self, tokens_BT: jax.Array) -> Any:
        model, init = self.model, nn.initializers.normal(self.model.init_std)
        x_BTD = nn.Embed(model.vocabulary, model.width, embedding_init=init, name="embed")(
            tokens_BT
        )
        for layer in range(model.layers):
            x_BTD = _Block(model, self.dtype, name=f"blocks_{layer}")(x_BTD)
        return nn.RMSNorm(EPSILON, name="out_ln")(x_BTD)


class Workload(JaxClassifier[Decoder]):
    output_key = "embed"

    @functools.cached_property
    def _network(self) -> _Network:
        return _Network(self.facts.model, self.dtype)

    def init(self, rng: jax.Array) -> tuple[Any, Any]:
        return self._network.init(rng, jnp.zeros((1, 1), jnp.int32))["params"], None

    def model_fn(self, *args: Any, **named: Any) -> tuple[Any, Any]:
        if "batch" in named:  # The official name in this one workload.
            named["augmented_and_preprocessed_input_batch"] = named.pop("batch")
        return super().model_fn(*args, **named)

    def _logits(self, params: Any, x_BTD: Any) -> Any:
        table_VD = params["embed"]["embedding"].astype(self.dtype)
        return jnp.einsum("btd,vd->btv", x_BTD.astype(self.dtype), table_VD).astype(jnp.float32)

    def forward(
        self, params: Any, batch: Mapping[str, Any], model_state: Any, how: Pass
    ) -> tuple[Any, Any]:
        inputs = batch["inputs"]
        tokens_BT = inputs.argmax(-1) if inputs.ndim == 3 else inputs
        return self._logits(params, self._network.apply({"params": params}, tokens_BT)), None

    def predict(self, params: Any, model_state: Any, batch: Batch) -> dict[str, Any]:
        x_BTD = self._network.apply({"params": params}, batch["inputs"])
        rows, length = batch["targets"].shape
        span = math.gcd(length, _EVAL_POSITIONS)

        def in_spans(array: Any) -> Any:
            return array.reshape(rows, -1, span, *array.shape[2:]).swapaxes(0, 1)

        losses_SBT = jax.lax.map(
            lambda piece: cross_entropy(piece[1], self._logits(params, piece[0]), 0.0),
            (in_spans(x_BTD), in_spans(batch["targets"])),
        )
        return {"loss": losses_SBT.swapaxes(0, 1).reshape(rows, length)}
