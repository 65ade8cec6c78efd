"""Where training batches are made: in the trainer's own thread, or ahead of it."""

import itertools
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import TypeAlias

from algoray.runner.data import Batch, Share, Source
from algoray.trials.plan import Plan
from algoray.trials.station import Station

# Batches made while the clock is stopped are free to the submission, so there are few.
RUN_AHEAD = 2
# Handing a batch over between threads costs about this much.
_HAND_OVER_S = 3e-4

# From the worker's share and the number of batches drawn so far to all further batches.
Feed: TypeAlias = Callable[[Share, int], AbstractContextManager[Iterator[Batch]]]


def choose_feed(plan: Plan, station: Station, source: Source) -> Feed:
    """Return the feed for this worker; no device is in use yet."""

    @contextmanager
    def start(share: Share, position: int) -> Iterator[Iterator[Batch]]:
        def make(index: int) -> Batch:
            return source.train_batch(plan.seed, index, share)

        if _is_quick(make, position):
            yield map(make, itertools.count(position))
            return
        with ThreadPoolExecutor(1) as pool:
            yield _ahead(pool, make, position)

    return start


def _is_quick(make: Callable[[int], Batch], position: int) -> bool:
    make(position)  # The first call shuffles the epoch.
    start = time.thread_time()
    make(position)
    return time.thread_time() - start < _HAND_OVER_S


def _ahead(pool: ThreadPoolExecutor, make: Callable[[int], Batch], first: int) -> Iterator[Batch]:
    pending = deque(pool.submit(make, first + offset) for offset in range(RUN_AHEAD))
    for index in itertools.count(first + RUN_AHEAD):
        batch = pending.popleft().result()
        pending.append(pool.submit(make, index))
        yield batch
