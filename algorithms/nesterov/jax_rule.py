"""The update of SGD with momentum in JAX."""

from typing import Any

import jax.numpy as jnp

from algoray.algorithms.algorithm import Coefficients
from algoray.algorithms.jax_step import BaseRule


class Rule(BaseRule):
    def init(self, name: str, w: Any) -> dict[str, Any]:
        return {"m": jnp.zeros_like(w)}

    def update(self, c: Coefficients, name: str, w: Any, g: Any, state: Any) -> tuple[Any, Any]:
        g = g + c["decay"] * w
        m = c["momentum"] * state["m"] + g
        return w - c["rate"] * (c["of_gradient"] * g + c["of_velocity"] * m), {"m": m}
