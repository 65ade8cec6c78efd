import functools
import subprocess
import sys

import pytest

from algoray.datasets.imagenet.source import ImageNet
from algoray.runner.data import BatchShard
from algoray.runner.errors import TrialError, UsageError, WorkerLostError
from algoray.trials.worker.loaders import BatchMaker, in_child_processes, loaded
from tests.datasets import imagenet_files
from tests.shared_files import ROOT
from tests.trials import loader_sources
from tests.trials.loader_sources import Diary, alive, eventually


def test_batches_come_in_order_a_bounded_way_ahead_even_if_a_loader_is_killed(tmp_path):
    diary = loader_sources.check_order_and_run_ahead(tmp_path, in_child_processes)
    assert not any(map(alive, diary.processes()))


@pytest.mark.parametrize(("count", "cache"), [(1, "decoded"), (3, "jpeg")])
def test_the_number_of_loaders_changes_no_batch(count, cache, tmp_path):
    data_dir = imagenet_files.prepared(tmp_path, cache=cache)
    loader_sources.check_imagenet_batches(data_dir, count, in_child_processes)


@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        ("refuse", UsageError, "^The shard is damaged.$"),
        ("crash", TrialError, "ZeroDivisionError"),
        ("die always", WorkerLostError, "3 loader workers died while making batch 1"),
    ],
)
def test_a_batch_that_cannot_be_made_stops_the_trainer(fault, error, message, tmp_path):
    with Diary(tmp_path, {1: fault}).loaders(1) as batches:
        assert (next(batches)["rows"] == 0).all()
        with pytest.raises(error, match=message):
            next(batches)


def test_loaders_that_find_no_data_or_other_data_are_refused_at_the_start(tmp_path):
    missing = functools.partial(ImageNet(1).open, tmp_path)
    for reopen, message in [
        (missing, "not prepared"),
        (functools.partial(Diary, tmp_path), "anew"),
    ]:
        with (
            pytest.raises(UsageError, match=message),
            loaded(BatchMaker(reopen, "ours", 0, BatchShard(4), 0), 1, in_child_processes),
        ):
            pass


TRAINER = """
import pathlib, sys
from tests.trials.loader_sources import Diary
with Diary(pathlib.Path(sys.argv[1])).loaders(2) as batches:
    for batch in batches:
        pass
"""


def test_loaders_end_with_a_killed_trainer(tmp_path):
    diary = Diary(tmp_path)
    with subprocess.Popen([sys.executable, "-c", TRAINER, tmp_path], cwd=ROOT) as trainer:
        try:
            eventually(lambda: len(diary.processes()) == 2)
        finally:
            trainer.kill()
    eventually(lambda: not any(map(alive, diary.processes())))
