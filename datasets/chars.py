"""Text as bytes: the reference manual that ships with Python, or a file of the user's."""

import hashlib
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from algoray.datasets.rows import RowSource
from algoray.runner.data import Batch, Source, Split
from algoray.runner.errors import UsageError
from algoray.runner.options.user_files import decode

VOCABULARY = 256
LEAST_BYTES, MOST_BYTES = 20_000, 256 << 20
EVALUATED = 256
# The text is cut into blocks of so many sequences. Of every ten blocks, one is for validation and
# one for testing, so that each split sees all parts of it.
_BLOCK = 8
_SPLIT_OF_BLOCK: dict[int, Split] = {4: "validation", 9: "test"}


def _pythons_manual() -> str:
    from pydoc_data.topics import topics

    # Topics repeat each other's paragraphs, which would then be both trained and validated on.
    paragraphs = (part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(paragraphs))


def _text_in(path: Path) -> str:
    size = path.stat().st_size
    if size > MOST_BYTES:
        raise UsageError(
            f"{path} has {size >> 20:,} MiB, and chars takes up to {MOST_BYTES >> 20} MiB. Give a "
            "part of it."
        )
    text = io.StringIO(decode(path.read_bytes()), newline=None).read()
    if "\0" in text or text.count("\ufffd") > len(text) // 1000:
        raise UsageError(f"{path} is not text in UTF-8. Unpack it, or save it as UTF-8.")
    if len(text) < LEAST_BYTES:
        raise UsageError(
            f"{path} has {len(text):,} characters, too few to hold some out. Give at least "
            f"{LEAST_BYTES:,}."
        )
    return text


class _Sequences(RowSource):
    """Training sequences overlap by three quarters, so that a short text gives many."""

    def __init__(self, text: bytes, length: int) -> None:
        self._bytes, self._span = np.frombuffer(text, np.uint8), np.arange(length + 1)
        block = _BLOCK * (length + 1)
        firsts = np.arange(len(text) // block) * block
        kinds = np.arange(len(firsts)) % 10
        within = np.arange(0, block - length, max(length // 4, 1))
        trained = firsts[~np.isin(kinds, list(_SPLIT_OF_BLOCK))]
        self._starts: dict[Split, NDArray[np.int64]] = {
            "train": np.add.outer(trained, within).ravel()
        }
        for kind, split in _SPLIT_OF_BLOCK.items():
            starts = np.add.outer(firsts[kinds == kind], np.arange(_BLOCK) * (length + 1)).ravel()
            chosen = np.linspace(0, len(starts) - 1, min(len(starts), EVALUATED)).astype(np.int64)
            self._starts[split] = starts[chosen]
        sizes = {split: len(starts) for split, starts in self._starts.items()}
        super().__init__({**sizes, "eval_train": EVALUATED})
        self.fingerprint = hashlib.sha256(text).hexdigest()[:16]

    def read(self, split: Split, positions: NDArray[np.int64]) -> Batch:
        rows_BT = self._bytes[self._starts[split][positions, None] + self._span].astype(np.int32)
        inputs_BT, targets_BT = rows_BT[:, :-1].copy(), rows_BT[:, 1:].copy()
        weights_BT = np.ones(inputs_BT.shape, np.float32)
        return {"inputs": inputs_BT, "targets": targets_BT, "weights": weights_BT}


@dataclass(frozen=True)
class Characters:
    """The data of the `chars` workload; it needs no preparation."""

    length: int

    def open(self, data_dir: Path) -> Source:
        """Read `data_dir` itself if it is a file."""
        if data_dir.is_file():
            source = _Sequences(_text_in(data_dir).encode(), self.length)
            source.departures = ("data: a text of your own",)
            return source
        if not data_dir.is_dir() and data_dir.suffix:
            raise UsageError(
                f"The text {data_dir} does not exist. Give --data-dir a file that every node has, "
                "or leave it out to train on Python's manual."
            )
        return _Sequences(_pythons_manual().encode(), self.length)

    def synthetic(self) -> Source:
        return _Sequences(" ".join(map(str, range(6_000))).encode(), self.length)
