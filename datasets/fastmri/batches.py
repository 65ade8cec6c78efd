"""Batches of undersampled slices."""

import abc
import functools
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algoray.datasets import order
from algoray.datasets.cache import Cache, Column
from algoray.datasets.fastmri import kspace
from algoray.datasets.fastmri.preparing import CORPUS
from algoray.datasets.mapping import read_ahead
from algoray.datasets.rows import RowSource
from algoray.runner.data import STORED_SPLITS, Batch, BatchShard, Source, Split

EVAL_TRAIN = 3_584
_BUFFER_BATCHES, _EVAL_BUFFER = 16, 4_096
_FINISHED = ("inputs", "targets", "mean", "std", "volume_max")
# Columns as `half_transform` gives them, the target, and the volume's maximum.
_Slice = tuple[NDArray[np.complex64], NDArray[np.float32], np.float32]


def _batch(examples: list[dict[str, Any]], side: int) -> Batch:
    batch = {key: np.stack([example[key] for example in examples]) for key in _FINISHED}
    step = batch["inputs"].shape[1] // side
    return batch | {key: batch[key][:, ::step, ::step] for key in ("inputs", "targets")}


class _Slices(RowSource):
    """Masks the training slices. A slice's mask depends on the seed, and not on the epoch."""

    def __init__(self, sizes: dict[Split, int], scans: "KneeScans") -> None:
        sizes = {**sizes, "eval_train": EVAL_TRAIN}
        if limit := scans.eval_limit:
            sizes |= {split: min(size, limit) for split, size in sizes.items() if split != "train"}
        super().__init__(sizes)
        self._side = scans.side

    @abc.abstractmethod
    def training_slice(self, position: int) -> _Slice: ...

    @abc.abstractmethod
    def finished(self, split: Split, position: int) -> dict[str, Any]:
        """Return an example of `validation` or `test`, whose mask is fixed."""

    def _masked(self, seed: int, position: int) -> dict[str, Any]:
        columns, target, peak = self.training_slice(position)
        draws = order.batch_generator(seed, position).random(len(columns), np.float32)
        return {**kspace.example(columns, target, draws), "volume_max": peak}

    def read(self, split: Split, positions: NDArray[np.int64], seed: int = 0) -> Batch:
        @functools.cache  # Padding repeats one position.
        def make(place: int) -> dict[str, Any]:
            return self._masked(seed, place) if split == "train" else self.finished(split, place)

        return _batch([make(position) for position in positions.tolist()], self._side)

    def train_batch(self, seed: int, index: int, shard: BatchShard) -> Batch:
        shuffle = functools.partial(order.buffered, buffer=_BUFFER_BATCHES * shard.batch_size)
        positions = order.batch_positions(seed, index, shard, self.examples("train"), shuffle)
        return self.read("train", positions, seed)

    def eval_positions(self, split: Split, seed: int) -> NDArray[np.int64]:
        if split != "eval_train":
            return super().eval_positions(split, seed)
        shuffled = order.buffered(seed, 0, self.examples("train"), _EVAL_BUFFER)
        return np.sort(shuffled[: self.examples(split)])


class _Stored(_Slices):
    costly = True

    def __init__(self, cache: Cache, scans: "KneeScans") -> None:
        super().__init__({split: cache.rows(split) for split in STORED_SPLITS}, scans)
        self.fingerprint, self.departures = cache.fingerprint, cache.departures
        tables = {split: cache.table(split) for split in cache.splits}
        self._kspace = tables["train"]["columns"]
        self._columns = {
            split: {key: Column(table[key]) for key in table.column_names if key != "columns"}
            for split, table in tables.items()
        }

    def finished(self, split: Split, position: int) -> dict[str, Any]:
        columns = self._columns[split]
        return {key: columns[key].span(position, position + 1)[0][0] for key in columns}

    def training_slice(self, position: int) -> _Slice:
        row = self.finished("train", position)
        flat = read_ahead(self._kspace[position].values.to_numpy())
        return flat.view(np.complex64).reshape(-1, kspace.SIDE), row["target"], row["volume_max"]


@functools.lru_cache(maxsize=64)
def _phantom(side: int, number: int) -> _Slice:
    """Return a slice with a few overlapping discs."""
    rng = np.random.default_rng(number)
    margin = side // 16
    y, x = np.ogrid[-1 : 1 : (side + 2 * margin) * 1j, -1 : 1 : (side + 2 * margin) * 1j]
    discs = rng.uniform(-0.5, 0.5, (4, 3))
    image = sum((y - a) ** 2 + (x - b) ** 2 < 0.2 + c / 4 for a, b, c in discs) * 1e-4
    spectrum = np.fft.fftshift(np.fft.fft2(np.fft.ifftshift(image), norm="ortho"))
    target = np.asarray(image, np.float32)[margin:-margin, margin:-margin]
    return kspace.half_transform(spectrum.astype(np.complex64), side), target, target.max()


class _Generated(_Slices):
    def training_slice(self, position: int) -> _Slice:
        return _phantom(self._side, position)

    def finished(self, split: Split, position: int) -> dict[str, Any]:
        columns, target, peak = _phantom(self._side, 100 * STORED_SPLITS.index(split) + position)
        draws = kspace.eval_draws(len(columns))
        return {**kspace.example(columns, target, draws), "volume_max": peak}


@dataclass(frozen=True)
class KneeScans:
    """The data of the `fastmri` workloads."""

    # A smaller side takes evenly spaced pixels of the finished example.
    side: int = kspace.SIDE
    # The most slices of any split that are evaluated.
    eval_limit: int | None = None

    def open(self, data_dir: Path) -> Source:
        return _Stored(Cache.open(data_dir, CORPUS.name, CORPUS.revision), self)

    def synthetic(self) -> Source:
        return _Generated({"train": 37, "validation": 13, "test": 7}, self)
