"""The order in which the official pipeline reads the training pairs.

It matters more than usual: a shuffle buffer of 1,024 pairs is all that varies between runs.
A pair's *place* sorts it into that order; places need not be consecutive.
"""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

SHARDS = 16
_RUN = 16


def place(shard: Any, record: Any, shards: int) -> Any:
    """Return the place of a TFDS record, given that 16 are read from each shard in turn.

    >>> [place(shard, record, shards=2) for shard, record in [(0, 15), (1, 0), (0, 16)]]
    [15, 16, 32]
    """
    return (record // _RUN * shards + shard) * _RUN + record % _RUN


def pair_hash(corpus: str, line: int) -> int:
    """Return the top 64 bits of the hash by which TFDS shuffles a training pair."""
    digest = hashlib.md5(f"train{corpus}/0/{line}".encode(), usedforsecurity=False).digest()
    return int.from_bytes(digest[:8], "big")


def places(hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Return the place of each pair, had TFDS written them all into its shards."""
    stored = np.argsort(hashes, kind="stable")
    ends = [round(len(hashes) * shard / SHARDS) for shard in range(1, SHARDS)]
    found = np.empty(len(hashes), np.int64)
    for shard, pairs in enumerate(np.split(stored, ends)):
        found[pairs] = place(shard, np.arange(len(pairs)), SHARDS)
    return found


def held_out(places: NDArray[np.int64], fraction: float) -> NDArray[np.bool_]:
    """Return which pairs `--holdout` takes: multiples of the golden ratio spread evenly."""
    return np.asarray(places * 0.6180339887498949 % 1 >= 1 - fraction)
