"""Reading a CSV file of measurements, as a runner wrote it or a spreadsheet saved it again."""

import csv
import functools
import io
import itertools
import math
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from algoray.runner.options.user_files import decode

Floats = NDArray[np.float64]
_Rows = list[tuple[int, list[str]]]

LIMIT_BYTES = 256 << 20
CLOCKS = ("score", "accumulated_submission_time")
RUNNER_COLUMN = re.compile(
    r"score|global_step|total_duration|preemption_count|(accumulated|raw)_\w+_time"
    r"|(train|validation|test)/.+"
)
# Windows-1252's dashes and its space between thousands arrive as U+FFFD.
_BLANKS = {"", "na", "n/a", "#n/a", "null", "none", "-", "--", "\u2013", "\u2014", "\ufffd"}
_HEADER_WITHIN_LINES = 20
# A large file is never held as cells, which take ten times the room of its text.
_CELLS_AT_ONCE = 5000
_BLOCK = re.compile(r".{1,4096}[^\r\n]*\r?\n?", re.DOTALL)
_CUT_NUMBER = re.compile(r"-?\d+\.|-?[\d.]+e[-+]?")
_SPACES = "' \u00a0\u2009\u202f\ufffd"
_OTHER = {".": ",", ",": "."}
# 1.200 may be one and a fifth, or twelve hundred.
_EITHER = r"[1-9]\d{0,2}[.,]\d{3}$"
_SIGN = r"(?m)^[-+\u2212]?"
_PROOF = {
    mark: re.compile(
        rf"{_SIGN}(?:(?!{_EITHER})(?:\d+[{other}{_SPACES}])*\d*[{mark}]\d+(?:[eE][-+]?\d+)?"
        rf"|[1-9]\d{{0,2}}(?:[{other}]\d{{3}}){{2,}})$"
    )
    for mark, other in _OTHER.items()
}
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[{other}{_SPACES}]\d{{3}})+(?:[{mark}]\d*)?")
    for mark, other in _OTHER.items()
}


class UnreadableError(Exception):
    """A trial's file cannot be trusted; the message says where and why."""


@dataclass(frozen=True, eq=False)
class Table:
    """A file's numeric columns, with NaN for an empty cell, and the line that each row is on."""

    columns: dict[str, Floats]
    lines: Sequence[int]
    oddities: tuple[str, ...] = ()
    # The last column, if no line end shows that its last cell is whole.
    unended: str = ""


@functools.lru_cache(1024)
def column_name(cell: str) -> str:
    """Return a runner's column under its usual name, and any other as it is.

    >>> column_name(" Global Step"), column_name("Grad Norm")
    ('global_step', 'Grad Norm')
    """
    usual = "_".join(cell.lower().split())
    return usual if RUNNER_COLUMN.fullmatch(usual) else cell.strip()


def read_table(path: Path, needed: Sequence[str] = (), more: Sequence[str] | None = None) -> Table:
    """Return the clock, the steps and the `needed` columns, all of which must be sound.

    Of the columns `more`, by default all others, those that hold only numbers are returned too.
    """
    try:
        if path.stat().st_size > LIMIT_BYTES:
            raise UnreadableError("it is over the limit of 256 MiB")
        return parse_table(decode(path.read_bytes()), needed, more)
    except OSError as error:
        raise UnreadableError(f"it cannot be read: {error.strerror}") from None
    except MemoryError:
        raise UnreadableError("it does not fit in the memory that is left") from None


def parse_table(text: str, needed: Sequence[str] = (), more: Sequence[str] | None = None) -> Table:
    """Return what `read_table` does, from a file's text."""
    if not text or text.isspace():
        raise UnreadableError("it is empty")
    delimiter, header_line, header = _header(text)
    if missing := [name for name in needed if name not in header]:
        raise UnreadableError(f"it has no column {missing[0]}, which the target is on")
    strict = [next(name for name in CLOCKS if name in header), "global_step", *needed]
    if twice := [name for name in strict if header.count(name) > 1]:
        raise UnreadableError(f"it has two columns named {twice[0]}; remove one")
    wanted = [*strict, *(header if more is None else more)]
    columns = {name: array("d") for name in wanted if name and header.count(name) == 1}
    least = 1 + max(map(header.index, needed), default=0)
    oddities: list[str] = []
    mark = "."
    if delimiter != "," or '"' in text:
        mark = _decimal_mark(_chunks(text, delimiter, header_line, least, []), header, delimiter)
    lines = array("I")
    for rows in _chunks(text, delimiter, header_line, least, oddities):
        lines.extend([line for line, _ in rows])
        for name in list(columns):
            try:
                columns[name].extend(_numbers(rows, header.index(name), name, mark))
            except UnreadableError:
                if name in strict:
                    raise
                del columns[name]
    if not lines:
        raise UnreadableError("it has a header but no evaluations")
    unended = "" if oddities or text.endswith(("\n", "\r")) else header[-1]
    arrays = {name: np.frombuffer(cells) for name, cells in columns.items()}
    return Table(arrays, lines, tuple(oddities), unended)


def _rows(text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    blocks = (io.StringIO(block[0], newline="") for block in _BLOCK.finditer(text))
    lines = itertools.chain.from_iterable(blocks)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        for row in reader:
            yield reader.line_num, row
    except csv.Error as error:
        raise UnreadableError(f"line {reader.line_num} is not CSV: {error}") from None


def _header(text: str) -> tuple[str, int, list[str]]:
    """Find the header by its clock column, whatever the delimiter and whatever stands above."""
    for delimiter in ",;\t|":
        for line, row in itertools.islice(_rows(text, delimiter), _HEADER_WITHIN_LINES):
            header = list(map(column_name, row))
            if len(header) > 1 and any(name in header for name in CLOCKS):
                return delimiter, line, header
    raise UnreadableError("it has no header with the column score, or is not text; save it as CSV")


def _chunks(
    text: str, delimiter: str, header_line: int, least: int, oddities: list[str]
) -> Iterator[_Rows]:
    """Yield the rows below the header, a part at a time; each has at least `least` cells."""
    every = _rows(text, delimiter)
    header = next(row for line, row in every if line == header_line)
    body = ((n, row) for n, row in every if row and (row[0] or any(row)) and row != header)
    width, count = len(header), max(_CELLS_AT_ONCE // len(header), 1)
    following = list(itertools.islice(body, count))
    while rows := following:
        following = list(itertools.islice(body, count))
        cut = len(rows[-1][1]) < width or _CUT_NUMBER.fullmatch(rows[-1][1][-1])
        if not following and cut and not text.endswith(("\n", "\r")):
            # A loss of 0.135 cut to 0.1 by a killed writer would reach the target.
            oddities.append(f"line {rows.pop()[0]} is cut short and was left out")
        for line, row in (entry for entry in rows if len(entry[1]) != width):
            if any(row[width:]) or (len(row) < least and "".join(row).strip()):
                raise UnreadableError(
                    f"line {line} has {len(row)} cells and the header {width}; "
                    "mend or remove that line"
                )
            row += [""] * (width - len(row))
        yield rows


def _decimal_mark(chunks: Iterator[_Rows], header: list[str], delimiter: str) -> str:
    """Return the one decimal mark of a file, judged by the runner's own columns."""
    places = [place for place, name in enumerate(header) if RUNNER_COLUMN.fullmatch(name)]
    proofs: dict[str, str] = {}
    doubt = None
    for rows in chunks:
        cells = "\n".join([row[place].strip() for _, row in rows for place in places])
        for mark in _PROOF.keys() - proofs.keys():
            if found := _PROOF[mark].search(cells):
                proofs[mark] = found[0]
        if not proofs and not doubt:
            doubt = re.search(_SIGN + _EITHER, cells)
    if len(proofs) > 1:
        raise UnreadableError(
            f"it mixes decimal points ({proofs['.']}) and decimal commas ({proofs[',']}); "
            "write every number in one way"
        )
    if not proofs and doubt and (delimiter != "," or "," in doubt[0]):
        raise UnreadableError(
            f"no number shows whether {doubt[0]} has decimals or thousands; "
            "save it with commas between cells and decimal points"
        )
    return next(iter(proofs), ".")


def _numbers(rows: _Rows, place: int, column: str, mark: str) -> list[float]:
    if mark == ".":
        try:
            return [float(row[place] or "nan") for _, row in rows]
        except ValueError:
            pass
    return [_number(line, row[place], column, mark) for line, row in rows]


def _number(line: int, cell: str, column: str, mark: str) -> float:
    text = cell.strip().replace("\u2212", "-")
    if text.lower() in _BLANKS:
        return math.nan
    if _GROUPED[mark].fullmatch(text):
        text = re.sub(rf"[{_OTHER[mark]}{_SPACES}]", "", text)
    try:
        if _OTHER[mark] not in text:
            return float(text.replace(mark, "."))
    except ValueError:
        pass
    raise UnreadableError(
        f"line {line} has {cell!r:.40} under {column}; write a plain number, such as 1234{mark}5"
    )
