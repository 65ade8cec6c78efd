"""NAdamW's update in JAX; without a look-ahead it is AdamW's."""

from typing import Any

import jax.numpy as jnp

from algoray.algorithms.algorithm import Coefficients
from algoray.algorithms.jax_step import BaseRule


class Rule(BaseRule):
    def init(self, name: str, w: Any) -> dict[str, Any]:
        return {"m": jnp.zeros_like(w), "v": jnp.zeros_like(w)}

    def update(self, c: Coefficients, name: str, w: Any, g: Any, state: Any) -> tuple[Any, Any]:
        m = state["m"] + c["fresh1"] * (g - state["m"])
        v = state["v"] + c["fresh2"] * (g * g - state["v"])
        ahead = m + c["look_ahead"] * (g - m)
        direction = ahead * c["unbias1"] / (jnp.sqrt(v * c["unbias2"]) + 1e-8)
        return w - c["rate"] * (direction + c["decay"] * w), {"m": m, "v": v}
