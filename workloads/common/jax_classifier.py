"""Softmax classification in JAX."""

from typing import Any

import jax
import jax.numpy as jnp

from algoray.runner.data import Batch
from algoray.runner.facts import Model
from algoray.workloads.common.jax_workload import JaxWorkload
from algoray.workloads.common.workload import Pass


def cross_entropy(labels: Any, logits: Any, smoothing: Any) -> jax.Array:
    """Return the loss of each label, given as a class or as probabilities."""
    log_probs = jax.nn.log_softmax(logits)
    if jnp.ndim(labels) == logits.ndim:
        picked = (labels * log_probs).sum(-1)
    else:
        picked = jnp.take_along_axis(log_probs, jnp.asarray(labels)[..., None], -1)[..., 0]
    return jnp.asarray(-(1 - smoothing) * picked - smoothing * log_probs.mean(-1))


def summed_loss(per_example: jax.Array, mask: Any) -> dict[str, Any]:
    """Return the dict that `loss_fn` gives."""
    if mask is not None:
        per_example = per_example * mask
    return {
        "summed": per_example.sum(),
        "n_valid_examples": per_example.size if mask is None else mask.sum(),
        "per_example": per_example,
    }


class JaxClassifier(JaxWorkload[Model]):
    """Supplies the loss, and the predictions for `Means`."""

    def loss_fn(
        self,
        label_batch: Any,
        logits_batch: Any,
        mask_batch: Any = None,
        label_smoothing: Any = 0.0,
    ) -> dict[str, Any]:
        return summed_loss(cross_entropy(label_batch, logits_batch, label_smoothing), mask_batch)

    def predict(self, params: Any, model_state: Any, batch: Batch) -> dict[str, Any]:
        logits_BC, _ = self.forward(params, batch, model_state, Pass())
        return {
            "accuracy": logits_BC.argmax(-1) == batch["targets"],
            "loss": cross_entropy(batch["targets"], logits_BC, 0.0),
        }
