"""Sources that loader processes can import, and what is asked of every pool of them."""

import functools
import os
import signal
import time
from collections import namedtuple

import numpy as np
import psutil

from algoray.datasets.imagenet.source import ImageNet
from algoray.runner.data import BatchShard, Source
from algoray.runner.errors import UsageError
from algoray.trials.worker.loaders import BatchMaker, in_child_processes, loaded, run_ahead

Pair = namedtuple("Pair", "strided empty")


class Diary(Source):
    """Leaves a file for each batch that it begins, named by the index and the process."""

    def __init__(self, folder, faults=()):
        self.folder, self.faults = folder, dict(faults)

    def examples(self, split):
        return 0

    def eval_batches(self, split, seed, shard):
        return iter(())

    def train_batch(self, seed, index, shard):
        first_try = index not in self.begun()
        (self.folder / f"{index}.{os.getpid()}").touch()
        fault = self.faults.get(index)
        if fault == "die always" or (fault == "die once" and first_try):
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "refuse":
            raise UsageError("The shard is damaged.")
        if fault == "crash":
            raise ZeroDivisionError
        time.sleep(0.03 * (index % 3 == 0))  # So that batches arrive out of order.
        rows = np.full((shard.size, 100_000), index)
        return {"rows": rows, "_pair": Pair(rows[:, ::7], np.zeros((0, 3))), "weights": None}

    def begun(self):
        return {int(path.stem) for path in self.folder.iterdir()}

    def processes(self):
        return {int(path.suffix[1:]) for path in self.folder.iterdir()}

    def loaders(self, count, pool=in_child_processes, position=0):
        reopen = functools.partial(Diary, self.folder, self.faults)
        return loaded(BatchMaker(reopen, self.fingerprint, 0, BatchShard(4), position), count, pool)


def eventually(holds):
    deadline = time.monotonic() + 120
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def check_order_and_run_ahead(folder, pool, pause_s=0.3):
    diary = Diary(folder, {10: "die once"})
    with diary.loaders(2, pool, position=7) as batches:
        time.sleep(0.2)
        assert diary.begun() == {7}, "loaders may warm up, but not work ahead of the clock"
        drawn = [next(batches) for _ in range(9)]
        allowed = set(range(7, 16 + run_ahead(2)))
        eventually(lambda: diary.begun() >= allowed)
        time.sleep(pause_s)
        assert diary.begun() == allowed
        eventually(lambda: len(diary.processes()) == 3)
    for index, batch in enumerate(drawn, 7):
        assert (batch["rows"] == index).all()
        assert np.array_equal(batch["_pair"].strided, batch["rows"][:, ::7])
        assert batch["_pair"].empty.shape == (0, 3) and batch["weights"] is None
    return diary


def check_imagenet_batches(data_dir, count, pool):
    data, shard = ImageNet(1, randaugment_and_mixup=True, side=32), BatchShard(8, rank=1, workers=2)
    source, reopen = data.open(data_dir), functools.partial(data.open, data_dir)
    with loaded(BatchMaker(reopen, source.fingerprint, -5, shard, 3), count, pool) as batches:
        for index in range(3, 12):
            np.testing.assert_equal(next(batches), source.train_batch(-5, index, shard))
