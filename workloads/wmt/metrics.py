"""BLEU, from counts that add up over batches and ranks."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algoray.datasets.subwords import EOS
from algoray.datasets.wmt.batches import PairSource
from algoray.runner.data import Batch, Source

_ORDERS = 4


@functools.cache
def _scorer() -> Any:
    from sacrebleu.metrics.bleu import BLEU

    return BLEU(force=True)  # Or it warns about an untrained model's stray full stops.


def count_ngrams(hypotheses: Sequence[str], references: Sequence[str]) -> NDArray[np.int64]:
    """Return each order's matches, each order's n-grams, and the references' length."""
    if not hypotheses:
        return np.zeros(2 * _ORDERS + 1, np.int64)
    found = _scorer().corpus_score(hypotheses, [references])
    return np.array([*found.counts, *found.totals, found.ref_len], np.int64)


def bleu(counts: NDArray[np.int64]) -> float:
    """Return the score; unlike sacrebleu, the benchmark smooths even when no word matches."""
    matches, ngrams, reference_length = counts[:_ORDERS], counts[_ORDERS:-1], counts[-1]
    if not ngrams.all():
        return 0.0
    smoothed = np.where(matches > 0, matches, 0.5 ** np.cumsum(matches == 0))
    brevity = min(1 - reference_length / ngrams[0], 0)
    return 100 * math.exp(brevity + np.log(smoothed / ngrams).mean())


def sentence(ids: list[int], *, official: bool = True) -> list[int]:
    """Return the ids before the first EOS. Without one, the benchmark keeps only the first.

    >>> sentence([5, 6, EOS, 7]), sentence([5, 6, 7]), sentence([5, 6, 7], official=False)
    ([5, 6], [5], [5, 6, 7])
    """
    if EOS in ids:
        return ids[: ids.index(EOS)]
    return ids[:1] if official else ids


class Bleu:
    """Reports `bleu`, `loss` and `accuracy`, and `textbook_bleu` where the original text is kept.

    The predictions are each row's summed `loss`, its `correct` tokens and its `decoded` ids.
    """

    def tally(self, predictions: Mapping[str, Any], batch: Batch, source: Source) -> Any:
        assert isinstance(source, PairSource)
        spell = source.tokenizer.decode
        real = batch["weights"].any(1)
        decoded = predictions["decoded"][real].tolist()
        references = [spell(sentence(ids)) for ids in batch["targets"][real].tolist()]
        tally = {
            "tokens": np.count_nonzero(batch["weights"]),
            "loss": predictions["loss"][real].sum(dtype=np.float64),
            "correct": predictions["correct"][real].sum(dtype=np.int64),
            "bleu": count_ngrams([spell(sentence(ids)) for ids in decoded], references),
        }
        if "_references" in batch:
            whole = [spell(sentence(ids, official=False)) for ids in decoded]
            tally["textbook_bleu"] = count_ngrams(whole, batch["_references"][real].tolist())
        return tally

    def report(self, tallies: Sequence[Any]) -> dict[str, float]:
        total: dict[str, Any] = {key: sum(tally[key] for tally in tallies) for key in tallies[0]}
        return {
            "accuracy": total["correct"] / total["tokens"],
            "loss": total["loss"] / total["tokens"],
            **{key: bleu(counts) for key, counts in total.items() if key.endswith("bleu")},
        }
