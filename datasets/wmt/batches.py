"""Batches of sentence pairs: packed for training, one pair a row for evaluation."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from algoray.datasets import order, subwords
from algoray.datasets.cache import Cache
from algoray.datasets.ragged import Ragged
from algoray.datasets.rows import RowSource
from algoray.datasets.wmt import packing
from algoray.datasets.wmt.preparing import CORPUS, LENGTH, VOCABULARY, side_columns
from algoray.runner.data import STORED_SPLITS, Batch, BatchShard, Source, Split
from algoray.runner.errors import UsageError

EVAL_TRAIN = 3_072
SIDES = ("inputs", "targets")
_GENERATED_PAIRS: dict[Split, int] = {"train": 2_048, "validation": 37, "test": 21}
_GENERATED_WORDS = 24
_GENERATED_EVALUATED = 64


class _Pairs:
    """The pairs of one split that fit the rows, in reading order."""

    def __init__(self, table: pa.Table, length: int) -> None:
        self.table = table
        self.sides = {key: Ragged(table[key]) for key in SIDES}
        stored = np.argsort(table["place"].to_numpy())
        fits = np.maximum(*(side.lengths for side in self.sides.values())) <= length
        self.stored = stored[fits[stored]]
        self.known_2N = np.stack([table[f"{key}_known"].to_numpy()[self.stored] for key in SIDES])


class PairSource(RowSource):
    """Sentence pairs, with the tokenizer that the metric needs."""

    def __init__(
        self, tables: Mapping[Split, pa.Table], tokenizer: subwords.Speller, shape: "Translations"
    ) -> None:
        self.tokenizer = tokenizer
        self._shape = shape
        self._splits = {split: _Pairs(table, shape.length) for split, table in tables.items()}
        sizes = {split: len(pairs.stored) for split, pairs in self._splits.items()}
        for split in ("train", "validation"):
            if not sizes[split]:
                raise UsageError(
                    f"No {split} pair has at most {shape.length} tokens a side, as this size of "
                    "the model needs. Prepare more sentences, or use --size full."
                )
        sizes["eval_train"] = EVAL_TRAIN
        if limit := shape.eval_limit:
            sizes |= {split: min(size, limit) for split, size in sizes.items() if split != "train"}
        super().__init__(sizes)
        lengths_2N = self._splits["train"].known_2N
        self._stream = functools.lru_cache(maxsize=2)(
            functools.partial(packing.PackedStream, lengths_2N, shape.length)
        )

    def _ids(self, stored: NDArray[Any]) -> NDArray[np.int32]:
        """Return the ids that the model sees: a small one has rare pieces share common ids."""
        ids, size = stored.astype(np.int32), self._shape.vocabulary
        first = subwords.FIRST_PIECE
        return (
            ids if size == VOCABULARY else np.where(ids < size, ids, first + ids % (size - first))
        )

    def train_batch(self, seed: int, index: int, shard: BatchShard) -> Batch:
        train = self._splits["train"]
        batch: Batch = {}
        start = index * shard.batch_size + shard.rows.start
        pairs, bounds = self._stream(seed).rows(start, shard.size)
        for key, known in zip(SIDES, train.known_2N, strict=True):
            sentences = train.sides[key].rows(train.stored[pairs])
            ids, at, segments = packing.lay_out(sentences, known[pairs], bounds, self._shape.length)
            batch |= {key: self._ids(ids), f"{key}_position": at, f"{key}_segmentation": segments}
        return batch | {"weights": (batch["targets"] > 0).astype(np.int32)}

    def read(self, split: Split, positions: NDArray[np.int64]) -> Batch:
        pairs = self._splits[split]
        stored, length = pairs.stored[positions], self._shape.length
        batch: Batch = {key: self._ids(pairs.sides[key].padded(stored, length)) for key in SIDES}
        if "reference" in pairs.table.column_names and self._shape.vocabulary == VOCABULARY:
            batch["_references"] = np.array(pairs.table["reference"].take(stored).to_pylist(), "O")
        return batch | {"weights": batch["targets"] > 0}

    def eval_positions(self, split: Split, seed: int) -> NDArray[np.int64]:
        count = self.examples(split)
        positions = np.arange(count)
        if split == "eval_train":
            entered = min(count + packing.BUFFER, self.examples("train"))
            split, positions = "train", order.buffered(seed, 0, entered, packing.BUFFER)[:count]
        # A search runs until its batch's longest translation ends, so like lengths go together.
        return positions[np.argsort(self._splits[split].known_2N[0, positions], kind="stable")]


def _generated(split: Split, length: int) -> pa.Table:
    """Return sentences of a few words, which translate word for word."""
    rng = np.random.default_rng(STORED_SPLITS.index(split))
    sizes = rng.integers(4, max(length // 5, 7), _GENERATED_PAIRS[split])
    words = [subwords.FIRST_PIECE + rng.integers(0, _GENERATED_WORDS, size) for size in sizes]
    columns: dict[str, Any] = {"place": np.arange(len(words))}
    for key, shift in zip(SIDES, (0, _GENERATED_WORDS), strict=True):
        columns |= side_columns(key, [[*(ids + shift).tolist(), subwords.EOS] for ids in words])
    return pa.table(columns)


@dataclass(frozen=True)
class Translations:
    """The data of the `wmt` workloads."""

    vocabulary: int = VOCABULARY
    # Longer pairs are left out.
    length: int = LENGTH
    # The most pairs of any split that are evaluated.
    eval_limit: int | None = None

    def open(self, data_dir: Path) -> Source:
        cache = Cache.open(data_dir, CORPUS.name, CORPUS.revision)
        tables = {split: cache.table(split) for split in STORED_SPLITS if cache.rows(split)}
        source = PairSource(tables, subwords.Tokenizer(cache.folder / subwords.ASSET), self)
        source.fingerprint, source.departures = cache.fingerprint, cache.departures
        return source

    def synthetic(self) -> Source:
        # Translating takes long, and generated pairs measure nothing.
        shape = replace(self, eval_limit=self.eval_limit or _GENERATED_EVALUATED)
        tables = {split: _generated(split, self.length) for split in STORED_SPLITS}
        return PairSource(tables, subwords.NumberedWords(), shape)
