"""Schedule-Free AdamW in JAX. The model holds the average x; z takes the steps."""

from typing import Any

import jax
import jax.numpy as jnp

from algoray.algorithms.jax_base import BuiltInOptimizer, Slots, filled_share, weight_by_weight
from algoray.algorithms.schedule_free_adamw.definition import LEAST_RATE, warmed_up, warmup_of


def schedule_free_adamw(
    learning_rate: Any,
    one_minus_beta1: float,
    beta2: float,
    weight_decay: float,
    warmup_factor: float,
    total_steps: int,
    mask: Any = None,
) -> BuiltInOptimizer:
    warmup = warmup_of(warmup_factor, total_steps)

    def y_of(x: Any, slots: Slots) -> Any:
        return x + one_minus_beta1 * (slots["z"] - x)

    def move(count: Any, x: Any, g: Any, slots: Slots, decays: bool) -> tuple[Any, Slots]:
        share, averaging = warmed_up(count.astype(jnp.float32), warmup, jnp.minimum)
        rate = jnp.maximum(learning_rate * share, LEAST_RATE)
        rate *= filled_share(1 - beta2, count) ** 0.5
        decay = weight_decay if decays else 0.0
        v = slots["v"] + (1 - beta2) * (g * g - slots["v"])
        z = slots["z"] - rate * (g / (jnp.sqrt(v) + 1e-8) + decay * y_of(x, slots))
        return averaging * (z - x), {"z": z, "v": v}

    made = weight_by_weight(lambda w, _: {"z": w, "v": jnp.zeros_like(w)}, move, mask)
    return made._replace(gradient_point=lambda state, x: jax.tree.map(y_of, x, state["slots"]))
