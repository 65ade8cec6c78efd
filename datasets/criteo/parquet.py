"""The click logs as the publisher serves them now: Parquet parts, in a folder for each day."""

import contextlib
import datetime
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from numpy.typing import NDArray

from algoray.datasets.criteo import lines
from algoray.runner.errors import UsageError

COLUMNS = (
    "label",
    *(f"integer_feature_{number + 1}" for number in range(lines.DENSE)),
    *(f"categorical_feature_{number + 1}" for number in range(len(lines.BUCKETS))),
)
_FIRST_DATE = datetime.date(2015, 2, 15)
BLOCK_ROWS = 1 << 16
_DAY_OF_FOLDER = {f"day={_FIRST_DATE + datetime.timedelta(day)}": day for day in range(24)}


@dataclass(frozen=True)
class _Span:
    """Consecutive rows of one part."""

    path: Path
    start: int
    stop: int

    def blocks(self) -> Iterator[NDArray[Any]]:
        with _opened(self.path) as part:
            first = 0
            for block in part.iter_batches(BLOCK_ROWS, columns=COLUMNS, use_threads=False):
                wanted = block[max(self.start - first, 0) : self.stop - first]
                if len(wanted):
                    yield lines.from_columns([_as_in_text(wanted, name) for name in COLUMNS])
                first += len(block)
                if first >= self.stop:
                    return


@dataclass(frozen=True)
class Piece:
    """The rows of a day that the official preparation would put into one file."""

    day: int | None
    first_row: int
    spans: tuple[_Span, ...]

    @property
    def paths(self) -> list[Path]:
        return [span.path for span in self.spans]

    @property
    def cache_bytes(self) -> int:
        return lines.ROW.itemsize * sum(span.stop - span.start for span in self.spans)

    def blocks(self) -> Iterator[NDArray[Any]]:
        for span in self.spans:
            yield from span.blocks()


def is_part(path: Path) -> bool:
    return path.suffix.lower() == ".parquet"


def by_day(parts: Iterable[Path]) -> dict[int | None, list[Path]]:
    """Return each day's parts in order; those in no day's folder come under None."""
    days: dict[int | None, dict[str, Path]] = {}
    for path in parts:
        day = _DAY_OF_FOLDER.get(path.parent.name.lower())
        # By name, so that a second copy of a day does not double its rows.
        name = str(path) if day is None else path.name
        days.setdefault(day, {}).setdefault(name, path)
    return {day: [named[name] for name in sorted(named)] for day, named in days.items()}


def pieces(day: int | None, parts: Sequence[Path], piece_rows: int) -> list[Piece]:
    """Cut a day into pieces of so many rows, reading only the parts' footers."""
    spans: dict[int, list[_Span]] = {}
    rows_before = 0
    for path in parts:
        with _opened(path) as part:
            rows = part.metadata.num_rows
        start = 0
        while start < rows:
            number, filled = divmod(rows_before + start, piece_rows)
            stop = min(rows, start + piece_rows - filled)
            spans.setdefault(number, []).append(_Span(path, start, stop))
            start = stop
        rows_before += rows
    return [Piece(day, number * piece_rows, tuple(own)) for number, own in spans.items()]


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from pyarrow import parquet

    try:
        with parquet.ParquetFile(path) as part:
            if missing := [name for name in COLUMNS if name not in part.schema_arrow.names]:
                raise UsageError(
                    f"{path} has no column {missing[0]!r}, so it is not one of Criteo's click "
                    "logs. Move it out of --source."
                )
            yield part
    except (OSError, ValueError, pa.ArrowException) as error:
        raise UsageError(
            f"{path} cannot be read as click logs ({error}). Download it again."
        ) from None


def _as_in_text(block: pa.RecordBatch, name: str) -> pa.ChunkedArray:
    """Return the column as the reader of lines gives it, with nulls for all that is missing."""
    from pyarrow import compute

    if name.startswith("categorical"):
        column, kind = block[name].cast(pa.string()), pa.binary(8)
        is_missing = compute.is_in(column, pa.array(["", "-1"]))
    else:
        # Counts above 2^24 are rounded, as they are when read from text.
        column, kind = block[name].cast(pa.float32(), safe=False), pa.float32()
        is_missing = compute.equal(column, -1)
    return pa.chunked_array([compute.if_else(is_missing, None, column).cast(kind)])
