"""The order of examples, as a pure function of the seed and the position in the stream."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from algoray.runner.data import BatchShard

_SHUFFLE, _AUGMENT, _SUBSET, _BUFFER = range(4)

# From the seed, the epoch and the number of things to their order.
Shuffle: TypeAlias = Callable[[int, int, int], NDArray[np.int64]]


def generator(seed: int, *position: int) -> np.random.Generator:
    """Return the generator for one purpose and place, so that a resume has none to restore."""
    # Two fixed words for the seed, or a long seed could equal a short one plus a position.
    return np.random.default_rng([*divmod(seed % 2**64, 2**32), *position])


@functools.lru_cache(maxsize=4)
def permutation(seed: int, epoch: int, size: int) -> NDArray[np.int64]:
    """Return the epoch's order of `size` things."""
    order = generator(seed, _SHUFFLE, epoch).permutation(size)
    order.flags.writeable = False
    return order


@functools.lru_cache(maxsize=4)
def buffered(seed: int, epoch: int, size: int, buffer: int) -> NDArray[np.int64]:
    """Return the order in which a shuffle buffer lets go of things that enter in stored order.

    >>> buffered(seed=0, epoch=0, size=4, buffer=1).tolist()
    [0, 1, 2, 3]
    """
    rng = generator(seed, _BUFFER, epoch)
    buffer = min(buffer, size)
    drawn = rng.integers(0, buffer, size - buffer, np.min_scalar_type(buffer))
    slots = np.concatenate([drawn, rng.permutation(buffer).astype(drawn.dtype)])
    # A slot gives up what it began with, then what entered when it was last drawn.
    steps = np.argsort(slots, kind="stable")
    by_slot = slots[steps]
    again = np.concatenate([[False], by_slot[1:] == by_slot[:-1]])
    order = np.empty(size, np.int64)
    order[steps] = np.where(again, np.roll(steps, 1) + buffer, by_slot)
    order.flags.writeable = False
    return order


def stream(
    seed: int, start: int, count: int, size: int, shuffle: Shuffle = permutation
) -> NDArray[np.int64]:
    """Return `count` positions from `start` on, in an endless run of shuffled epochs.

    >>> sorted(stream(seed=0, start=3, count=3, size=3).tolist())
    [0, 1, 2]
    """
    epoch, offset = divmod(start, size)
    pieces = [shuffle(seed, epoch, size)[offset : offset + count]]
    while count := count - len(pieces[-1]):
        epoch += 1
        pieces.append(shuffle(seed, epoch, size)[:count])
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def batch_positions(
    seed: int, index: int, shard: BatchShard, size: int, shuffle: Shuffle = permutation
) -> NDArray[np.int64]:
    """Return the examples in the worker's part of a training batch."""
    return stream(seed, index * shard.batch_size + shard.rows.start, shard.size, size, shuffle)


def whole_batch_positions(seed: int, index: int, shard: BatchShard, size: int) -> NDArray[np.int64]:
    """Return the same, where each epoch's last, partial batch is dropped."""
    if not (batches := size // shard.batch_size):
        return batch_positions(seed, index, shard, size)
    epoch, batch = divmod(index, batches)
    return permutation(seed, epoch, size)[batch * shard.batch_size :][shard.rows]


def batch_generator(seed: int, index: int) -> np.random.Generator:
    """Return the generator for a batch's augmentation: draw for all rows, keep `shard.rows`."""
    return generator(seed, _AUGMENT, index)


def subset(seed: int, count: int, size: int) -> NDArray[np.int64]:
    """Return the training examples on which a trial is evaluated, in stored order."""
    return np.sort(generator(seed, _SUBSET).choice(size, min(count, size), replace=False))
