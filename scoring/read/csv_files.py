"""The one reader of CSV files of measurements, as a runner wrote them or a spreadsheet did.

Arrow parses every file. Those that hold only plain numbers are parsed together, which is several
times quicker than one by one. Any other is parsed as text, whose cells are then judged.
"""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

from algoray.runner.options.user_files import decode
from algoray.runner.progress import Row
from algoray.scoring.read import numbers
from algoray.scoring.read.errors import UnreadableError as UnreadableError

Floats = NDArray[np.float64]
_Cells = list[tuple[int, list[str]]]

LIMIT_BYTES = 256 << 20
CLOCKS = ("score", "accumulated_submission_time")
RUNNER_COLUMN = re.compile(
    r"score|global_step|batches_drawn|total_duration|preemption_count|(accumulated|raw)_\w+_time"
    r"|(train|validation|test)/.+"
)
_HEADER_WITHIN_LINES = 20
_TOGETHER_BYTES = 16 << 20
_LINE = re.compile(rb"([^\r\n]*)(?:\r\n?|\n|\Z)")
_CUT_NUMBER = re.compile(r"-?\d+\.|-?[\d.]+e[-+]?")


@dataclass(frozen=True, eq=False)
class Table:
    """A file's numeric columns, with NaN for an empty cell, and the line that each row is on."""

    header: tuple[str, ...]
    columns: dict[str, Floats]
    lines: Sequence[int]
    # For the columns that have any, the cells in which NaN was written.
    written_nans: Mapping[str, NDArray[np.bool_]] = field(default_factory=dict)
    # For each column that holds more than numbers, why it was left out.
    flaws: Mapping[str, str] = field(default_factory=dict)
    oddities: tuple[str, ...] = ()
    # The last column, if no line end shows that its last cell is whole.
    unended: str = ""

    @classmethod
    def of_rows(cls, rows: Sequence[Row]) -> "Table":
        """Return the table of a file that would hold these rows."""
        header = tuple(dict.fromkeys(name for row in rows for name in row))
        columns = {n: np.array([row.get(n, math.nan) for row in rows], float) for n in header}
        nans = {n: np.array([math.isnan(row.get(n, 0)) for row in rows], bool) for n in header}
        return cls(header, columns, range(2, len(rows) + 2), nans)

    def require(self, needed: Sequence[str] = ()) -> "Table":
        """Return the table, if its clock, its steps and the `needed` columns are sound."""
        if missing := [name for name in needed if name not in self.header]:
            raise UnreadableError(f"it has no column {missing[0]}, which the target is on")
        clock = next(name for name in CLOCKS if name in self.header)
        for name in (clock, "global_step", *needed):
            if name in self.flaws:
                raise UnreadableError(self.flaws[name])
        if not self.lines:
            raise UnreadableError("it has a header but no evaluations")
        return self

    def filled(self, name: str) -> NDArray[np.bool_]:
        """Return which of a column's cells are not empty."""
        filled: NDArray[np.bool_] = ~np.isnan(self.columns[name])
        return filled | self.written_nans[name] if name in self.written_nans else filled

    def rows(self) -> list[Row]:
        """Return each row without its empty cells."""
        rows: list[Row] = [{} for _ in self.lines]
        for name, values in self.columns.items():
            for place in np.flatnonzero(self.filled(name)):
                rows[place][name] = float(values[place])
        return rows


@dataclass(frozen=True, eq=False)
class _File:
    """A file's header, and the text below it in UTF-8."""

    delimiter: str
    header: tuple[str, ...]
    header_line: int
    body: bytes


@functools.lru_cache(1024)
def column_name(cell: str) -> str:
    """Return a runner's column under its usual name, and any other as it is.

    >>> column_name(" Global Step"), column_name("Grad Norm")
    ('global_step', 'Grad Norm')
    """
    usual = "_".join(cell.lower().split())
    return usual if RUNNER_COLUMN.fullmatch(usual) else cell.strip()


def read_table(path: Path, needed: Sequence[str] = ()) -> Table:
    """Return all numeric columns of one file, of which the `needed` ones must be sound."""
    found = read_tables([path])[path]
    if isinstance(found, UnreadableError):
        raise found
    return found.require(needed)


def parse_table(content: bytes) -> Table:
    """Return what `read_table` does, from a file's content."""
    file = _split(content)
    plain = _parse_plain([file], None)
    return (plain[0] if plain else _parse_text(file, None)).require()


def read_tables(
    paths: Iterable[Path], only: Collection[str] | None = None
) -> dict[Path, Table | UnreadableError]:
    """Return each file's table, or why it has none; `only` names the columns beside the clock."""
    wanted = None if only is None else {*CLOCKS, "global_step", *only}
    found: dict[Path, Table | UnreadableError] = {}
    alike: dict[tuple[str, ...], dict[Path, _File]] = defaultdict(dict)
    held_bytes = 0
    for path in paths:
        try:
            file = _split(_content(path))
        except UnreadableError as error:
            found[path] = error
            continue
        alike[file.header][path] = file
        held_bytes += len(file.body)
        if held_bytes > _TOGETHER_BYTES:
            found.update(pair for files in alike.values() for pair in _parse(files, wanted))
            alike.clear()
            held_bytes = 0
    found.update(pair for files in alike.values() for pair in _parse(files, wanted))
    return found


def _content(path: Path) -> bytes:
    try:
        with path.open("rb", buffering=0) as file:
            if file.seek(0, 2) > LIMIT_BYTES:
                raise UnreadableError("it is over the limit of 256 MiB")
            file.seek(0)
            return file.read()
    except OSError as error:
        raise UnreadableError(f"it cannot be read: {error.strerror}") from None


def _split(content: bytes) -> _File:
    """Find the header by its clock column, whatever the delimiter and whatever stands above."""
    if not content.isascii():
        content = decode(content).encode()
    if not content or content.isspace():
        raise UnreadableError("it is empty")
    lines = itertools.islice(_LINE.finditer(content), _HEADER_WITHIN_LINES)
    for number, line in enumerate(lines, 1):
        if found := _header(line[1]):
            return _File(*found, number, content[line.end() :])
    raise UnreadableError("it has no header with the column score, or is not text; save it as CSV")


@functools.lru_cache(256)
def _header(line: bytes) -> tuple[str, tuple[str, ...]] | None:
    for delimiter in ",;\t|":
        # A title above the header need not be CSV.
        with suppress(UnreadableError, IndexError):
            cells = _cells(line + b"\n", delimiter, line.count(delimiter.encode()) + 1)[0][1]
            header = tuple(map(column_name, cells))
            if len(header) > 1 and any(name in header for name in CLOCKS):
                return delimiter, header
    return None


def _parse(
    files: dict[Path, _File], wanted: Collection[str] | None
) -> Iterator[tuple[Path, Table | UnreadableError]]:
    """Yield the tables of files with one header, halving them until the odd ones stand alone."""
    if tables := _parse_plain(list(files.values()), wanted):
        yield from zip(files, tables, strict=True)
    elif len(files) > 1:
        pairs, half = list(files.items()), len(files) // 2
        yield from _parse(dict(pairs[:half]), wanted)
        yield from _parse(dict(pairs[half:]), wanted)
    else:
        ((path, file),) = files.items()
        try:
            yield path, _parse_text(file, wanted)
        except UnreadableError as error:
            yield path, error
        except MemoryError:
            yield path, UnreadableError("it does not fit in the memory that is left")


def _arrow(
    body: bytes, width: int, parse: pyarrow.csv.ParseOptions, convert: pyarrow.csv.ConvertOptions
) -> pa.Table:
    """Parse rows whose columns are named by their places."""
    names = [str(place) for place in range(width)]
    read = pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(body) + 1)
    return pyarrow.csv.read_csv(pa.py_buffer(body), read, parse, convert)


def _parse_plain(files: list[_File], wanted: Collection[str] | None) -> list[Table] | None:
    """Return the tables of files with one header, unless one of them is not as a runner's."""
    header = files[0].header
    whole = all(file.delimiter == "," and file.body.endswith(b"\n") for file in files)
    if not whole or len(set(header)) < len(header):
        return None
    body = b"".join(file.body for file in files)
    places = {n: str(at) for at, n in enumerate(header) if n and (wanted is None or n in wanted)}
    convert = pyarrow.csv.ConvertOptions(
        column_types=dict.fromkeys(places.values(), pa.float64()),
        include_columns=list(places.values()),
        null_values=[""],
    )
    try:
        parsed = _arrow(body, len(header), pyarrow.csv.ParseOptions(), convert)
    except pa.ArrowInvalid:
        return None
    counts = [file.body.count(b"\n") for file in files]
    arrays = {name: _floats(parsed[place]) for name, place in places.items()}
    blank = functools.reduce(np.logical_and, (empty for _, empty in arrays.values()))
    if parsed.num_rows != sum(counts) or blank.any() or b'"' in body:
        return None
    nans = {name: np.isnan(values) & ~empty for name, (values, empty) in arrays.items()}
    nans = {name: written for name, written in nans.items() if written.any()}
    tables = []
    for file, count, end in zip(files, counts, itertools.accumulate(counts), strict=True):
        rows = slice(end - count, end)
        columns = {name: values[rows] for name, (values, _) in arrays.items()}
        lines = range(file.header_line + 1, file.header_line + 1 + count)
        tables.append(Table(header, columns, lines, {n: cells[rows] for n, cells in nans.items()}))
    return tables


def _floats(column: pa.ChunkedArray) -> tuple[Floats, NDArray[np.bool_]]:
    """Return a column with NaN for null, and its nulls; `to_numpy` would import pandas."""
    array = column.combine_chunks()
    valid, data = array.buffers()
    values = np.frombuffer(data, count=len(array))
    if not array.null_count:
        return values, np.zeros(len(array), bool)
    bits = np.unpackbits(np.frombuffer(valid, np.uint8), count=len(array), bitorder="little")
    return np.where(bits, values, np.nan), bits == 0


def _cells(body: bytes, delimiter: str, width: int) -> _Cells:
    """Return each row's number and its cells as text; most rows should have `width` of them."""
    odd: dict[int, pyarrow.csv.InvalidRow] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        odd[row.number] = row
        return "skip"

    def parse(text: bytes, columns: int, on_odd: object = None) -> Iterator[list[str]]:
        options = pyarrow.csv.ParseOptions(
            delimiter=delimiter,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=on_odd,
        )
        types = {str(place): pa.string() for place in range(columns)}
        parsed = _arrow(text, columns, options, pyarrow.csv.ConvertOptions(column_types=types))
        return map(list, zip(*(column.to_pylist() for column in parsed.columns), strict=True))

    # A quote that follows a space would be taken for text.
    body = re.sub(b"(?<=%s) +" % re.escape(delimiter.encode()), b"", body)
    try:
        usual = list(parse(body, width, set_aside))
        numbered = [number for number in range(1, len(usual) + len(odd) + 1) if number not in odd]
        rows = dict(zip(numbered, usual, strict=True))
        for columns in {row.actual_columns for row in odd.values()}:
            texts = {n: row.text for n, row in odd.items() if row.actual_columns == columns}
            text = "".join(f"{line}\n" for line in texts.values()).encode()
            rows.update(zip(texts, parse(text, columns), strict=True))
    except ValueError as error:
        raise UnreadableError(f"it is not CSV: {error}") from None
    return sorted(rows.items())


def _body_rows(file: _File) -> tuple[_Cells, tuple[str, ...]]:
    """Return the rows that hold something, by their lines, and a word on one that is cut short."""
    width = len(file.header)
    rows = [
        (file.header_line + number, row)
        for number, row in (_cells(file.body, file.delimiter, width) if file.body else ())
        if "".join(row).strip() and not any(cell.strip().lower() in CLOCKS for cell in row)
    ]
    if rows and not file.body.endswith((b"\n", b"\r")):
        line, last = rows[-1]
        if len(last) < width or _CUT_NUMBER.fullmatch(last[-1]):
            # A loss of 0.135 cut to 0.1 by a killed writer would reach the target.
            return rows[:-1], (f"line {line} is cut short and was left out",)
    return rows, ()


def _parse_text(file: _File, wanted: Collection[str] | None) -> Table:
    header, width = file.header, len(file.header)
    rows, oddities = _body_rows(file)
    flaws = {n: f"it has two columns named {n}; remove one" for n in header if header.count(n) > 1}
    for line, row in (entry for entry in rows if len(entry[1]) != width):
        flaw = f"line {line} has {len(row)} cells and the header {width}; mend or remove that line"
        if any(row[width:]):
            raise UnreadableError(flaw)
        # A spreadsheet drops the empty cells that end a row, but an evaluation has its metrics.
        lacking = [name for name in header[len(row) :] if name.startswith("validation/")]
        flaws |= dict.fromkeys(lacking, flaw)
        row += [""] * (width - len(row))
    mark = "."
    if file.delimiter != "," or b'"' in file.body:
        places = [place for place, name in enumerate(header) if RUNNER_COLUMN.fullmatch(name)]
        mark = numbers.decimal_mark((row[at] for _, row in rows for at in places), file.delimiter)
    columns, nans = {}, {}
    for place, name in enumerate(header):
        if not name or header.count(name) > 1 or not (wanted is None or name in wanted):
            continue
        try:
            values = [numbers.number(line, row[place], name, mark) for line, row in rows]
        except UnreadableError as error:
            flaws[name] = str(error)
            continue
        columns[name] = np.array(values, np.float64)
        nans[name] = np.array([value is not None and math.isnan(value) for value in values], bool)
    unended = "" if oddities or file.body.endswith((b"\n", b"\r")) else header[-1]
    return Table(header, columns, [line for line, _ in rows], nans, flaws, oddities, unended)
