"""Batches of consecutive lines, from pieces of the logs in a shuffled order."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algoray.datasets import order
from algoray.datasets.cache import Cache, Column, to_table
from algoray.datasets.criteo import lines
from algoray.datasets.criteo.preparing import CORPUS
from algoray.runner.data import STORED_SPLITS, Batch, BatchShard, Source, Split

# Opening a shard is thousands of small reads, for which a disk has room side by side.
_OPENING_THREADS = 16
# The shuffle of an epoch that training never reaches.
_EVAL_EPOCH = 2**32 - 1


class _Pieces:
    """A split's shards, cut as the official files are."""

    def __init__(self, shards: Sequence[Column], piece_rows: int) -> None:
        self._shards = shards
        cuts = [
            (shard, start, min(piece_rows, rows - start))
            for shard, rows in enumerate(map(len, shards))
            for start in range(0, rows, piece_rows)
        ]
        self._cuts = np.array(cuts, np.int64).reshape(-1, 3)
        self.rows = sum(map(len, shards))

    def read(
        self, start: int, stop: int, shuffle: tuple[int, int] | None = None
    ) -> Iterator[NDArray[Any]]:
        """Yield these rows of the pieces, joined in stored order or that of a seed and epoch."""
        cuts = self._cuts[order.permutation(*shuffle, len(self._cuts))] if shuffle else self._cuts
        ends = np.cumsum(cuts[:, 2])
        while start < stop:
            piece = np.searchsorted(ends, start, side="right")
            shard, offset, rows = cuts[piece]
            first = offset + start - (ends[piece] - rows)
            count = min(stop, ends[piece]) - start
            for part in self._shards[shard].span(first, first + count):
                yield part.view(lines.ROW)[:, 0]
            start += count


class _Clicks(Source):
    """A batch is made about as quickly as a loader could send it, so none is used."""

    def __init__(self, splits: Mapping[Split, _Pieces], limits: "ClickLogs") -> None:
        self._splits = {**splits, "eval_train": splits["train"]}
        self._limits = limits

    def examples(self, split: Split) -> int:
        rows = self._splits[split].rows
        if split == "eval_train":
            rows = min(rows, self._limits.eval_train_rows)
        return rows if split == "train" else min(rows, self._limits.eval_limit or rows)

    def train_batch(self, seed: int, index: int, shard: BatchShard) -> Batch:
        pieces = self._splits["train"]
        # An epoch's last partial batch is dropped, unless it is the only one.
        used = pieces.rows // shard.batch_size * shard.batch_size or pieces.rows
        epoch, start = divmod(index * shard.batch_size + shard.rows.start, used)
        parts: list[NDArray[Any]] = []
        left = shard.size
        while left:
            count = min(left, used - start)
            parts += pieces.read(start, start + count, (seed, epoch))
            epoch, start, left = epoch + 1, 0, left - count
        return lines.unpack(parts, shard.size)

    def eval_batches(self, split: Split, seed: int, shard: BatchShard) -> Iterator[Batch]:
        total = self.examples(split)
        shuffle = (seed, _EVAL_EPOCH) if split == "eval_train" else None
        for first in range(0, total, shard.batch_size):
            start = first + shard.rows.start
            stop = min(start + shard.size, total)
            batch = lines.unpack(list(self._splits[split].read(start, stop, shuffle)), shard.size)
            yield {**batch, "weights": (np.arange(shard.size) < stop - start).astype(np.float32)}


def _stored(cache: Cache, split: Split) -> _Pieces:
    """Open all of a split's shards now, so that none is opened on the clock."""
    entries = [entry for entry in cache.entries if entry.split == split]
    with ThreadPoolExecutor(_OPENING_THREADS) as threads:
        shards = [Column(table["row"]) for table in threads.map(cache.shard, entries)]
    return _Pieces(shards, cache.details["piece_rows"])


def _generated(size: int) -> Column:
    rng = np.random.default_rng(size)
    rows = np.empty(size, lines.ROW)
    rows["dense"] = np.log1p(rng.geometric(0.2, (size, lines.DENSE)) - 1)
    for j, count in enumerate(lines.BUCKETS):
        rows[f"bucket{j}"] = rng.integers(0, count, size)
    rows["label"] = rows["dense"][:, 0] > rows["dense"][:, 1] + 0.5
    return Column(to_table({"row": rows.view(np.uint8).reshape(size, -1)})["row"])


@dataclass(frozen=True)
class ClickLogs:
    """The data of the `criteo1tb` workloads."""

    eval_train_rows: int
    # The most rows of any split that are evaluated.
    eval_limit: int | None = None

    def open(self, data_dir: Path) -> Source:
        cache = Cache.open(data_dir, CORPUS.name, CORPUS.revision)
        source = _Clicks({split: _stored(cache, split) for split in STORED_SPLITS}, self)
        source.fingerprint, source.departures = cache.fingerprint, cache.departures
        return source

    def synthetic(self) -> Source:
        splits = {
            split: _Pieces([_generated(size)], piece_rows=64)
            for split, size in zip(STORED_SPLITS, (1021, 101, 67), strict=True)
        }
        return _Clicks(splits, self)
