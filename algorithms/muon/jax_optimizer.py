"""Muon in JAX."""

import math
from typing import Any

import jax.numpy as jnp

from algoray.algorithms.jax_base import BuiltInOptimizer, Slots, weight_by_weight
from algoray.algorithms.muon.definition import newton_schulz, takes_natural_rule
from algoray.algorithms.nadamw.jax_optimizer import adam_direction, moments


def _published_direction(u: Any) -> Any:
    """The entry takes the first axis for the inputs, also where it is a kernel's height."""
    matrix = u.reshape(len(u), -1)
    rows, columns = matrix.shape
    return newton_schulz(matrix, jnp.linalg.norm).reshape(u.shape) * max(1, columns / rows) ** 0.5


def _natural_direction(u: Any, name: str) -> Any:
    """Orthogonalise with a row for each output unit, whose axes end a Flax kernel."""
    # Attention's input projections end in (heads, features); its output projection begins so.
    layer = name.lower().split("/")[-2:][0]
    into_heads = u.ndim == 3 and layer.endswith(("query", "key", "value", "qkv"))
    matrix = u.reshape(-1, math.prod(u.shape[1:]) if into_heads else u.shape[-1]).T
    rows, columns = matrix.shape
    direction = newton_schulz(matrix, jnp.linalg.norm) * max(1, rows / columns) ** 0.5
    return direction.T.reshape(u.shape)


def muon(
    learning_rate: Any,
    matrix_rate_factor: float,
    momentum: float,
    nesterov: bool,
    matrix_weight_decay: float,
    one_minus_beta1: float,
    beta2: float,
    weight_decay: float,
    rule: str,
    embeddings_by_name: bool,
    names: Any,
    roles: Any,
    mask: Any = None,
) -> BuiltInOptimizer:
    def first_slots(w: Any, name: str, role: str, decays: bool) -> Slots:
        if rule == "published":
            is_matrix = w.ndim >= 2 and "embed" not in name.lower()
        else:
            is_matrix = takes_natural_rule(name, role, w.ndim, embeddings_by_name)
        return {"m": jnp.zeros_like(w)} if is_matrix else moments(w)

    def move(
        count: Any, w: Any, g: Any, slots: Slots, name: str, role: str, decays: bool
    ) -> tuple[Any, Slots]:
        if "v" in slots:
            direction, slots = adam_direction(count, g, slots, one_minus_beta1, 1 - beta2, True)
            return -learning_rate * (direction + (weight_decay if decays else 0.0) * w), slots
        m = slots["m"] + (1 - momentum) * (g - slots["m"])
        u = m + (1 - momentum) * (g - m) if nesterov else m
        direction = _published_direction(u) if rule == "published" else _natural_direction(u, name)
        decay = matrix_weight_decay if decays else 0.0
        return -learning_rate * matrix_rate_factor * (direction + decay * w), {"m": m}

    return weight_by_weight(first_slots, move, names, roles, mask)
