"""The benchmark's random keys in JAX."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from algoray.runner.facts import Ruleset
from algoray.trainers import jax_mesh

# Starting a computation costs far more than a key, so each makes those of several steps.
_STEPS_AT_ONCE = 16


def _step_keys(loop: Any, step: Any) -> jax.Array:
    return jax.random.split(jax.random.fold_in(loop, step), 4)


def _run_of_keys(loop: Any, first: Any, pmap_rank: int) -> list[tuple[Any, Any]]:
    keys = jax.vmap(_step_keys, (None, 0))(loop, first + np.arange(_STEPS_AT_ONCE, dtype="u4"))
    update = keys[:, 1]
    if pmap_rank:
        # A pmap-era step splits its key over the local devices only, so without this every
        # host would draw the same dropout masks.
        update = jax.vmap(jax.random.fold_in, (0, None))(update, pmap_rank)
    return [(keys[i, 0], update[i]) for i in range(_STEPS_AT_ONCE)]


class JaxKeys:
    def __init__(self, seed: int, ruleset: Ruleset, pmap: bool) -> None:
        def derive(key: Any) -> Any:
            trial = jax.random.split(key)[0] if ruleset == "external" else key
            return tuple(jax.random.split(trial, 4))[1:]

        self.optimizer_init, self.model_init, loop = jax.jit(derive)(jax.random.PRNGKey(seed))
        self._loop = np.asarray(loop)
        # On the mesh, a key enters a global step without being moved first.
        placed: dict[str, Any] = {} if pmap else {"out_shardings": jax_mesh.replicated()}
        run = functools.partial(_run_of_keys, pmap_rank=jax.process_index() if pmap else 0)
        self._make_run = jax.jit(run, **placed)
        self._make_prepare = jax.jit(lambda loop, step: _step_keys(loop, step)[2], **placed)
        self._first = -1
        self._run: list[tuple[Any, Any]] = []
        # Compiling these is our cost, not the submission's.
        self._make_run(self._loop, np.uint32(0))
        self.for_prepare(0)

    def for_step(self, step: int) -> Sequence[Any]:
        offset = step % _STEPS_AT_ONCE
        if step - offset != self._first:
            self._first = step - offset
            self._run = self._make_run(self._loop, np.uint32(self._first))
        return self._run[offset]

    def for_prepare(self, step: int) -> Any:
        return self._make_prepare(self._loop, np.uint32(step))
