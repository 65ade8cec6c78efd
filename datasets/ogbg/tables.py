"""Reading the publisher's CSV files, gzipped or not, from a folder or straight from the zip."""

import codecs
import contextlib
import gzip
import io
import itertools
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from algoray.datasets.source_files import damaged, uncompressed, walk
from algoray.runner.errors import UsageError


@dataclass(frozen=True)
class Table:
    """A file of comma-separated numbers without a header."""

    path: Path
    member: str | None = None

    def __str__(self) -> str:
        return f"{self.path}:{self.member}" if self.member else str(self.path)

    @property
    def key(self) -> PurePosixPath:
        """The path in lower case and without `.gz`."""
        whole = self.path.absolute() / (self.member or "")
        return PurePosixPath(whole.as_posix().lower().removesuffix(".gz"))

    def fault(self, line: int, what: str) -> UsageError:
        return UsageError(f"{self}, line {line}: {what}. Correct it, or copy the file again.")

    def lines(self, skip: int = 0) -> Iterator[bytes]:
        try:
            with contextlib.ExitStack() as stack:
                file: Any = stack.enter_context(self.path.open("rb"))
                if self.member:
                    file = stack.enter_context(zipfile.ZipFile(file).open(self.member))
                file = stack.enter_context(uncompressed(file, self.member or self.path))
                # A buffer of its own finds lines several times faster than gzip does.
                file = io.BufferedReader(file, 1 << 20)
                while (block := file.peek()) and (count := block.count(b"\n")) < skip:
                    skip -= count
                    file.read(len(block))
                yield from itertools.islice(file, skip, None)
        except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
            raise damaged(self, error) from None

    def numbers(self, top: int) -> NDArray[np.int64]:
        """Return a file of one whole number a line."""
        lines = list(self.lines())
        while lines and not lines[-1].strip():
            lines.pop()
        values = self.parse(lines, 1, 1)[:, 0]
        if not (good := (values >= 0) & (values <= top) & (values == np.rint(values))).all():
            raise self.fault(int(good.argmin()) + 1, f"it is no whole number from 0 to {top:,}")
        return values.astype(np.int64)

    def parse(self, lines: list[bytes], width: int, first_line: int) -> NDArray[np.float64]:
        """Return a row for each line, with NaN for an empty field."""
        from pyarrow import csv

        names = [str(column) for column in range(width)]
        if not lines:
            return np.empty((0, width))
        try:
            table = csv.read_csv(
                io.BytesIO(b"".join(lines)),
                csv.ReadOptions(column_names=names, use_threads=False),
                csv.ParseOptions(ignore_empty_lines=False),
                csv.ConvertOptions(column_types=dict.fromkeys(names, pa.float64())),
            )
        except pa.ArrowInvalid as error:
            for number, line in enumerate(lines, first_line):
                if what := _fault(line, width):
                    raise self.fault(number, what) from None
            raise self.fault(first_line, f"from here on it cannot be read ({error})") from None
        if len(table) != len(lines):
            raise self.fault(first_line, "from here on its lines do not all end in a line feed")
        return np.stack([column.to_numpy() for column in table.columns], 1)


def _fault(line: bytes, width: int) -> str | None:
    fields = line.removeprefix(codecs.BOM_UTF8).split(b",")
    if len(fields) != width:
        return f"it has {len(fields)} comma-separated fields, not {width}"
    for field in fields:
        try:
            float(field.strip().strip(b'"') or 0)
        except ValueError:
            return f"{field.strip()[:40].decode(errors='replace')!r} is no number"
    return None


class Reader:
    """Reads a table's rows in turn, so that only a few are ever in memory."""

    def __init__(self, table: Table, width: int, skip: int) -> None:
        self._table, self._width, self._lines = table, width, table.lines(skip)
        self._first = self._done = skip

    def read(self, count: int) -> NDArray[np.float64]:
        lines = list(itertools.islice(self._lines, count))
        self._first, self._done = self._done, self._done + count
        if len(lines) < count:
            raise UsageError(
                f"{self._table} is cut off: the counts of graphs, nodes and edges need at least "
                f"{self._done:,} lines of it. Copy it again."
            )
        return self._table.parse(lines, self._width, self._first + 1)

    def fault(self, row: int, what: str) -> UsageError:
        """Return the error for a row of those last read."""
        return self._table.fault(self._first + row + 1, what)

    def require_end(self) -> None:
        if any(line.strip() for line in self._lines):
            raise self._table.fault(self._done + 1, "the counts leave no graph for this line")


def find_tables(source: Path) -> dict[PurePosixPath, Table]:
    """Return the CSV files at or below the source by their keys, those in zip files too."""
    tables = []
    for path in walk(source):
        if path.suffix.lower() != ".zip":
            tables.append(Table(path))
        elif zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                tables += [Table(path, name) for name in archive.namelist()]
        elif path == source:
            raise UsageError(f"{path} is cut off or no zip file. Download it again.")
    return {table.key: table for table in tables if table.key.suffix == ".csv"}
