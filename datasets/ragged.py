"""Columns whose rows differ in length, such as sentences and recordings."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

from algoray.datasets import mapping


def to_lists(rows: Sequence[Any], dtype: DTypeLike) -> pa.Array:
    """Return one or more sequences as a column that `Output.write` takes."""
    starts = np.cumsum([0, *map(len, rows)])
    values = np.concatenate([np.asarray(row, dtype) for row in rows])
    return pa.LargeListArray.from_arrays(starts, values)


class Ragged:
    """A column of lists of numbers, read in place from the shards.

    >>> Ragged(to_lists([[1, 2], [3]], np.int32)).padded(np.array([1, 0]), 3).tolist()
    [[3, 0, 0], [1, 2, 0]]
    """

    def __init__(self, column: pa.Array | pa.ChunkedArray) -> None:
        chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
        self._values = [chunk.values.to_numpy() for chunk in chunks]
        self._offsets = [chunk.offsets.to_numpy() for chunk in chunks]
        self._firsts = np.cumsum([0, *map(len, chunks)])
        self.lengths = np.concatenate([np.diff(at).astype(np.int32) for at in self._offsets])

    def rows(self, positions: NDArray[np.int64]) -> list[NDArray[Any]]:
        """Return a view of each of these rows."""
        homes = np.searchsorted(self._firsts, positions, side="right") - 1
        places = zip(homes.tolist(), (positions - self._firsts[homes]).tolist(), strict=True)
        return [
            self._values[home][self._offsets[home][row] : self._offsets[home][row + 1]]
            for home, row in places
        ]

    def read_ahead(self, positions: NDArray[np.int64]) -> None:
        """Ask the system to fetch these rows from the disk, side by side and without waiting."""
        for row in self.rows(positions):
            mapping.read_ahead(row)

    def padded(self, positions: NDArray[np.int64], width: int) -> NDArray[Any]:
        """Return these rows as one array, with zeros on the right."""
        padded = np.zeros((len(positions), width), self._values[0].dtype)
        for target, row in zip(padded, self.rows(positions), strict=True):
            target[: len(row)] = row
        return padded
