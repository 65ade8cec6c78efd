"""Opens caches of each large data set's true shape, cold, and times their first batches.

The caches are sparse files: their headers, offsets and indexes are real, and the rest reads as
zeros. So the bytes that are fetched are those of real data, and the times leave out the disk's.
The other data sets are at most 1 GiB, and are read whole when they are opened.
"""

import argparse
import ctypes
import io
import json
import mmap
import os
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from algoray.datasets import subwords
from algoray.datasets.cache import Cache, Entry, cache_folder, to_table
from algoray.datasets.corpus import find_corpus
from algoray.datasets.criteo import lines
from algoray.datasets.criteo import preparing as criteo
from algoray.datasets.fastmri import kspace
from algoray.datasets.fastmri.preparing import OFFICIAL_SLICES
from algoray.datasets.finewebedu import preparing as finewebedu
from algoray.datasets.imagenet import preparing as imagenet
from algoray.datasets.librispeech import preparing as librispeech
from algoray.runner.data import BatchShard
from algoray.runner.facts import OFFICIAL_GPUS
from algoray.workloads.registry import find_facts

# Never written to, so it takes no memory.
_ZEROS = np.zeros(1 << 28, np.uint8)
# A split, and the tables that become the record batches of one of its shards.
Shard = tuple[str, Iterable[pa.Table]]


def zeros(dtype: Any, *shape: int) -> np.ndarray:
    return _ZEROS.view(dtype)[: np.prod(shape)].reshape(shape)


def lists_of_zeros(dtype: Any, count: int, length: int) -> pa.Array:
    starts = np.arange(count + 1) * length
    return pa.LargeListArray.from_arrays(starts, zeros(dtype, count * length))


class SparseFile(io.FileIO):
    """Leaves a hole in place of each part of `_ZEROS` that is written."""

    def write(self, data: Any) -> int:
        if getattr(data, "address", None) == _ZEROS.ctypes.data:
            self.seek(data.size, os.SEEK_CUR)
            return data.size
        return super().write(data)


def parts(total: int, size: int) -> list[int]:
    return [min(size, total - start) for start in range(0, total, size)]


def criteo1tb_shards() -> Iterator[Shard]:
    """As from the text days: a shard a day, and a record batch for each block of text."""
    for split, rows in criteo.OFFICIAL_ROWS.items():
        for day_rows in parts(rows, criteo.OFFICIAL_ROWS["train"] // criteo.LAST_DAY + 1):
            counts = parts(day_rows, criteo.BLOCK_BYTES // 245)
            yield split, (to_table({"row": zeros("u1", n, lines.ROW.itemsize)}) for n in counts)


def fastmri_shards() -> Iterator[Shard]:
    side = kspace.SIDE
    for split, slices in OFFICIAL_SLICES.items():
        for volume in parts(slices, 36):
            if split == "train":
                columns = {"columns": lists_of_zeros("f4", volume, 2 * 368 * side)}
                columns["target"] = zeros("f4", volume, side, side)
            else:
                columns = dict.fromkeys(("inputs", "targets"), zeros("f4", volume, side, side))
            yield split, [to_table({**columns, "volume_max": np.ones(volume, "f4")})]


def finewebedu_shards() -> Iterator[Shard]:
    length = finewebedu.LENGTH + 1
    for split, documents in (("train", finewebedu.TRAIN_SEQUENCES), ("validation", 972_000)):
        for in_shard in parts(documents, 200_000):
            counts = parts(in_shard, finewebedu.BLOCK_TOKENS // length)
            blocks = (
                {"tokens": lists_of_zeros("u2", n, length), "length": np.full(n, length, "i4")}
                for n in counts
            )
            yield split, map(to_table, blocks)


def librispeech_shards() -> Iterator[Shard]:
    for split, utterances in librispeech.OFFICIAL_UTTERANCES.items():
        for in_shard in parts(utterances, librispeech.JOB_UTTERANCES):
            blocks = (
                {"audio": lists_of_zeros("i2", n, 195_000), "tokens": lists_of_zeros("i2", n, 50)}
                for n in parts(in_shard, 64)
            )
            yield split, map(to_table, blocks)


def imagenet_shards() -> Iterator[Shard]:
    """The indexes of a decoded cache, since zeros are no JPEG."""
    rng, height, width = np.random.default_rng(0), 416, 500
    for split in ("train", "validation"):
        for count in parts(imagenet.OFFICIAL_SIZES[split], 4_500):
            same = {"label": 0, "height": height, "width": width, "crc32c": 0, "decoded": True}
            index = {name: np.full(count, value) for name, value in same.items()}
            index["key"] = rng.integers(0, 2**63, count)
            index["bytes"] = np.full(count, 3 * height * width)
            index["offset"] = np.arange(count) * index["bytes"]
            yield split, [to_table(index)]


WORKLOADS = {
    "criteo1tb": ("criteo1tb", criteo1tb_shards, {"piece_rows": criteo.PIECE_ROWS}),
    "fastmri": ("fastmri", fastmri_shards, {}),
    "finewebedu_lm": ("finewebedu", finewebedu_shards, {"shuffled": False}),
    "imagenet_resnet": ("imagenet", imagenet_shards, {}),
    "librispeech_conformer": ("librispeech", librispeech_shards, {}),
}


def entry_of(path: Path, split: str | None = None, rows: int = 0) -> Entry:
    """Return an entry without a checksum, which is read only for a file that has been touched."""
    return Entry(path.name, split, rows, path.stat().st_size, 0, path.stat().st_mtime_ns)


def write_shard(path: Path, split: str, tables: Iterable[pa.Table]) -> Entry:
    tables = list(tables)
    with SparseFile(path, "w") as file, pa.ipc.new_file(file, tables[0].schema) as writer:
        for table in tables:
            writer.write_table(table)
    return entry_of(path, split, sum(map(len, tables)))


def write_cache(data_dir: Path, workload: str) -> Cache:
    corpus, shards, details = WORKLOADS[workload]
    folder = cache_folder(data_dir, corpus)
    folder.mkdir()
    entries = [
        write_shard(folder / f"{split}-{number:04}.arrow", split, tables)
        for number, (split, tables) in enumerate(shards())
    ]
    cache = Cache(folder, corpus, find_corpus(corpus).revision, tuple(entries), (), details)
    if corpus == "imagenet":
        for index in cache.entries:
            images = (folder / index.name).with_suffix(".images")
            with images.open("wb") as file:
                file.truncate(cache.shard(index)["bytes"].to_numpy().sum())
            entries.append(entry_of(images))
    if corpus == "librispeech":
        subwords.train(["A TOKENIZER MUST BE THERE"], librispeech.CLASSES, folder / subwords.ASSET)
        entries.append(entry_of(folder / subwords.ASSET))
    cache = Cache(folder, corpus, cache.revision, tuple(entries), (), details)
    cache.write_manifest()
    return cache


def drop_from_memory(cache: Cache) -> None:
    for entry in cache.entries:
        with (cache.folder / entry.name).open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_in_memory(cache: Cache) -> int:
    """Return how much of the cache's files the system has fetched."""
    pages = 0
    for entry in cache.entries:
        mapped = np.memmap(cache.folder / entry.name, mode="r")
        present = np.zeros(entry.bytes // mmap.PAGESIZE + 1, np.uint8)
        place, answer = (ctypes.c_void_p(array.ctypes.data) for array in (mapped, present))
        if ctypes.CDLL(None).mincore(place, ctypes.c_size_t(entry.bytes), answer):
            raise OSError(f"mincore failed on {entry.name}")
        pages += np.count_nonzero(present)
    return int(pages) * mmap.PAGESIZE


def measure(data_dir: Path, workload: str, batches: int) -> dict[str, Any]:
    """Return the figures of one GPU's quarter of the official batches."""
    facts, cache = find_facts(workload), write_cache(data_dir, workload)
    drop_from_memory(cache)
    began = time.perf_counter()
    source = facts.dataset.open(data_dir)
    opening_s, opening_bytes = time.perf_counter() - began, bytes_in_memory(cache)
    shard, seconds = BatchShard(facts.batch_size, 0, OFFICIAL_GPUS), []
    for index in range(batches):
        began = time.perf_counter()
        source.train_batch(0, index, shard)
        seconds.append(time.perf_counter() - began)
    median_s = statistics.median(seconds)
    return {
        "cache_gb": round(cache.bytes / 1e9),
        "opening_s": round(opening_s, 1),
        "opening_mb": round(opening_bytes / 1e6),
        "mb_a_batch": round((bytes_in_memory(cache) - opening_bytes) / batches / 1e6, 1),
        "median_batch_ms": round(1e3 * median_s, 1),
        "slowest_over_median": round(max(seconds) / median_s, 1),
        "slowest_batch": seconds.index(max(seconds)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS))
    parser.add_argument("--batches", type=int, default=200)
    parser.add_argument("--folder", help="on a disk that has sparse files; default: temporary")
    given = parser.parse_args()
    np.seterr(invalid="ignore")  # A scan of zeros has no spread to divide by.
    for workload in given.workloads:
        with tempfile.TemporaryDirectory(dir=given.folder) as folder:
            figures = measure(Path(folder), workload, given.batches)
        print(json.dumps({"workload": workload, **figures}), flush=True)


if __name__ == "__main__":
    main()
