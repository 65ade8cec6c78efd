"""What is kept of an array that a submission logs."""

from dataclasses import dataclass
from typing import Any

import numpy as np

BINS = 64


def is_histogram(value: Any) -> bool:
    """Say whether this is a pair of counts and edges, as NumPy, JAX and PyTorch return it."""
    if not isinstance(value, tuple) or len(value) != 2:
        return False
    counts, edges = map(np.shape, value)
    return len(counts) == len(edges) == 1 and 0 < counts[0] == edges[0] - 1


def _floats(held: Any) -> np.ndarray:
    # NumPy cannot take PyTorch's bfloat16.
    return np.asarray(held.double() if hasattr(held, "double") else held, np.float64).ravel()


@dataclass(frozen=True)
class Histogram:
    counts: list[float]
    edges: list[float]

    @classmethod
    def of(cls, held: tuple[Any, Any] | list[Any]) -> "Histogram":
        """Return the histogram of a list of arrays' finite values, or take a ready pair.

        >>> sum(Histogram.of([np.arange(9), float("nan")]).counts)
        9.0
        """
        if isinstance(held, tuple):
            return cls(*(_floats(part).tolist() for part in held))
        values = np.concatenate([np.empty(0), *map(_floats, held)])
        values = values[np.isfinite(values)]
        low, high = (values.min(), values.max()) if values.size else (0.0, 0.0)
        # Values that are all but equal would leave no room for distinct edges.
        high = max(high, low + max(abs(low), 1e-30) * 1e-9)
        counts, edges = np.histogram(values, BINS, (low, high))
        return cls(counts.astype(float).tolist(), edges.tolist())
