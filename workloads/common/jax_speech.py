"""The front end, layers and CTC loss that the speech models share in JAX."""

import abc
import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from algoray.runner.data import Batch
from algoray.workloads.common import speech
from algoray.workloads.common.jax_layers import Dropout
from algoray.workloads.common.jax_workload import JaxWorkload
from algoray.workloads.common.speech_metrics import BLANK
from algoray.workloads.common.workload import Pass

XAVIER = nn.initializers.xavier_uniform()
dense = functools.partial(nn.Dense, kernel_init=XAVIER)
# TF32 would drown the quiet bands of a loud frame.
_exact_product = functools.partial(jnp.matmul, precision="highest")


def log_mel(audio_BS: Any, paddings_BS: Any) -> tuple[Any, Any]:
    """Return the normalised features `[B, T, 80]` and their paddings."""
    tables, hop = speech.front_end(), speech.HOP
    rows, samples = audio_BS.shape
    frames, hops = (samples - speech.FRAME) // hop + 1, -(-speech.FRAME // hop)

    def framed(values_BS: Any) -> Any:
        whole_BS = jnp.pad(values_BS, ((0, 0), (0, -samples % hop))).reshape(rows, -1, hop)
        return jnp.concatenate([whole_BS[:, n : n + frames] for n in range(hops)], -1)

    # A product, since the compiler would gather the whole batch on each device for an FFT.
    frames_BTW = framed(audio_BS * (1 - paddings_BS))[..., : speech.WINDOW]
    real, imaginary = jnp.split(_exact_product(frames_BTW, speech.frame_transform()), 2, -1)
    bands_BTM = _exact_product(real**2 + imaginary**2, tables.weights_FM.astype("float32"))
    features = (jnp.log(jnp.maximum(bands_BTM, speech.BAND_FLOOR)) - tables.mean_M) / tables.std_M
    return features, framed(paddings_BS)[..., : speech.FRAME].min(-1)


def spec_augment(x_BTM: Any, paddings_BT: Any, sizes: speech.SpeechSizes, rng: Any) -> Any:
    """Return the features with random spans of time and of frequency set to 0."""
    rows, frames, bands = x_BTM.shape
    draws = jax.random.uniform(rng, (2, rows, sizes.time_masks + sizes.frequency_masks))
    in_time, in_frequency = jnp.split(draws, [sizes.time_masks], -1)
    real_B, ones_B = (1 - paddings_BT).sum(1), jnp.ones(rows)
    time_BT = speech.masked_cells(
        jnp.arange(frames), real_B, speech.TIME_MASK_SHARE * real_B, in_time
    )
    frequency_BM = speech.masked_cells(
        jnp.arange(bands), bands * ones_B, speech.FREQUENCY_MASK_BANDS * ones_B, in_frequency
    )
    return jnp.where(time_BT[:, :, None] | frequency_BM[:, None], 0, x_BTM)


@dataclass(frozen=True)
class Run:
    """What all layers of one pass share."""

    sizes: Any
    how: Pass


class Layer(nn.Module):
    run: Run

    @nn.nowrap
    def dropout(self, x: Any) -> Any:
        return Dropout(self.run.how.dropout_rate, deterministic=not self.run.how.train)(x)


def _shifted(module: nn.Module, x: Any) -> Any:
    """Apply a norm's scale and bias, which both start at 0."""
    scale, bias = (module.param(n, nn.initializers.zeros, x.shape[-1:]) for n in ("scale", "bias"))
    return x * (1 + scale) + bias


class LayerNorm(nn.Module):
    @nn.compact
    def __call__(self, x: Any) -> Any:
        spread = x.var(-1, keepdims=True) + speech.LAYER_NORM_EPSILON
        return _shifted(self, (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(spread))


class BatchNorm(Layer):
    """Normalises over the real frames of all that one program sees, and zeroes the others."""

    @nn.compact
    def __call__(self, x_BTD: Any, real_BT1: Any) -> Any:
        how, momentum = self.run.how, self.run.sizes.momentum
        running_mean = self.variable("batch_stats", "mean", jnp.zeros, x_BTD.shape[-1])
        running_var = self.variable("batch_stats", "var", jnp.ones, x_BTD.shape[-1])
        # Official checkpoints hold these as [1, 1, D].
        mean, var = running_mean.value.ravel(), running_var.value.ravel()
        frozen = not how.train if how.use_running_average_bn is None else how.use_running_average_bn
        if not frozen:
            count = jnp.maximum(real_BT1.sum(), 1)
            new_mean = (x_BTD * real_BT1).sum((0, 1)) / count
            new_var = ((x_BTD - new_mean) ** 2 * real_BT1).sum((0, 1)) / count
            running_mean.value = (1 - momentum) * mean + momentum * new_mean
            running_var.value = (1 - momentum) * var + momentum * new_var
            mean, var = new_mean, new_var
        normal_BTD = (x_BTD - mean) * jax.lax.rsqrt(var + speech.BATCH_NORM_EPSILON)
        return _shifted(self, normal_BTD) * real_BT1


class Subsample(Layer):
    @nn.compact
    def __call__(self, x_BTM: Any, paddings_BT: Any) -> tuple[Any, Any]:
        sizes, x = self.run.sizes, x_BTM[..., None]
        for number in range(2):
            name = f"Conv2dSubsampling_{number}"
            x = nn.Conv(sizes.channels, (3, 3), 2, kernel_init=XAVIER, name=name)(x)
            paddings_BT = paddings_BT[:, ::2]
            x = getattr(nn, sizes.activation)(x) * (1 - paddings_BT)[..., None, None]
        return dense(sizes.width)(x.reshape(*x.shape[:2], -1)), paddings_BT


class JaxSpeech(JaxWorkload[speech.Sizes]):
    """A model from log-mel features and their paddings to logits and theirs."""

    output_key = "Dense_0"
    use_specaug: bool

    @abc.abstractmethod
    def model(self, how: Pass) -> nn.Module:
        """Return the network for one pass."""

    def init(self, rng: jax.Array) -> tuple[Any, Any]:
        made = self.model(Pass()).init(rng, jnp.zeros((1, 4, speech.BANDS)), jnp.zeros((1, 4)))
        return made["params"], {key: made[key] for key in made if key != "params"}

    def finish_batch(self, batch: Batch) -> Batch:
        def with_paddings(key: str) -> tuple[Any, Any]:
            padded = jnp.arange(batch[key].shape[1]) >= batch[f"{key}_length"][:, None]
            return batch[key].astype(jnp.float32), padded.astype(jnp.float32)

        weights = {"weights": batch["weights"]} if "weights" in batch else {}
        return {"inputs": with_paddings("audio"), "targets": with_paddings("tokens"), **weights}

    def forward(
        self, params: Any, batch: Mapping[str, Any], model_state: Any, how: Pass
    ) -> tuple[Any, Any]:
        if self.facts.keeps_faults and (how.train or how.update_batch_norm):
            # Officially, either of the two selects the whole training pass.
            how = replace(how, train=True, update_batch_norm=True)
        features_BTM, paddings_BT = log_mel(*batch["inputs"])
        if how.train and self.use_specaug:
            # Flax folds each layer's name into the key, so no dropout mask has this one.
            features_BTM = spec_augment(features_BTM, paddings_BT, self.facts.model, how.rng)
        outputs, updated = self.model(how).apply(
            {"params": params, **(model_state or {})},
            features_BTM,
            paddings_BT,
            rngs={"dropout": how.rng} if how.train else None,
            mutable=["batch_stats"],
        )
        return outputs, updated if how.train and how.update_batch_norm else model_state

    def loss_fn(
        self,
        label_batch: Any,
        logits_batch: Any,
        mask_batch: Any = None,
        label_smoothing: Any = 0.0,
    ) -> dict[str, Any]:
        (logits_BTV, paddings_BT), (ids_BN, id_paddings_BN) = logits_batch, label_batch
        losses_B = optax.ctc_loss(
            logits_BTV, paddings_BT, jnp.asarray(ids_BN, jnp.int32), id_paddings_BN, blank_id=BLANK
        )
        tokens_B = (1 - id_paddings_BN).sum(1)
        if mask_batch is not None:
            losses_B, tokens_B = losses_B * mask_batch, tokens_B * mask_batch
        count = jnp.maximum(tokens_B.sum(), 1)
        return {"summed": losses_B.sum(), "n_valid_examples": count, "per_example": losses_B}

    def predict(self, params: Any, model_state: Any, batch: Batch) -> dict[str, Any]:
        (logits_BTV, paddings_BT), _ = self.forward(params, batch, model_state, Pass())
        return {
            "ctc_loss": self.loss_fn(batch["targets"], (logits_BTV, paddings_BT))["per_example"],
            "best": jnp.where(paddings_BT > 0, BLANK, logits_BTV.argmax(-1)),
        }
