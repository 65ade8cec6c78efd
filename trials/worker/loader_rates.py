"""Measuring how fast batches come."""

import itertools
import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from algoray.runner.data import Batch, Share, Source
from algoray.trials.sources import Opener
from algoray.trials.worker.loader_link import Link
from algoray.trials.worker.loaders import Launch, Loaders

# No trial's, in all likelihood, so that measuring warms no trial's pages.
MEASURING_SEED = 2**62 + 1


def batch_cpu_s(source: Source, share: Share, within_s: float = 1.0) -> float:
    """Return the seconds of one core that a batch takes; other load on the machine is left out."""
    source.train_batch(MEASURING_SEED, 0, share)
    start, deadline = time.process_time(), time.perf_counter() + within_s
    for made in itertools.count(1):
        source.train_batch(MEASURING_SEED, made, share)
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
    reopen: Opener,
    fingerprint: str,
    share: Share,
    count: int,
    launch: Launch | None = None,
    at_least_s: float = 2.0,
) -> float:
    """Return the batches a second that so many loaders bring to this process."""
    # Each count gets batches of its own, which no earlier one has read into memory.
    with Loaders(reopen, fingerprint, MEASURING_SEED + count, share, 0, count, launch) as batches:
        return batches_per_s(batches, count, at_least_s)


def hand_over_cpu_s(batch: Batch) -> float:
    """Return the seconds of one core that bringing the batch from a loader takes, at both ends."""
    sender, receiver = map(Link, socket.socketpair())
    with closing(sender), closing(receiver), ThreadPoolExecutor(1) as thread:
        start = time.process_time()
        for _ in range(3):
            thread.submit(sender.send, batch)
            receiver.receive()
        return (time.process_time() - start) / 3
