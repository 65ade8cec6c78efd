"""Image classification in JAX: what is done to pixels once they are on the device."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp

from algoray.runner.data import Batch
from algoray.runner.facts import Model
from algoray.workloads.common.jax_classifier import JaxClassifier


class JaxImageClassifier(JaxClassifier[Model]):
    """Normalises the pixels, and applies mixup to a batch that has `mix`."""

    classes: int
    # The pixel value that is 1 in `train_mean` and `train_stddev`.
    pixel_unit = 1.0

    def _normalised(self, pixels_BHWC: jax.Array) -> jax.Array:
        mean_C = jnp.array(self.train_mean) * self.pixel_unit
        stddev_C = jnp.array(self.train_stddev) * self.pixel_unit
        return (pixels_BHWC.astype(jnp.float32) - mean_C) / stddev_C

    def finish_batch(self, batch: Batch) -> Batch:
        if "mix" not in batch:
            return {**batch, "inputs": self._normalised(batch["inputs"])}

        def mixed(key: str, prepared: Callable[[jax.Array], jax.Array]) -> jax.Array:
            rows, before = batch[key], batch["before"][key]
            # Shifting within each device's rows needs no collective, and so suits `pmap` too.
            by_device = rows.reshape(len(before), -1, *rows.shape[1:])
            shifted = jnp.concatenate([before[:, None], by_device[:, :-1]], 1).reshape(rows.shape)
            own, other = prepared(rows), prepared(shifted)
            weight: jax.Array = batch["mix"].reshape(-1, *[1] * (own.ndim - 1))
            return weight * own + (1 - weight) * other

        one_hot = functools.partial(jax.nn.one_hot, num_classes=self.classes)
        return {"inputs": mixed("inputs", self._normalised), "targets": mixed("targets", one_hot)}
