"""Where training batches are made: in the trainer's own thread, ahead of it, or by loaders."""

import functools
import itertools
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass

from algoray.runner.data import Batch, BatchShard, Source
from algoray.runner.queue import Stream
from algoray.trials.plan import Plan
from algoray.trials.sources import Opener, open_source, opener
from algoray.trials.worker import loader_counts
from algoray.trials.worker.context import WorkerContext
from algoray.trials.worker.loaders import BatchMaker, in_order, loaded, run_ahead

# Handing a batch over between threads costs about this much.
_HAND_OVER_S = 3e-4
_TOGETHER = 16
_TOLERATED_WAIT = 0.05


@dataclass
class Feed:
    """One worker's training batches."""

    plan: Plan
    context: WorkerContext
    source: Source
    reopen: Opener
    loaders: int
    # The time spent waiting for batches that were being made elsewhere.
    waited_s: float = 0.0

    @contextmanager
    def __call__(self, shard: BatchShard, position: int) -> Iterator[Stream]:
        """Yield all batches after the first `position`."""
        seed, source = self.plan.seed, self.source

        def make(index: int) -> Batch:
            return source.train_batch(seed, index, shard)

        if self.loaders:
            maker = BatchMaker(
                self.reopen,
                source.fingerprint,
                seed,
                shard,
                position,
                self.plan.config.loader_placement == "any",
            )
            if maker.anywhere:
                self.context.enter("opening the data")
            with loaded(maker, self.loaders, self.context.loaders) as batches:
                yield Stream(self._timed(batches))
        elif _is_quick(make, position):
            # Several ranks might judge differently, and must issue their work in one order.
            yield Stream(
                map(make, itertools.count(position)), _TOGETHER if shard.workers == 1 else 1
            )
        else:
            with ThreadPoolExecutor(1) as pool:
                yield Stream(self._timed(in_order(pool, make, position, run_ahead(0))))

    def _timed(self, batches: Iterator[Batch]) -> Iterator[Batch]:
        while True:
            start = time.perf_counter()
            batch = next(batches)
            self.waited_s += time.perf_counter() - start
            yield batch

    def advise(self, clock_s: float) -> None:
        """Warn if any worker waited for too much of this time; every rank must call it."""
        waited_s = max(self.context.peers.gather(self.waited_s))
        if waited_s <= _TOLERATED_WAIT * clock_s or not self.context.peers.leads:
            return
        most = loader_counts.most_for(self.plan, self.context)
        remedy = loader_counts.remedy(self.plan, self.source)
        if self.loaders < most:
            remedy = f"Raise --loader-workers from {self.loaders}; there are cores for {most}."
        self.context.warn(
            f"The trial waited for data for {waited_s / max(clock_s, waited_s):.0%} of its time "
            f"({waited_s:,.1f} s). {remedy}"
        )


def choose_feed(plan: Plan, context: WorkerContext, source: Source) -> Feed:
    """Return the feed for this worker; no device is in use yet, and every rank must call it."""
    reopen, loaders = opener(plan.facts, plan.config), plan.config.loader_workers
    if plan.config.loader_placement == "any":
        # Each loader's node finds the data for itself, and may have to copy it.
        reopen = functools.partial(open_source, plan.facts, plan.config)
    if loaders == "auto":
        loaders = loader_counts.automatic(plan, context, source, reopen)
    return Feed(plan, context, source, reopen, loaders)


def _is_quick(make: Callable[[int], Batch], position: int) -> bool:
    make(position)  # The first call shuffles the epoch.
    start = time.thread_time()
    make(position)
    return time.thread_time() - start < _HAND_OVER_S
