"""Metrics that are weighted means over examples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from algoray.runner.data import Batch, Source


class Means:
    """Reports the mean of each prediction, which holds one value for each example."""

    def tally(self, predictions: Mapping[str, Any], batch: Batch, source: Source) -> Any:
        real = batch["weights"] > 0
        sums = {name: values[real].sum(dtype=np.float64) for name, values in predictions.items()}
        return sums, int(real.sum())

    def report(self, tallies: Sequence[Any]) -> dict[str, float]:
        count = sum(examples for _, examples in tallies)
        return {
            name: float(sum(sums[name] for sums, _ in tallies) / count) for name in tallies[0][0]
        }
