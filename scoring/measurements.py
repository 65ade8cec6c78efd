"""Reading one `eval_measurements.csv`, as a runner wrote it or a spreadsheet saved it again."""

import csv
import io
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from algoray.runner.options.user_files import decode

Floats = NDArray[np.float64]

LIMIT_BYTES = 256 << 20
_CLOCKS = ("score", "accumulated_submission_time")
_BLANKS = {"", "na", "n/a", "#n/a", "null", "none", "-", "--", "\u2013", "\u2014"}
# With a decimal mark after them, marks between thousands are beyond doubt.
_GROUPED = re.compile(r"[-+]?\d{1,3}(?P<mark>[.,'\s])\d{3}((?P=mark)\d{3})*(?!(?P=mark))[.,]\d+")
_POINTED = re.compile(r"[1-9]\d{0,2}(\.\d{3})+")
_HEADER_WITHIN_LINES = 20


class UnreadableError(Exception):
    """A trial's file cannot be trusted; the message says where and why."""


@dataclass(frozen=True, eq=False)
class Curve:
    """A trial's evaluations in file order, with NaN for an empty cell."""

    clock_s: Floats
    steps: Floats
    values: Floats
    eval_s: float = 0.0
    logging_s: float = 0.0
    oddities: tuple[str, ...] = ()


def read_curve(path: Path, metric: str) -> Curve:
    """Return the validation metric against the submission's clock."""
    text = _text(path)
    wanted = f"validation/{metric}".lower()
    header, rows, delimiter = _table(text, wanted)
    oddities = []
    if rows and len(rows[-1][1]) < len(header) and not text.endswith(("\n", "\r")):
        # A loss of 0.135 cut to 0.1 by a killed writer would reach the target.
        oddities.append(f"line {rows.pop()[0]} is cut short and was left out")
    if not rows:
        raise UnreadableError("it has a header but no evaluations")
    if delimiter == ";" and re.search(r"\d,\d+(?![\d.,])", text):
        # Where the comma is the decimal mark, 1.200 is twelve hundred.
        rows = [(line, [_without_points(cell) for cell in row]) for line, row in rows]
    last_needed = header.index(wanted)
    for line, row in rows:
        if len(row) != len(header) and (len(row) <= last_needed or any(row[len(header) :])):
            raise UnreadableError(
                f"line {line} has {len(row)} cells and the header {len(header)}; "
                "mend or remove that line"
            )

    def column(name: str, first_row: int = 0) -> Floats:
        if name not in header:
            return np.full(len(rows), np.nan)
        if header.count(name) > 1:
            raise UnreadableError(f"it has two columns named {name}; remove one")
        index = header.index(name)
        try:
            return np.array([float(row[index]) for _, row in rows[first_row:]])
        except (ValueError, IndexError):
            cells = [(line, row[index] if index < len(row) else "") for line, row in rows]
            return np.array([_number(*cell, name, delimiter) for cell in cells[first_row:]])

    clock = next(name for name in _CLOCKS if name in header)
    clock_s, values = column(clock), column(wanted)
    timed = np.isfinite(clock_s) & (clock_s >= 0)
    if (untimed := ~timed & ~np.isnan(values)).any():
        line = rows[int(untimed.argmax())][0]
        raise UnreadableError(f"line {line} has a result but no time under {clock}; fill it in")
    if not timed.any():
        raise UnreadableError("it has a header but no evaluations")
    if (np.diff(clock_s[timed]) < 0).any():
        oddities.append("its clock runs backwards, and rows are taken in file order")
    eval_s, logging_s = (
        float(np.nan_to_num(column(f"accumulated_{part}_time", -1)[-1]))
        for part in ("eval", "logging")
    )
    steps = column("global_step")
    return Curve(clock_s[timed], steps[timed], values[timed], eval_s, logging_s, tuple(oddities))


def _text(path: Path) -> str:
    try:
        if path.stat().st_size > LIMIT_BYTES:
            raise UnreadableError("it is over the limit of 256 MiB")
        text = decode(path.read_bytes())
    except OSError as error:
        raise UnreadableError(f"it cannot be read: {error.strerror}") from None
    except UnicodeError:
        raise UnreadableError("it is not text; save it as UTF-8 CSV") from None
    if not text or text.isspace():
        raise UnreadableError("it is empty")
    return text


def _table(text: str, wanted: str) -> tuple[list[str], list[tuple[int, list[str]]], str]:
    """Find the header by its clock column, whatever the delimiter and whatever stands above."""
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            for found in reader:
                header = ["_".join(cell.lower().split()) for cell in found]
                if len(header) > 1 and any(name in header for name in _CLOCKS):
                    if wanted not in header:
                        raise UnreadableError(f"it has no column {wanted}, which the target is on")
                    rows = [(reader.line_num, row) for row in reader if any(row) and row != found]
                    return header, [row for row in rows if "".join(row[1]).strip()], delimiter
                if reader.line_num >= _HEADER_WITHIN_LINES:
                    break
        except csv.Error as error:
            raise UnreadableError(f"line {reader.line_num} is not CSV: {error}") from None
    raise UnreadableError(f"it has no header with the columns score and {wanted}")


def _without_points(cell: str) -> str:
    return cell.replace(".", "") if _POINTED.fullmatch(cell.strip()) else cell


def _number(line: int, cell: str, column: str, delimiter: str) -> float:
    text = cell.strip().replace("\u2212", "-")
    if text.lower() in _BLANKS:
        return math.nan
    if grouped := _GROUPED.fullmatch(text):
        text = text.replace(grouped["mark"], "")
    # Spreadsheets part cells with semicolons where the comma is the decimal mark.
    if delimiter == ";" or not re.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}", text):
        text = text.replace(",", ".")
    try:
        return float(text)
    except ValueError:
        raise UnreadableError(
            f"line {line} has {cell!r:.40} under {column}; write a plain number, such as 1234.5"
        ) from None
