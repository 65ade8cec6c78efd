"""The JAX state of releases before 0.3: a built-in's slots for each weight, or the Optax state."""

from typing import Any

import jax

from algoray.trainers import jax_mesh


def as_stored(fresh: Any, params: Any, is_built_in: bool) -> Any:
    inner = fresh[0]["optimizer"]
    return inner["slots"] if is_built_in else inner


def carry_over(fresh: Any, stored: Any, params: Any, steps: int, is_built_in: bool) -> Any:
    state, step = fresh
    if is_built_in:
        count = jax_mesh.from_host(jax.numpy.int32(steps), jax_mesh.replicated())
        stored = {"count": count, "slots": stored}
    return {**state, "optimizer": stored}, step
