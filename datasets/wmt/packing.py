"""Packing an endless stream of sentence pairs into rows, with random access to the rows."""

import bisect
import functools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algoray.datasets import order

# No row holds pairs of two groups, so all groups can be packed side by side.
GROUP = 256
BUFFER = 1_024
_BLOCK_GROUPS = 1_024


def row_starts(lengths_2N: NDArray[Any], width: int) -> NDArray[np.int64]:
    """Return the pair with which each row begins, given both sides' lengths.

    >>> row_starts(np.array([[3, 4, 2, 3], [4, 2, 3, 2]]), width=8).tolist()
    [0, 2]
    """
    pairs = lengths_2N.shape[1]
    whole_2N = np.pad(lengths_2N, ((0, 0), (0, -pairs % GROUP)))
    lengths_P2G = np.ascontiguousarray(whole_2N.reshape(2, -1, GROUP).transpose(2, 0, 1))
    opens_PG = np.ones((GROUP, lengths_P2G.shape[2]), bool)
    used_2G = lengths_P2G[0].copy()
    for next_2G, opens_G in zip(lengths_P2G[1:], opens_PG[1:], strict=True):
        np.any(used_2G + next_2G > width, 0, opens_G)
        used_2G *= ~opens_G
        used_2G += next_2G
    return np.flatnonzero(opens_PG.T)


def lay_out(
    sentences: Sequence[NDArray[Any]], lengths: NDArray[Any], bounds: NDArray[np.int64], width: int
) -> tuple[NDArray[np.int32], NDArray[np.int32], NDArray[np.int32]]:
    """Return one side's ids, positions and segments; row r holds `bounds[r]:bounds[r + 1]`.

    As in the official packer, a length counts only known ids, so each unknown one cuts an id
    off its sentence's end.
    """
    ids = np.concatenate([s[:n] for s, n in zip(sentences, lengths.tolist(), strict=True)])
    rows = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    starts = np.cumsum(lengths) - lengths
    sentence = np.repeat(np.arange(len(lengths)), lengths)
    positions = np.arange(len(ids)) - starts[sentence]
    first = bounds[rows]
    cells = (rows * width + starts - starts[first])[sentence] + positions
    segments = (np.arange(len(lengths)) - first + 1)[sentence] * (ids != 0)
    packed = np.zeros((3, (len(bounds) - 1) * width), np.int32)
    packed[:, cells] = ids, positions, segments
    laid_ids, laid_positions, laid_segments = packed.reshape(3, -1, width)
    return laid_ids, laid_positions, laid_segments


class PackedStream:
    """The rows that one seed gives.

    Which pairs a row holds depends on all earlier rows, so the stream is packed block by block,
    from the lengths alone, and each block's count of rows is remembered.
    """

    def __init__(self, lengths_2N: NDArray[Any], width: int, seed: int) -> None:
        self._lengths_2N, self._width, self._seed = lengths_2N, width, seed
        self._block_pairs = GROUP * min(-(-lengths_2N.shape[1] // GROUP), _BLOCK_GROUPS)
        self._block = functools.lru_cache(maxsize=2)(self._pack)
        self._rows_before = [0]
        self._lock = threading.Lock()

    def _pack(self, block: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        count, size = self._block_pairs, self._lengths_2N.shape[1]
        shuffle = functools.partial(order.buffered, buffer=BUFFER)
        pairs = order.stream(self._seed, block * count, count, size, shuffle)
        return pairs, np.append(row_starts(self._lengths_2N.take(pairs, 1), self._width), count)

    def _locate(self, row: int) -> tuple[int, int]:
        with self._lock:
            while (before := self._rows_before)[-1] <= row:
                before.append(before[-1] + len(self._block(len(before) - 1)[1]) - 1)
            block = bisect.bisect_right(before, row) - 1
            return block, row - before[block]

    def rows(self, start: int, count: int) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return the pairs of these rows, and the bounds between the rows."""
        pieces, sizes = [], [np.zeros(1, np.int64)]
        while count:
            block, row = self._locate(start)
            pairs, bounds = self._block(block)
            bounds = bounds[row : row + count + 1]
            pieces.append(pairs[bounds[0] : bounds[-1]])
            sizes.append(np.diff(bounds))
            start, count = start + len(sizes[-1]), count - len(sizes[-1])
        return np.concatenate(pieces), np.cumsum(np.concatenate(sizes))
