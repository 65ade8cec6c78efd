"""The `input_queue` that submissions draw from."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from algoray.runner.data import Batch
from algoray.runner.progress import Progress


class Stream(NamedTuple):
    """A worker's training batches on the host."""

    batches: Iterator[Batch]
    # How many are taken and placed at once; for tiny ones, the call costs more than the work.
    together: int = 1


class InputQueue(Iterator[Batch]):
    """Endless batches on the devices. It counts them, which is all that a resume needs."""

    def __init__(self, progress: Progress, place: Callable[[list[Batch]], list[Batch]]) -> None:
        self._progress = progress
        self._place = place
        self._stream = Stream(iter(()))
        self._placed: deque[Batch] = deque()

    def connect(self, stream: Stream, sample: Batch) -> None:
        """Begin, once the position is known. Placing may compile, which must not be charged."""
        self._stream = stream
        self._place([sample] * stream.together)

    def __next__(self) -> Batch:
        if not self._placed:
            start = time.perf_counter()
            self._placed += self._place(list(itertools.islice(*self._stream)))
            self._progress.data_wait_s += time.perf_counter() - start
        self._progress.batches_drawn += 1
        return self._placed.popleft()
