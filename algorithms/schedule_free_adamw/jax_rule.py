"""Schedule-Free AdamW in JAX. The model holds the average x; z takes the steps."""

from typing import Any

import jax.numpy as jnp

from algoray.algorithms.algorithm import Coefficients
from algoray.algorithms.jax_step import BaseRule


class Rule(BaseRule):
    probes = True

    def init(self, name: str, w: Any) -> dict[str, Any]:
        return {"z": jnp.copy(w), "v": jnp.zeros_like(w)}

    def probe(self, c: Coefficients, w: Any, state: Any) -> Any:
        return w + c["towards_z"] * (state["z"] - w)

    def update(self, c: Coefficients, name: str, w: Any, g: Any, state: Any) -> tuple[Any, Any]:
        y = self.probe(c, w, state)
        v = state["v"] + c["fresh2"] * (g * g - state["v"])
        z = state["z"] - c["rate"] * (g / (jnp.sqrt(v) + 1e-8) + c["decay"] * y)
        return w + c["averaging"] * (z - w), {"z": z, "v": v}
