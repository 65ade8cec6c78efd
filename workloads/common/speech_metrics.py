"""Greedy CTC decoding and word error rates."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algoray.datasets.librispeech.batches import SpeechSource
from algoray.runner.data import Batch, Source

BLANK = 0


def collapse(frames: NDArray[Any]) -> list[int]:
    """Return the ids that frames spell: runs are merged, and then blanks removed.

    >>> collapse(np.array([5, 5, 0, 5, 7, 7, 0]))
    [5, 5, 7]
    """
    return list(frames[(np.diff(frames, prepend=BLANK) != 0) & (frames != BLANK)].tolist())


def official_words(text: str) -> list[str]:
    """Return the words that the benchmark compares: those of a printed TensorFlow string.

    >>> official_words("RAIN FELL")
    ["tf.Tensor(b'RAIN", "FELL',", 'shape=(),', 'dtype=string)']
    """
    return f"tf.Tensor({text.encode()!r}, shape=(), dtype=string)".split()


def edit_distance(reference: Sequence[str], hypothesis: Sequence[str]) -> int:
    """Return the fewest words to insert, delete or replace.

    This is Myers's method: one column of the usual table is two integers, whose bits say where
    it rises and where it falls.
    """
    places: dict[str, int] = {}
    for place, word in enumerate(reference):
        places[word] = places.get(word, 0) | 1 << place
    every = (1 << len(reference)) - 1
    rises, falls = every, 0
    for word in hypothesis:
        equal = places.get(word, 0)
        level = ((equal & rises) + rises ^ rises) | equal | falls
        grows, shrinks = (falls | ~(level | rises)) << 1 | 1, (rises & level) << 1
        rises, falls = (shrinks | ~(level | grows)) & every, grows & level & every
    return len(hypothesis) + rises.bit_count() - falls.bit_count()


def count_errors(reference: str, hypothesis: str) -> dict[str, int]:
    """Return the errors and the reference's words, as the benchmark and the textbook count."""
    counts = {}
    for name, words in (("wer", official_words), ("textbook_wer", str.split)):
        counts[name] = edit_distance(words(reference), words(hypothesis))
        counts[f"{name}_words"] = len(words(reference))
    return counts


class WordErrors:
    """Reports `wer`, `textbook_wer` and `ctc_loss`.

    The predictions are each row's `ctc_loss`, and the `best` class of each frame, which is the
    blank where the frame is padding.
    """

    def tally(self, predictions: Mapping[str, Any], batch: Batch, source: Source) -> Any:
        assert isinstance(source, SpeechSource)
        spell = source.tokenizer.decode
        counts: Counter[str] = Counter()
        real = np.flatnonzero(batch["weights"])
        for row in real:
            ids = batch["tokens"][row, : batch["tokens_length"][row]].tolist()
            counts.update(count_errors(spell(ids), spell(collapse(predictions["best"][row]))))
            counts["tokens"] += len(ids)
        return counts, predictions["ctc_loss"][real].sum(dtype=np.float64)

    def report(self, tallies: Sequence[Any]) -> dict[str, float]:
        total: Counter[str] = sum((counts for counts, _ in tallies), Counter())
        return {
            "ctc_loss": sum(loss for _, loss in tallies) / total["tokens"],
            **{key: total[key] / max(total[f"{key}_words"], 1) for key in ("wer", "textbook_wer")},
        }
