"""Mean average precision, on the graphs that the official runner scores and on all of them."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algoray.datasets.ogbg.molecules import UNKNOWN
from algoray.runner.data import Batch, Source


def figures(
    logits_GT: NDArray[np.float32], labels_GT: NDArray[np.int8], *, official: bool
) -> dict[str, float]:
    """Return the three metrics over the known labels."""
    from scipy.special import expit
    from sklearn.metrics import average_precision_score

    known_GT = labels_GT != UNKNOWN
    logits, labels = logits_GT[known_GT].astype(np.float64), labels_GT[known_GT]
    if not len(labels) or np.isnan(logits).any():
        return dict.fromkeys(("mean_average_precision", "accuracy", "loss"), math.nan)
    precisions = []
    for task, known in enumerate(known_GT.T):
        truth = labels_GT[known, task]
        # Officially a task with only positives scores 1; OGB's own rule leaves it out.
        if truth.any() and (official or not truth.all()):
            # The scores stay float32, so that large logits tie as they do officially.
            precisions.append(average_precision_score(truth, expit(logits_GT[known, task])))
    return {
        "mean_average_precision": float(np.mean(precisions)) if precisions else math.nan,
        "accuracy": float(((logits > 0) == labels).mean()),
        "loss": float(np.logaddexp(0, np.where(labels, -logits, logits)).mean()),
    }


class AveragePrecision:
    """Pools all logits, since a ranking cannot be merged from parts."""

    def tally(self, predictions: Mapping[str, Any], batch: Batch, source: Source) -> Any:
        known = batch["weights"] > 0
        labels = np.where(known, batch["targets"], UNKNOWN).astype(np.int8)
        real = known.any(1)
        return predictions["logits"][real], labels[real], batch["_official"][real]

    def report(self, tallies: Sequence[Any]) -> dict[str, float]:
        logits, labels, scored = map(np.concatenate, zip(*tallies, strict=True))
        full = figures(logits, labels, official=False)
        official = figures(logits[scored], labels[scored], official=True)
        return official | {f"full_{name}": value for name, value in full.items()}
