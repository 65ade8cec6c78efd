"""`librispeech_deepspeech` in JAX. The classes' names are those of the official parameters."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from algoray.datasets.librispeech.preparing import CLASSES
from algoray.workloads.common import jax_speech
from algoray.workloads.common.jax_speech import BatchNorm, Layer, LayerNorm, dense
from algoray.workloads.common.workload import Pass
from algoray.workloads.librispeech_deepspeech.facts import DeepSpeech

_GATES = "ifgo"
_OFFICIAL_FEED_FORWARD_RATE = 0.1


def _norm(run: jax_speech.Run, x: Any, real_BT1: Any) -> Any:
    return LayerNorm()(x) if run.sizes.layer_norm_inside else BatchNorm(run)(x, real_BT1)


def _cell_weights(scope: Any, width: int) -> tuple[Any, Any, Any]:
    """Return one direction's input kernel, recurrent kernel and bias, the gates side by side."""
    units, init = width // 2, nn.initializers

    def joined(side: str, leaf: str, initialiser: Any, *shape: int) -> Any:
        gates = [scope.push(side + g, reuse=True).param(leaf, initialiser, shape) for g in _GATES]
        return jnp.concatenate(gates, -1)

    return (
        joined("i", "kernel", init.lecun_normal(), width, units),
        joined("h", "kernel", init.orthogonal(), units, units),
        joined("h", "bias", init.zeros, units),
    )


class LSTM(nn.Module):
    """Both directions in one loop over time, with the inputs' products made ahead of it."""

    @nn.compact
    def __call__(self, x_BTD: Any, real_BT1: Any) -> Any:
        assert self.scope is not None
        _, frames, width = x_BTD.shape
        inner = self.scope.push("LSTM")
        cells = [inner.push(f"LSTMSequenceEncoder_{d}").push("cell") for d in range(2)]
        weights = zip(*(_cell_weights(cell, width) for cell in cells), strict=True)
        input_2DG, recurrent_2HG, bias_2G = map(jnp.stack, weights)

        # Backward starts at the last real frame, and then goes on through the padding.
        last_B1 = real_BT1.sum(1).astype(jnp.int32) - 1
        mirror_BT1 = ((last_B1 - jnp.arange(frames)) % frames)[..., None]

        def mirrored(y_BTD: Any) -> Any:
            return jnp.take_along_axis(y_BTD, mirror_BT1, 1, mode="promise_in_bounds")

        def step(state: tuple[Any, Any], given_2BG: Any) -> tuple[tuple[Any, Any], Any]:
            memory, hidden = state
            i, f, g, o = jnp.split(given_2BG + hidden @ recurrent_2HG, 4, -1)
            memory = nn.sigmoid(f) * memory + nn.sigmoid(i) * jnp.tanh(g)
            hidden = nn.sigmoid(o) * jnp.tanh(memory)
            return (memory, hidden), hidden

        given_T2BG = jnp.einsum("sbtd,sdg->tsbg", jnp.stack([x_BTD, mirrored(x_BTD)]), input_2DG)
        start = jnp.zeros_like(given_T2BG[0, ..., : width // 2])
        _, hidden_T2BH = jax.lax.scan(step, (start, start), given_T2BG + bias_2G[:, None])
        forward_BTH, backward_BTH = hidden_T2BH.transpose(1, 2, 0, 3)
        return jnp.concatenate([forward_BTH, mirrored(backward_BTH)], -1)


class BatchRNN(Layer):
    @nn.compact
    def __call__(self, x: Any, real_BT1: Any) -> Any:
        return LSTM()(_norm(self.run, x, real_BT1), real_BT1)


class FeedForwardModule(Layer):
    @nn.compact
    def __call__(self, x: Any, real_BT1: Any) -> Any:
        sizes = self.run.sizes
        hidden = dense(sizes.width)(_norm(self.run, x, real_BT1))
        return self.dropout(getattr(nn, sizes.activation)(hidden) * real_BT1)


class Network(Layer):
    feed_forward_run: jax_speech.Run

    @nn.compact
    def __call__(self, features_BTM: Any, paddings_BT: Any) -> tuple[Any, Any]:
        sizes = self.run.sizes
        x, paddings_BT = jax_speech.Subsample(self.run)(features_BTM, paddings_BT)
        x = self.dropout(x)
        for kind in [BatchRNN] * sizes.layers + [FeedForwardModule] * sizes.feed_forward_layers:
            run = self.run if kind is BatchRNN else self.feed_forward_run
            output = kind(run)(x, 1 - paddings_BT[..., None])
            x = x + output if sizes.residual else output
        return dense(CLASSES)(x if sizes.layer_norm_inside else LayerNorm()(x)), paddings_BT


class Workload(jax_speech.JaxSpeech[DeepSpeech]):
    def model(self, how: Pass) -> nn.Module:
        # The official model accepts this choice and ignores it.
        sizes, how = self.facts.model, replace(how, use_running_average_bn=None)
        run = feed_forward_run = jax_speech.Run(sizes, how)
        if self.facts.keeps_faults and sizes.residual:
            rate = _OFFICIAL_FEED_FORWARD_RATE
            fault = f"DeepSpeech in JAX drops {rate} in its feed-forward layers at any dropout_rate"
            self.warn_of_dropout(fault, how, rate)
            feed_forward_run = jax_speech.Run(sizes, replace(how, dropout_rate=rate))
        return Network(run, feed_forward_run)
