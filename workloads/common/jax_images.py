"""Image classification in JAX: what is done to pixels once they are on the device."""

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

    def finish_batch(self, batch: Batch) -> Batch:
        mean_C = jnp.array(self.train_mean) * self.pixel_unit
        stddev_C = jnp.array(self.train_stddev) * self.pixel_unit
        inputs_BHWC = (batch["inputs"].astype(jnp.float32) - mean_C) / stddev_C
        if "mix" not in batch:
            return {**batch, "inputs": inputs_BHWC}

        def mixed(rows: jax.Array) -> jax.Array:
            own: jax.Array = batch["mix"].reshape(-1, *[1] * (rows.ndim - 1))
            return own * rows + (1 - own) * jnp.roll(rows, 1, axis=0)

        targets_BC = jax.nn.one_hot(batch["targets"], self.classes)
        return {"inputs": mixed(inputs_BHWC), "targets": mixed(targets_BC)}
