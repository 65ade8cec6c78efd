import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from algoray.datasets.cache import Cache
from algoray.datasets.corpus import MODULES
from algoray.datasets.imagenet.source import ImageNet
from algoray.datasets.local_cache import corpora_of, local_copy
from algoray.runner.data import BatchShard
from algoray.runner.errors import UsageError
from algoray.workloads.registry import base_names, find_facts
from tests.datasets import imagenet_files as files

DATA = ImageNet(eval_train=1, side=32)


@pytest.fixture
def data_dir(tmp_path):
    return files.prepared(tmp_path)


def copy(data_dir):
    return local_copy(str(data_dir), corpora_of("imagenet_vit"), data_dir.parent / "local")


def stamps(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.glob("*.cache/*")}


@pytest.mark.parametrize("name", sorted(set(base_names()) - {"chars", "digits"}))
def test_each_workload_has_the_corpus_copied_that_it_opens(name, tmp_path):
    with pytest.raises(UsageError, match=f"data prepare {corpora_of(name)[0]} "):
        find_facts(name).dataset.open(tmp_path)
    assert set(corpora_of(name)) <= set(MODULES)


def test_a_node_copies_once_and_then_reads_only_its_copy(data_dir):
    expected = DATA.open(data_dir).train_batch(0, 0, BatchShard(15))
    with ThreadPoolExecutor() as workers:
        (local,) = set(workers.map(copy, [data_dir] * 3))
    before = stamps(local)
    for shard in data_dir.glob("*.cache/train-*"):
        shard.unlink()
    assert stamps(copy(data_dir)) == before
    assert np.array_equal(
        DATA.open(local).train_batch(0, 0, BatchShard(15))["inputs"], expected["inputs"]
    )


def test_a_damaged_copy_is_mended_and_its_good_files_are_kept(data_dir):
    before = stamps(local := copy(data_dir))
    (shard,) = local.glob("*.cache/train-*.images")
    shard.write_bytes(bytes(shard.stat().st_size))
    after = stamps(copy(data_dir))
    assert {name for name in after if after[name] != before[name]} == {shard.name, "manifest.json"}
    Cache.read(shard.parent).verify(every_byte=True)


def test_a_stale_copy_is_replaced(data_dir):
    copy(data_dir)
    shutil.rmtree(data_dir)
    files.prepared(data_dir.parent, per_class=6)
    assert DATA.open(copy(data_dir)).examples("train") == 18
    assert stamps(copy(data_dir)).keys() == stamps(data_dir).keys()


def test_damage_in_the_shared_cache_is_not_copied(data_dir):
    (shard,) = data_dir.glob("*.cache/train-*.images")
    shard.write_bytes(bytes(shard.stat().st_size))
    with pytest.raises(UsageError, match=f"damaged.*--data-dir {data_dir} --overwrite"):
        copy(data_dir)
    assert not list(data_dir.parent.glob("local/*/*/manifest.json"))


def test_a_full_disk_is_found_before_copying(data_dir, monkeypatch):
    usage = shutil.disk_usage(data_dir)._replace(free=1_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UsageError, match=r"GB free.*--local-cache"):
        copy(data_dir)


def test_a_bucket_is_copied_like_a_folder(data_dir, tmp_path):
    """A `file://` URI goes through pyarrow's file systems, as `s3://` and `gs://` do."""
    local = local_copy(data_dir.as_uri(), corpora_of("imagenet_vit"), tmp_path / "local")
    assert DATA.open(local).fingerprint == DATA.open(data_dir).fingerprint
    with pytest.raises(UsageError, match="Run: algoray data prepare cifar10 --data-dir file://"):
        local_copy(data_dir.as_uri(), corpora_of("cifar"), tmp_path / "local")
