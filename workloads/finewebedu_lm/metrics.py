"""Perplexity."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from algoray.runner.data import Batch, Source


class Perplexity:
    """Reports the mean loss of a token, and its exponential."""

    def tally(self, predictions: Mapping[str, Any], batch: Batch, source: Source) -> Any:
        real_BT = batch["weights"] > 0
        return predictions["loss"][real_BT].sum(dtype=np.float64), int(real_BT.sum())

    def report(self, tallies: Sequence[Any]) -> dict[str, float]:
        summed, tokens = np.sum(tallies, 0)
        with np.errstate(over="ignore"):
            return {"loss": float(summed / tokens), "ppl": float(np.exp(summed / tokens))}
