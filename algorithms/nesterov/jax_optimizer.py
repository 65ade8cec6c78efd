"""SGD with momentum in JAX."""

from typing import Any

import jax.numpy as jnp

from algoray.algorithms.jax_base import BuiltInOptimizer, Slots, weight_by_weight


def _sgd(
    rate: Any, momentum: float, weight_decay: float, mask: Any, looks_ahead: bool
) -> BuiltInOptimizer:
    def move(count: Any, w: Any, g: Any, slots: Slots, decays: bool) -> tuple[Any, Slots]:
        g = g + weight_decay * w if decays else g
        m = momentum * slots["m"] + g
        return -rate * (g + momentum * m if looks_ahead else m), {"m": m}

    return weight_by_weight(lambda w, _: {"m": jnp.zeros_like(w)}, move, mask)


def nesterov(
    learning_rate: Any, one_minus_beta1: float, weight_decay: float, mask: Any = None
) -> BuiltInOptimizer:
    return _sgd(learning_rate, 1 - one_minus_beta1, weight_decay, mask, looks_ahead=True)


def heavy_ball(
    learning_rate: Any, one_minus_beta1: float, weight_decay: float, mask: Any = None
) -> BuiltInOptimizer:
    return _sgd(learning_rate, 1 - one_minus_beta1, weight_decay, mask, looks_ahead=False)
