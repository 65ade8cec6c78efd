"""The weights at which a JAX optimizer is evaluated, and their batch statistics."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax

# So large that a batch's own statistics vanish beside it.
_LARGE_STATISTIC = 2.0**40


def states_of_kind(state: Any, kind: type) -> list[Any]:
    """Return the outermost parts of an Optax state that are of this class."""
    parts = jax.tree.leaves(state, is_leaf=lambda part: isinstance(part, kind))
    return [part for part in parts if isinstance(part, kind)]


def evaluates_elsewhere(state: Any) -> bool:
    in_between = [s for s in states_of_kind(state, optax.contrib.SAMState) if s.cache is not None]
    return bool(in_between or states_of_kind(state, optax.contrib.ScheduleFreeState))


def optimizers_own_point(state: Any, params: Any) -> Any:
    """Return the weights that the optimizer's documentation says to evaluate."""

    def is_masked(leaf: Any) -> bool:
        return isinstance(leaf, optax.MaskedNode)

    for part in states_of_kind(state, optax.contrib.ScheduleFreeState):

        def average(z: Any, y: Any, b1: Any = part.b1) -> Any:
            return y if is_masked(z) else ((y - (1 - b1) * z) / b1).astype(y.dtype)

        params = jax.tree.map(average, part.z, params, is_leaf=is_masked)
    for part in states_of_kind(state, optax.contrib.SAMState):
        if part.cache is not None:
            # Between two of its steps down, the model holds a point uphill.
            def downhill(kept: Any, now: Any, uphill: Any = part.steps_since_sync > 0) -> Any:
                return now if is_masked(kept) else jnp.where(uphill, kept, now)

            params = jax.tree.map(downhill, part.cache, params, is_leaf=is_masked)
    return params


def _is_statistic(path: Any) -> bool:
    return getattr(path[-1], "key", None) in ("mean", "var")


def has_statistics(model_state: Any) -> bool:
    return any(_is_statistic(path) for path, _ in jax.tree.leaves_with_path(model_state))


def refreshed_statistics(
    model_state: Any, batches: Sequence[Any], forward: Callable[[Any, Any], Any]
) -> Any:
    """Return the model state with the mean statistics of these batches.

    A layer keeps some share of its old values, which one pass from very large ones shows.
    """

    def filled(value: float) -> Any:
        return jax.tree.map_with_path(
            lambda path, leaf: leaf * 0 + value if _is_statistic(path) else leaf, model_state
        )

    from_large, from_zero = forward(filled(_LARGE_STATISTIC), batches[-1]), filled(0.0)
    for batch in batches:
        from_zero = forward(from_zero, batch)

    def corrected(path: Any, earlier: Any, large: Any, total: Any) -> Any:
        if not _is_statistic(path):
            return earlier
        share = large / _LARGE_STATISTIC
        # A frozen layer keeps all of them.
        return jnp.where(share < 1, total / (1 - share ** len(batches)), earlier)

    return jax.tree.map_with_path(corrected, model_state, from_large, from_zero)
