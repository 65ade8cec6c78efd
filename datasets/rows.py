"""Sources whose examples can be read by position."""

import abc
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algoray.datasets import order
from algoray.runner.data import Batch, BatchShard, Source, Split


class RowSource(Source):
    """Shuffles, slices and pads; a subclass only reads rows."""

    def __init__(self, sizes: Mapping[Split, int]) -> None:
        self._sizes = {**sizes, "eval_train": min(sizes["eval_train"], sizes["train"])}

    @abc.abstractmethod
    def read(self, split: Split, positions: NDArray[np.int64]) -> Batch:
        """Return these examples of `train`, `validation` or `test`, without augmentation."""

    def examples(self, split: Split) -> int:
        return self._sizes.get(split, 0)

    def train_batch(self, seed: int, index: int, shard: BatchShard) -> Batch:
        return self.read("train", order.batch_positions(seed, index, shard, self._sizes["train"]))

    def eval_positions(self, split: Split, seed: int) -> NDArray[np.int64]:
        """Return the examples that one pass over the split covers."""
        if split == "eval_train":
            return order.subset(seed, self.examples(split), self.examples("train"))
        return np.arange(self.examples(split))

    def eval_batches(self, split: Split, seed: int, shard: BatchShard) -> Iterator[Batch]:
        positions = self.eval_positions(split, seed)
        for start in range(0, len(positions), shard.batch_size):
            real = positions[start : start + shard.batch_size][shard.rows]
            # Padding repeats a real example: zeros can make NaNs, which no weight removes.
            padded = np.concatenate([real, np.full(shard.size - len(real), positions[0])])
            batch = self.read("train" if split == "eval_train" else split, padded)
            weights = (np.arange(shard.size) < len(real)).astype(np.float32)
            if (inner := batch.get("weights")) is not None:
                weights = inner * weights.reshape(-1, *[1] * (inner.ndim - 1))
            yield {**batch, "weights": weights}


class ArraySource(RowSource):
    """Examples that are small enough to be held as whole arrays."""

    def __init__(self, splits: Mapping[Split, Mapping[str, NDArray[Any]]], eval_train: int) -> None:
        sizes = {split: len(next(iter(arrays.values()))) for split, arrays in splits.items()}
        super().__init__({**sizes, "eval_train": eval_train})
        self._splits = splits

    def read(self, split: Split, positions: NDArray[np.int64]) -> Batch:
        return {key: array.take(positions, 0) for key, array in self._splits[split].items()}
