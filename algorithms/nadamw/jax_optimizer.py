"""NAdamW in JAX; without its look ahead it is AdamW."""

from typing import Any

import jax.numpy as jnp

from algoray.algorithms.jax_base import BuiltInOptimizer, Slots, filled_share, weight_by_weight


def moments(w: Any, *_: Any) -> Slots:
    return {"m": jnp.zeros_like(w), "v": jnp.zeros_like(w)}


def adam_direction(
    count: Any, g: Any, slots: Slots, fresh1: float, fresh2: float, looks_ahead: bool
) -> tuple[Any, Slots]:
    """Return the direction and the new moments, of which the gradient makes these shares."""
    m = slots["m"] + fresh1 * (g - slots["m"])
    v = slots["v"] + fresh2 * (g * g - slots["v"])
    ahead = m + fresh1 * (g - m) if looks_ahead else m
    unbias1, unbias2 = 1 / filled_share(fresh1, count), 1 / filled_share(fresh2, count)
    return ahead * unbias1 / (jnp.sqrt(v * unbias2) + 1e-8), {"m": m, "v": v}


def _adam(
    rate: Any, fresh1: float, beta2: float, weight_decay: float, mask: Any, looks_ahead: bool
) -> BuiltInOptimizer:
    def move(count: Any, w: Any, g: Any, slots: Slots, decays: bool) -> tuple[Any, Slots]:
        direction, slots = adam_direction(count, g, slots, fresh1, 1 - beta2, looks_ahead)
        decay = weight_decay if decays else 0.0
        return -rate * (direction + decay * w), slots

    return weight_by_weight(moments, move, mask)


def nadamw(
    learning_rate: Any, one_minus_beta1: float, beta2: float, weight_decay: float, mask: Any = None
) -> BuiltInOptimizer:
    return _adam(learning_rate, one_minus_beta1, beta2, weight_decay, mask, looks_ahead=True)


def adamw(
    learning_rate: Any, one_minus_beta1: float, beta2: float, weight_decay: float, mask: Any = None
) -> BuiltInOptimizer:
    return _adam(learning_rate, one_minus_beta1, beta2, weight_decay, mask, looks_ahead=False)
