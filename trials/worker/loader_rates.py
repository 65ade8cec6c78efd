"""Measuring how fast batches come."""

import dataclasses
import itertools
import time
from collections.abc import Iterator

from algoray.runner.data import BatchShard, Source
from algoray.trials.plan import MEASURING_SEED
from algoray.trials.worker.loaders import BatchMaker, LoaderPool, loaded


def batch_cpu_s(source: Source, shard: BatchShard, within_s: float = 1.0) -> float:
    """Return the seconds of one core that a batch takes; other load on the machine is left out."""
    source.train_batch(MEASURING_SEED, 0, shard)
    start, deadline = time.process_time(), time.perf_counter() + within_s
    for made in itertools.count(1):
        source.train_batch(MEASURING_SEED, made, shard)
        if made == 50 or time.perf_counter() > deadline:
            break
    return (time.process_time() - start) / made


def batches_per_s(batches: Iterator[object], loaders: int, at_least_s: float) -> float:
    """Return the steady rate of a feed that is drained at once."""
    # Loaders finish in waves, so whole waves are timed, and the first two only fill the pipe.
    wave = max(loaders, 1)
    for _ in range(2 * wave):
        next(batches)
    start = time.perf_counter()
    for drawn in itertools.count(1):
        next(batches)
        if drawn % wave == 0 and (elapsed_s := time.perf_counter() - start) >= at_least_s:
            break
    return drawn / elapsed_s


def loaders_per_s(
    maker: BatchMaker, count: int, pool: LoaderPool, at_least_s: float = 2.0
) -> float:
    """Return the batches a second that so many loaders bring to this process."""
    # Each count gets batches of its own, which no earlier one has read into memory.
    with loaded(dataclasses.replace(maker, seed=MEASURING_SEED + count), count, pool) as batches:
        return batches_per_s(batches, count, at_least_s)
