"""The `input_queue` that submissions draw from."""

import time
from collections.abc import Callable, Iterator

from algoray.runner.data import Batch
from algoray.runner.progress import Progress


class InputQueue(Iterator[Batch]):
    """Endless batches on the devices. It counts them, which is all that a resume needs."""

    def __init__(self, progress: Progress, place: Callable[[Batch], Batch]) -> None:
        self._progress = progress
        self._place = place
        # Set once the position is known, which is after a restore.
        self.feed: Iterator[Batch] = iter(())

    def __next__(self) -> Batch:
        start = time.perf_counter()
        batch = self._place(next(self.feed))
        self._progress.batches_drawn += 1
        self._progress.data_wait_s += time.perf_counter() - start
        return batch
