"""The benchmark's random keys in JAX.

They are worked out on the host: compiling Threefry takes a second of every start.
"""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from algoray.runner.facts import Ruleset
from algoray.trainers import jax_mesh

# Starting a computation costs far more than a key, so many are made and sent at once.
_MADE_AT_ONCE = 1024
_SENT_AT_ONCE = 16
_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def folded(keys: NDArray[np.uint32], numbers: Any) -> NDArray[np.uint32]:
    """Return `fold_in(key, number)`, broadcast; `split(key, n)` is the same for 0 to n - 1."""
    first, second, numbers = np.broadcast_arrays(
        keys[..., :1], keys[..., 1:], np.asarray(numbers, np.uint32)[..., None]
    )
    words = first, second, first ^ second ^ np.uint32(0x1BD11BDA)
    left, right = first.copy(), numbers + second
    for group in range(5):
        for bits in _ROTATIONS[group % 2]:
            left += right
            right = (right << bits | right >> (32 - bits)) ^ left
        left += words[(group + 1) % 3]
        right += words[(group + 2) % 3] + np.uint32(group + 1)
    return np.concatenate([left, right], -1)


class JaxKeys:
    def __init__(self, seed: int, ruleset: Ruleset, pmap: bool) -> None:
        key = np.array([0, seed % 2**32], np.uint32)  # As `PRNGKey`, which keeps 32 bits.
        trial = folded(key, 0) if ruleset == "external" else key
        _, optimizer_init, model_init, self._loop = folded(trial, np.arange(4))
        self.optimizer_init, self.model_init = jax.device_put((optimizer_init, model_init))
        # A pmap-era step splits its key over the local devices only, so without this every host
        # would draw the same dropout masks.
        self._host = jax.process_index() if pmap else 0
        # On the mesh, a key enters a global step without being moved first.
        placed: dict[str, Any] = {} if pmap else {"out_shardings": jax_mesh.replicated()}
        self._send = jax.jit(tuple, **placed)
        self._made_from = self._sent_from = -1
        self.for_step(0)  # Compiling is our cost, not the submission's.

    def _of_steps(self, first: int, count: int) -> NDArray[np.uint32]:
        """Return the keys of `data_selection`, `update_params` and `prepare_for_eval`."""
        keys = folded(folded(self._loop, first + np.arange(count))[:, None], np.arange(3))
        if self._host:
            keys[:, 1] = folded(keys[:, 1], self._host)
        return keys

    def for_step(self, step: int) -> Sequence[Any]:
        offset = step % _SENT_AT_ONCE
        if (first := step - offset) != self._sent_from:
            if (start := step - step % _MADE_AT_ONCE) != self._made_from:
                self._made_from, self._made = start, self._of_steps(start, _MADE_AT_ONCE)
            run = self._made[first - start :][:_SENT_AT_ONCE, :2]
            self._sent_from, self._sent = first, self._send(run.reshape(-1, 2))
        keys: Sequence[Any] = self._sent[2 * offset : 2 * offset + 2]
        return keys

    def for_prepare(self, step: int) -> Any:
        return self._send(np.repeat(self._of_steps(step, 1)[:, 2], 2 * _SENT_AT_ONCE, 0))[0]
