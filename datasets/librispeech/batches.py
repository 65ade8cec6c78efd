"""Batches of recordings. They stay 16-bit samples and lengths until they are on the device."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from algoray.datasets import order, subwords
from algoray.datasets.cache import Cache
from algoray.datasets.librispeech.preparing import CORPUS, TOKENS
from algoray.datasets.librispeech.utterances import RATE_HZ, SAMPLES
from algoray.datasets.ragged import Ragged, to_lists
from algoray.datasets.rows import RowSource
from algoray.runner.data import STORED_SPLITS, Batch, BatchShard, Source, Split

EVAL_TRAIN = 5_376
_GENERATED_UTTERANCES: dict[Split, int] = {"train": 256, "validation": 37, "test": 21}
_GENERATED_WORDS = 8
_WORD_SAMPLES = 3_200


class SpeechSource(RowSource):
    """Recordings and their token ids, with the tokenizer that the metric needs."""

    def __init__(
        self,
        tables: Mapping[Split, pa.Table],
        tokenizer: subwords.Speller,
        widths: Mapping[str, int],
        eval_limit: int | None,
    ) -> None:
        sizes: dict[Split, int] = {split: len(table) for split, table in tables.items()}
        sizes["eval_train"] = EVAL_TRAIN
        if eval_limit:
            sizes |= {split: min(n, eval_limit) for split, n in sizes.items() if split != "train"}
        super().__init__(sizes)
        self.tokenizer = tokenizer
        self._widths = widths
        self._columns = {
            split: {key: Ragged(table[key]) for key in widths} for split, table in tables.items()
        }

    def read(self, split: Split, positions: NDArray[np.int64]) -> Batch:
        batch = {}
        for key, column in self._columns[split].items():
            column.read_ahead(positions)
            batch[key] = column.padded(positions, self._widths[key])
            batch[f"{key}_length"] = column.lengths[positions]
        return batch

    def train_batch(self, seed: int, index: int, shard: BatchShard) -> Batch:
        size = self.examples("train")
        batch = self.read("train", order.whole_batch_positions(seed, index, shard, size))
        # The disk fetches the next batch while this one is trained on.
        following = order.whole_batch_positions(seed, index + 1, shard, size)
        self._columns["train"]["audio"].read_ahead(following)
        return batch


def _generated(split: Split, samples: int) -> pa.Table:
    """Return utterances in which each word, and the end, is a fading chord of its own."""
    words = np.arange(subwords.FIRST_PIECE + _GENERATED_WORDS)
    pitches_hz = np.random.default_rng(0).uniform(200, 7_000, (len(words), 6, 1))
    chords = np.sin(2 * np.pi * pitches_hz * np.arange(_WORD_SAMPLES) / RATE_HZ).sum(1)
    sounds = (chords * np.geomspace(2_000, 1, _WORD_SAMPLES)).astype(np.int16)
    rng, most = np.random.default_rng(1 + STORED_SPLITS.index(split)), samples // _WORD_SAMPLES
    transcripts = [
        [*rng.choice(words[subwords.FIRST_PIECE :], size).tolist(), subwords.EOS]
        for size in rng.integers(most // 3, most, _GENERATED_UTTERANCES[split])
    ]
    audio = to_lists([sounds[ids].ravel() for ids in transcripts], np.int16)
    return pa.table({"audio": audio, "tokens": to_lists(transcripts, np.int16)})


@dataclass(frozen=True)
class Recordings:
    """The data of the speech workloads."""

    # Real recordings always get the full row, since a cut one would not match its transcript.
    generated_samples: int = SAMPLES
    # The most utterances of any split that are evaluated.
    eval_limit: int | None = None

    def open(self, data_dir: Path) -> Source:
        cache = Cache.open(data_dir, CORPUS.name, CORPUS.revision)
        source = SpeechSource(
            {split: cache.table(split) for split in STORED_SPLITS if cache.rows(split)},
            subwords.Tokenizer(cache.folder / subwords.ASSET),
            {"audio": SAMPLES, "tokens": TOKENS},
            self.eval_limit,
        )
        source.fingerprint, source.departures = cache.fingerprint, cache.departures
        return source

    def synthetic(self) -> Source:
        samples = self.generated_samples
        return SpeechSource(
            {split: _generated(split, samples) for split in STORED_SPLITS},
            subwords.NumberedWords(),
            {"audio": samples, "tokens": TOKENS * samples // SAMPLES},
            self.eval_limit,
        )
