"""Sequences cut from one stream of documents."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from algoray.datasets import order
from algoray.datasets.cache import Cache, Column
from algoray.datasets.finewebedu.preparing import CORPUS, EVALUATED, LENGTH, document_lengths
from algoray.datasets.finewebedu.text import VOCABULARY
from algoray.datasets.rows import RowSource
from algoray.runner.data import Batch, BatchShard, Source, Split

_SPLITS: tuple[Split, ...] = ("train", "validation")
_SHUFFLE = functools.partial(order.buffered, buffer=1_000)


class _Stream:
    """A split's documents, joined in their shuffled order without being moved."""

    def __init__(self, tokens: Column, lengths: NDArray[np.int64], shuffled: bool) -> None:
        self._tokens = tokens
        self._homes = np.cumsum(lengths) - lengths
        if not shuffled:
            # NumPy promises that this generator never changes, so neither does validation.
            chosen = np.random.RandomState(0).permutation(len(lengths))
            self._homes, lengths = self._homes[chosen], lengths[chosen]
        self._starts = np.append(0, np.cumsum(lengths))

    def __len__(self) -> int:
        return len(self._tokens)

    def pieces(self, start: int, stop: int) -> Iterator[NDArray[np.uint16]]:
        while start < stop:
            document = self._starts.searchsorted(start, "right") - 1
            count = min(stop, self._starts[document + 1]) - start
            home = self._homes[document] + start - self._starts[document]
            yield from self._tokens.span(home, home + count)
            start += count


class _Sequences(RowSource):
    def __init__(self, streams: Mapping[Split, _Stream], data: "WebText") -> None:
        sizes = {split: len(stream) // (data.length + 1) for split, stream in streams.items()}
        for split in ("eval_train", "validation"):
            most = data.eval_limit or EVALUATED[split]
            sizes[split] = min(sizes.get(split, most), most)
        sizes["train"] = min(sizes["train"], data.train_limit or sizes["train"])
        super().__init__(sizes)
        self._streams, self._data = streams, data

    def read(self, split: Split, positions: NDArray[np.int64]) -> Batch:
        size, stream = self._data.length + 1, self._streams[split]
        # All pieces are asked for before the first is read, so the disk fetches them side by side.
        rows = [list(stream.pieces(start, start + size)) for start in positions * size]
        rows_BT = np.array([np.concatenate(row) for row in rows], np.int32) % self._data.vocabulary
        inputs_BT, targets_BT = rows_BT[:, :-1].copy(), rows_BT[:, 1:].copy()
        weights_BT = np.ones(inputs_BT.shape, np.float32)
        return {"inputs": inputs_BT, "targets": targets_BT, "weights": weights_BT}

    def train_batch(self, seed: int, index: int, shard: BatchShard) -> Batch:
        positions = order.batch_positions(seed, index, shard, self.examples("train"), _SHUFFLE)
        return {**self.read("train", positions), "weights": None}

    def eval_positions(self, split: Split, seed: int) -> NDArray[np.int64]:
        return np.arange(self.examples(split))


def _stored(cache: Cache, split: Split) -> _Stream:
    tokens = pa.chunked_array(chunk.flatten() for chunk in cache.table(split)["tokens"].chunks)
    return _Stream(Column(tokens), document_lengths(cache, split), cache.details["shuffled"])


def _generated(sequences: int, length: int) -> _Stream:
    """Return documents that count on from a random number, modulo 64."""
    firsts = np.random.default_rng(sequences).integers(0, 64, (sequences, 1))
    tokens = ((firsts + np.arange(length + 1)) % 64).astype(np.uint16)
    return _Stream(Column(pa.chunked_array([tokens.ravel()])), np.full(sequences, length + 1), True)


@dataclass(frozen=True)
class WebText:
    """The data of the `finewebedu_lm` workload."""

    length: int = LENGTH
    # A smaller vocabulary takes the ids modulo its size.
    vocabulary: int = VOCABULARY
    # The most sequences of any split that are evaluated.
    eval_limit: int | None = None
    # The most sequences that are trained on.
    train_limit: int | None = None

    def open(self, data_dir: Path) -> Source:
        cache = Cache.open(data_dir, CORPUS.name, CORPUS.revision)
        source = _Sequences({split: _stored(cache, split) for split in _SPLITS}, self)
        source.fingerprint, source.departures = cache.fingerprint, cache.departures
        return source

    def synthetic(self) -> Source:
        train, validation = (_generated(size, self.length) for size in (131, 37))
        return _Sequences({"train": train, "validation": validation}, self)
