"""What the built-in JAX optimizers share."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp

Slots: TypeAlias = dict[str, jax.Array]


class BuiltInOptimizer(NamedTuple):
    """An Optax transformation that may also say where its gradient is taken."""

    init: Callable[..., Any]
    update: Callable[..., Any]
    gradient_point: Callable[[Any, Any], Any] | None = None


def weight_by_weight(
    first_slots: Callable[..., Slots], move: Callable[..., tuple[Any, Slots]], *trees: Any
) -> BuiltInOptimizer:
    """Return the optimizer of `move(count, w, g, slots, ...)`, which gives an update and slots.

    Both functions also get the weight's leaf of each further tree. A tree that is None is true
    everywhere, as Optax's masks are.
    """

    def filled(params: Any) -> list[Any]:
        return [jax.tree.map(lambda _: True, params) if tree is None else tree for tree in trees]

    def init(params: Any) -> Any:
        slots = jax.tree.map(first_slots, params, *filled(params))
        return {"count": jnp.zeros((), jnp.int32), "slots": slots}

    def update(grads: Any, state: Any, params: Any, **_: Any) -> Any:
        count = state["count"] + 1
        pairs = jax.tree.map(
            lambda *leaves: move(count, *leaves), params, grads, state["slots"], *filled(params)
        )
        updates = jax.tree.map(lambda _, pair: pair[0], params, pairs)
        slots = jax.tree.map(lambda _, pair: pair[1], params, pairs)
        return updates, {"count": count, "slots": slots}

    return BuiltInOptimizer(init, update)


def filled_share(fresh: float, count: Any) -> Any:
    """Return `1 - (1 - fresh) ** count`, of which float32 would lose digits in that form."""
    return 1.0 if fresh >= 1 else -jnp.expm1(count * math.log1p(-fresh))
