"""The gradient of a batch's mean loss in JAX, taken whole or in parts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from algoray.trainers import jax_mesh


def gradients(
    params: Any, batch: Any, rng: Any, losses: Callable[..., Any], parts: int
) -> tuple[Any, Any, Any]:
    """Return the mean loss, the new model state and the gradients."""
    if parts > 1:
        return _in_parts(params, batch, rng, losses, parts)

    def mean_loss(point: Any) -> Any:
        found, model_state = losses(point, batch, rng)
        return found["summed"] / found["n_valid_examples"], model_state

    (loss, model_state), grads = jax.value_and_grad(mean_loss, has_aux=True)(params)
    return loss, model_state, grads


def in_turn(batch: Any, parts: int) -> Any:
    """Return the batch with a first axis of parts; each has rows of every device, left in place."""
    mesh = jax_mesh.mesh()
    layout = NamedSharding(mesh, PartitionSpec(None, jax_mesh.AXIS))

    def split(rows: jax.Array) -> Any:
        rest = rows.shape[1:]
        by_part = rows.reshape(mesh.size, parts, -1, *rest).swapaxes(0, 1)
        return jax.lax.with_sharding_constraint(by_part.reshape(parts, -1, *rest), layout)

    return jax.tree.map(split, batch)


def _in_parts(
    params: Any, batch: Any, rng: Any, losses: Callable[..., Any], parts: int
) -> tuple[Any, Any, Any]:
    def summed_loss(point: Any, rows: Any, key: Any) -> Any:
        found, model_state = losses(point, rows, key)
        return found["summed"], (jnp.asarray(found["n_valid_examples"], jnp.float32), model_state)

    def add(total: Any, part: Any) -> Any:
        figures, grads = jax.value_and_grad(summed_loss, has_aux=True)(params, *part)
        return jax.tree.map(jnp.add, total, grads), figures

    zeros = jax.tree.map(jnp.zeros_like, params)
    work = in_turn(batch, parts), jax.random.split(rng, parts)
    total, (sums, (counts, states)) = jax.lax.scan(add, zeros, work)
    count = counts.sum()
    model_state = jax.tree.map(lambda each: each.mean(0).astype(each.dtype), states)
    return sums.sum() / count, model_state, jax.tree.map(lambda g: g / count, total)
