"""What data takes of a disk: room that is checked before any work, and the bytes that are read."""

import json
import shutil

import pytest

from algoray.datasets import preparation, unpacking
from algoray.datasets.cache import Cache, Column
from algoray.datasets.corpus import MODULES, find_corpus
from algoray.runner.errors import UsageError
from benchmarks import cold_cache
from tests.datasets.imagenet_files import tar


@pytest.fixture
def leave_free(monkeypatch, tmp_path):
    def leave(count):
        usage = shutil.disk_usage(tmp_path)._replace(free=count)
        monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)

    return leave


@pytest.mark.parametrize("name", [name for name in MODULES if find_corpus(name).downloads])
def test_nothing_is_downloaded_unless_the_cache_will_fit_too(
    name, tmp_path, leave_free, monkeypatch
):
    corpus = find_corpus(name)
    monkeypatch.setattr(preparation, "fetch", lambda *_: pytest.fail("downloaded"))
    leave_free(1e9 * corpus.sizes.source_gb)
    with pytest.raises(UsageError, match=f"Preparing {name} needs about .* GB free"):
        preparation.prepare(corpus, tmp_path)


@pytest.mark.parametrize("name", ["fastmri", "librispeech", "wmt"])
def test_nothing_is_unpacked_unless_the_cache_will_fit_too(name, tmp_path, leave_free, monkeypatch):
    (archive := tmp_path / "archive.tar").write_bytes(tar({"a.txt": b"a"}))
    monkeypatch.setattr(unpacking, "unpack", lambda *_: pytest.fail("unpacked"))
    leave_free(1.1 * archive.stat().st_size)
    with pytest.raises(UsageError, match=f"Preparing {name} needs about"):
        preparation.prepare(find_corpus(name), tmp_path / "data", archive)


def test_status_gives_the_sizes_of_what_is_missing(say):
    rows = json.loads(say("data status --data-dir data --json"))
    details = {row["name"]: row["details"] for row in rows}
    assert details["criteo1tb"].startswith("494 GB, from 276 GB: algoray data prepare criteo1tb")


def test_a_shard_fetches_little_more_than_its_headers_and_the_rows_that_are_read(tmp_path):
    block = cold_cache.to_table({"row": cold_cache.zeros("u1", 68_000, 113)})
    entry = cold_cache.write_shard(tmp_path / "train.arrow", "train", [block] * 200)
    cache = Cache(tmp_path, "criteo1tb", 1, (entry,), (), {})
    cold_cache.drop_from_memory(cache)
    column = Column(cache.shard(entry)["row"])
    assert len(column) == 200 * 68_000
    headers = cold_cache.bytes_in_memory(cache)
    assert headers < 200 * 16_000
    for start in range(30_000, len(column), 680_000):
        assert not any(rows.any() for rows in column.span(start, start + 100))
    assert cold_cache.bytes_in_memory(cache) - headers < 2 * 20 * 100 * 113
