"""The gradient of a batch's mean loss in JAX, taken whole or in parts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy


def on_all_devices(*axes: str | None) -> jax.sharding.NamedSharding:
    """Return a layout on the benchmark's mesh, whose one axis is `batch`."""
    mesh = jax.sharding.Mesh(numpy.array(jax.devices()), ("batch",))
    return jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*axes))


def loss_and_gradients(
    params: Any, batch: Any, rng: Any, losses: Callable[..., Any], parts: int
) -> tuple[Any, Any, Any]:
    """Return the mean loss, the new model state and the gradients."""
    if parts > 1:
        return _gradients_in_parts(params, batch, rng, losses, parts)

    def whole_loss(point: Any) -> Any:
        found, model_state = losses(point, batch, rng)
        return found["summed"] / found["n_valid_examples"], model_state

    (loss, model_state), grads = jax.value_and_grad(whole_loss, has_aux=True)(params)
    return loss, model_state, grads


def mean_loss(params: Any, batch: Any, rng: Any, losses: Callable[..., Any], parts: int) -> Any:
    """Return the loss whose gradient `loss_and_gradients` takes."""
    if parts == 1:
        found, _ = losses(params, batch, rng)
        return found["summed"] / found["n_valid_examples"]

    # Or its gradient would need the activations of all parts at once.
    @jax.checkpoint
    def of_part(part: Any) -> Any:
        found, _ = losses(params, *part)
        return found["summed"], jnp.asarray(found["n_valid_examples"], jnp.float32)

    sums, counts = jax.lax.map(of_part, (_in_turn(batch, parts), jax.random.split(rng, parts)))
    return sums.sum() / counts.sum()


def first_micro_batch(batch: Any, parts: int) -> Any:
    return batch if parts == 1 else jax.tree.map(lambda rows: rows[0], _in_turn(batch, parts))


def _in_turn(batch: Any, parts: int) -> Any:
    """Return the batch with a first axis of parts; each has rows of every device, left in place."""
    layout = on_all_devices(None, "batch")

    def split(rows: jax.Array) -> Any:
        rest = rows.shape[1:]
        by_part = rows.reshape(jax.device_count(), parts, -1, *rest).swapaxes(0, 1)
        return jax.lax.with_sharding_constraint(by_part.reshape(parts, -1, *rest), layout)

    return jax.tree.map(split, batch)


def _gradients_in_parts(
    params: Any, batch: Any, rng: Any, losses: Callable[..., Any], parts: int
) -> tuple[Any, Any, Any]:
    def summed_loss(point: Any, rows: Any, key: Any) -> Any:
        found, model_state = losses(point, rows, key)
        return found["summed"], (jnp.asarray(found["n_valid_examples"], jnp.float32), model_state)

    def add(total: Any, part: Any) -> Any:
        figures, grads = jax.value_and_grad(summed_loss, has_aux=True)(params, *part)
        return jax.tree.map(jnp.add, total, grads), figures

    zeros = jax.tree.map(jnp.zeros_like, params)
    work = _in_turn(batch, parts), jax.random.split(rng, parts)
    total, (sums, (counts, states)) = jax.lax.scan(add, zeros, work)
    count = counts.sum()
    model_state = jax.tree.map(lambda each: each.mean(0).astype(each.dtype), states)
    return sums.sum() / count, model_state, jax.tree.map(lambda g: g / count, total)


def leaf_norms(tree: Any) -> jax.Array:
    leaves = (leaf.astype(jnp.float32) for leaf in jax.tree.leaves(tree))
    return jnp.sqrt(jnp.stack([jnp.sum(leaf * leaf) for leaf in leaves]))
