"""`algoray.log` inside compiled JAX code, whose values the device sends when it gets to them."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

# Compiled code outlives a trial in JAX's caches, so it must not hold on to one.
_arrived: list[dict[str, Any]] = []
_was_traced = False


def _arrive(values: Mapping[str, Any]) -> None:
    _arrived.append(jax.tree.map(np.array, dict(values)))


class CompiledLog:
    """The host runs ahead of the device, so the device itself tells where each step ends."""

    def __init__(self, append: Callable[[Mapping[str, Any], int], None]) -> None:
        _arrived.clear()

        def step_has_ended(step: Any) -> None:
            while _arrived:
                append(_arrived.pop(0), int(step))

        def after(_: Any, step: Any) -> Any:
            jax.debug.callback(step_has_ended, step)
            return step + 1

        self._after = jax.jit(after, keep_unused=True)

    @property
    def is_used(self) -> bool:
        return _was_traced

    def takes(self, values: Mapping[str, Any]) -> bool:
        """Have the device send the values, if this code is being traced and not run."""
        global _was_traced
        is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
        # Constants too must be logged in every step, and not once while tracing.
        if not is_traced and not isinstance(jax.lax.add(0, 0), jax.core.Tracer):
            return False
        jax.debug.callback(_arrive, jax.tree.map(jnp.asarray, dict(values)))
        _was_traced = True
        return True

    def end_step(self, step: int, returned: Any) -> None:
        arrays = (leaf for leaf in jax.tree.leaves(returned[1]) if isinstance(leaf, jax.Array))
        if (weight := next(arrays, None)) is not None:
            # While this result lives, whoever waits for the devices waits for the callback too.
            self._last = self._after(weight.addressable_data(0), np.int32(step))
