"""Muon's update in JAX."""

import math
from typing import Any

import jax.numpy as jnp

from algoray.algorithms.algorithm import Coefficients
from algoray.algorithms.muon.definition import orthogonalised, takes_muon
from algoray.algorithms.nadamw import jax_rule as nadamw


def _outputs(name: str, shape: tuple[int, ...]) -> int:
    """Return the output units of a Flax kernel, whose last axes they are."""
    # Attention's input projections end in (heads, features); its output projection begins so.
    layer = name.lower().split("/")[-2:][0]
    into_heads = len(shape) == 3 and layer.endswith(("query", "key", "value", "qkv"))
    return math.prod(shape[1:]) if into_heads else shape[-1]


class Rule(nadamw.Rule):
    def _takes_muon(self, name: str, w: Any) -> bool:
        # Attention's biases have two axes in Flax and one in PyTorch.
        return takes_muon(name, w.ndim) and not name.endswith("bias")

    def init(self, name: str, w: Any) -> dict[str, Any]:
        return {"m": jnp.zeros_like(w)} if self._takes_muon(name, w) else super().init(name, w)

    def update(self, c: Coefficients, name: str, w: Any, g: Any, state: Any) -> tuple[Any, Any]:
        if not self._takes_muon(name, w):
            return super().update(c, name, w, g, state)
        m = state["m"] + c["matrix_fresh"] * (g - state["m"])
        ahead = m + c["matrix_look_ahead"] * (g - m)
        direction = orthogonalised(ahead.reshape(-1, _outputs(name, w.shape)).T).T.reshape(w.shape)
        return w - c["matrix_rate"] * (direction + c["matrix_decay"] * w), {"m": m}
