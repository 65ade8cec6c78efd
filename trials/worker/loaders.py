"""Loader workers as their trainer sees them: batches in order, made a bounded distance ahead."""

import functools
import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, Executor, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from typing import TypeAlias

from algoray.runner.data import Batch, BatchShard, Source
from algoray.runner.errors import AlgorayError, UsageError, WorkerLostError
from algoray.runner.system.children import child_process, portable

# Waits for the batch of that number; several threads call it at once.
Fetch: TypeAlias = Callable[[int], Batch | AlgorayError]
TRIES_PER_BATCH = 3


@dataclass(frozen=True)
class BatchMaker:
    """The work of a loader, which any process that can open the data may do."""

    reopen: Callable[[], Source]
    fingerprint: str
    seed: int
    shard: BatchShard
    position: int
    # Whether the loaders may run on other nodes than their trainer's.
    anywhere: bool = False

    @functools.cached_property
    def _source(self) -> Source:
        if (source := self.reopen()).fingerprint != self.fingerprint:
            raise UsageError("The data was prepared anew during the run. Start it again.")
        return source

    def __call__(self, index: int) -> Batch | AlgorayError:
        try:
            return self._source.train_batch(self.seed, index, self.shard)
        except Exception as error:
            return portable(error)

    def warm_up(self) -> AlgorayError | None:
        """Make a batch and throw it away: the first imports, shuffles, and after a resume seeks."""
        made = self(self.position)
        return made if isinstance(made, AlgorayError) else None


# Starts so many loaders, and waits until each has warmed up. No batch is made before it is fetched.
LoaderPool: TypeAlias = Callable[[BatchMaker, int], AbstractContextManager[Fetch]]


def run_ahead(loaders: int) -> int:
    """Return how many batches may be made, or in the making, beyond those drawn.

    What is made while the clock is stopped is free to the submission, so they are few.
    """
    return loaders + 2


def died_making(index: int) -> WorkerLostError:
    return WorkerLostError(
        f"{TRIES_PER_BATCH} loader workers died while making batch {index}. "
        "If memory is short, give a smaller --loader-workers."
    )


def in_order(threads: Executor, fetch: Fetch, first: int, ahead: int) -> Iterator[Batch]:
    """Yield the batches from `first` on; none is ordered before one is asked for."""
    pending = deque(threads.submit(fetch, first + offset) for offset in range(ahead))
    for index in itertools.count(first + ahead):
        if isinstance(batch := pending.popleft().result(), AlgorayError):
            raise batch
        pending.append(threads.submit(fetch, index))
        yield batch


@contextmanager
def loaded(maker: BatchMaker, count: int, pool: LoaderPool) -> Iterator[Iterator[Batch]]:
    """Yield a worker's training batches, made by so many loaders."""
    # The pool closes first, which frees the threads that wait for it.
    with ThreadPoolExecutor(run_ahead(count)) as threads, pool(maker, count) as fetch:
        yield in_order(threads, fetch, maker.position, run_ahead(count))


_maker: BatchMaker


def _adopt(maker: BatchMaker) -> AlgorayError | None:
    global _maker
    _maker = maker
    return maker.warm_up()


def _make(index: int) -> Batch | AlgorayError:
    return _maker(index)


@contextmanager
def in_child_processes(maker: BatchMaker, count: int) -> Iterator[Fetch]:
    """The pool of runs without Ray. Each loader has an executor, so that one's death is its own."""
    one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
    replacing, closed = threading.Lock(), threading.Event()

    def fetch(index: int) -> Batch | AlgorayError:
        for _ in range(TRIES_PER_BATCH):
            loader = loaders[index % count]
            try:
                return loader.submit(_make, index).result()
            except BrokenExecutor:
                with replacing:
                    if loaders[index % count] is loader and not closed.is_set():
                        fresh = stack.enter_context(child_process(one_thread))
                        fresh.submit(_adopt, maker)
                        loaders[index % count] = fresh
        return died_making(index)

    with ExitStack() as stack:
        loaders = [stack.enter_context(child_process(one_thread)) for _ in range(count)]
        for started in [loader.submit(_adopt, maker) for loader in loaders]:
            if error := died_making(maker.position) if started.exception() else started.result():
                raise error
        try:
            yield fetch
        finally:
            with replacing:
                closed.set()
