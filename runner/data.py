"""What the runner asks of data and metrics; all of it is plain NumPy."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, TypeAlias

Split: TypeAlias = Literal["train", "eval_train", "validation", "test"]
STORED_SPLITS: tuple[Split, ...] = ("train", "validation", "test")

# Values are arrays whose first axis is the batch, tuples or dicts of them, or None. A key that
# starts with an underscore stays on the host: only the metric sees it.
Batch: TypeAlias = dict[str, Any]


def for_device(batch: Batch) -> Batch:
    """Return the batch without what stays on the host."""
    return {key: value for key, value in batch.items() if not key.startswith("_")}


def each_array(convert: Callable[[Any], Any], value: Any) -> Any:
    """Return the batch with each of its arrays converted, whichever framework's they are."""
    if isinstance(value, dict):
        return {key: each_array(convert, inner) for key, inner in value.items()}
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(each_array(convert, inner) for inner in value)
    return None if value is None else convert(value)


@dataclass(frozen=True)
class BatchShard:
    """One worker's part of each global batch.

    >>> BatchShard(batch_size=8, rank=1, workers=2).rows
    slice(4, 8, None)
    """

    batch_size: int
    rank: int = 0
    workers: int = 1
    devices_per_worker: int = 1

    @property
    def size(self) -> int:
        return self.batch_size // self.workers

    @property
    def rows(self) -> slice:
        return slice(self.rank * self.size, (self.rank + 1) * self.size)

    @property
    def devices(self) -> int:
        return self.workers * self.devices_per_worker


class Source(abc.ABC):
    """Opened data. Its methods are pure, so any thread or process may call them in any order."""

    # Changes whenever the data does, so that a resume on other data can be refused.
    fingerprint: str = "generated"
    # Each way in which this is not the official data, as "data: ...".
    departures: Sequence[str] = ()
    # Whether making a batch is worth handing to loader workers.
    costly: bool = False

    @property
    def content_digest(self) -> str:
        """What two trials' data must share for them to be compared."""
        return self.fingerprint

    @abc.abstractmethod
    def examples(self, split: Split) -> int:
        """Return the size of the split; one of size 0 is not evaluated."""

    @abc.abstractmethod
    def train_batch(self, seed: int, index: int, shard: BatchShard) -> Batch:
        """Return the worker's part of the batch that is drawn after `index` others."""

    @abc.abstractmethod
    def eval_batches(self, split: Split, seed: int, shard: BatchShard) -> Iterator[Batch]:
        """Yield the worker's parts of one pass over the split.

        Every worker gets as many, all of one shape, with `weights` 0 on padding.
        """


class Dataset(Protocol):
    """A workload's data before it is opened: small, frozen and picklable."""

    def open(self, data_dir: Path) -> Source:
        """Return the prepared data, or raise an error that gives the command to prepare it."""

    def synthetic(self) -> Source:
        """Return generated data of the same form, the same on every call."""


class Metric(Protocol):
    """Turns predictions into a split's figures, in two stages so that ranks can be merged."""

    def tally(self, predictions: Mapping[str, Any], batch: Batch, source: Source) -> Any:
        """Reduce one worker's part of one batch to something small and picklable."""

    def report(self, tallies: Sequence[Any]) -> dict[str, float]:
        """Merge all tallies, given in the data's order; one figure's name ends in `loss`."""
