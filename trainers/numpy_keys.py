"""The benchmark's random keys for PyTorch, which are built on NumPy's legacy generator."""

import random
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algoray.runner.facts import Ruleset

_MODULUS = 2**31 - 1
_MADE_AT_ONCE = 64
# Seeding a generator again is ten times cheaper than making one.
_generator = np.random.RandomState(0)
_lock = threading.Lock()


def _draw(key: Any, shape: tuple[int, ...] | None) -> Any:
    seed = int(key) % _MODULUS if np.ndim(key) == 0 else [int(word) % _MODULUS for word in key]
    with _lock:
        _generator.seed(seed)
        return _generator.randint(0, _MODULUS, shape, np.uint32)


def split(seed: Any, num: int = 2) -> NDArray[np.uint32]:
    keys: NDArray[np.uint32] = _draw(seed, (num, 2))
    return keys


def fold_in(seed: Any, data: int) -> list[Any]:
    return [_draw(seed, None), data]


def PRNGKey(seed: int) -> Any:
    return split(seed)[0]


class NumpyKeys:
    def __init__(self, seed: int, ruleset: Ruleset) -> None:
        trial = split(PRNGKey(seed))[0] if ruleset == "external" else PRNGKey(seed)
        _, self.optimizer_init, self.model_init, loop = split(trial, 4)
        self._folded = int(fold_in(loop, 0)[0])  # This half is the same at every step.
        self._twister = random.Random()
        self._first = -1

    def _keys(self, step: int) -> Any:
        # Between two steps the generator's code and state leave the cache, which triples its time.
        if (first := step - step % _MADE_AT_ONCE) != self._first:
            self._first, self._made = first, self._of_steps(range(first, first + _MADE_AT_ONCE))
        return self._made[step - first]

    def _of_steps(self, steps: range) -> NDArray[np.uint32]:
        """Return `split([folded, step], 3)` for each step.

        Python's generator is the same Mersenne Twister, and takes a third of NumPy's time.
        """
        drawn = bytearray()
        for step in steps:
            self._twister.seed(step << 32 | self._folded)
            drawn += self._twister.randbytes(3 * 2 * 4)
        keys: NDArray[np.uint32] = np.frombuffer(drawn, "<u4").reshape(-1, 3, 2) & _MODULUS
        # Python drops a seed's high word if that is 0, and NumPy draws again at the modulus.
        for row in np.flatnonzero((np.array(steps) == 0) | (keys == _MODULUS).any((1, 2))):
            keys[row] = split([self._folded, steps[row]], 3)
        return keys

    def for_step(self, step: int) -> Sequence[Any]:
        keys = self._keys(step)
        return keys[0], keys[1]

    def for_prepare(self, step: int) -> Any:
        return self._keys(step)[2]
