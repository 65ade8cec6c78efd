"""Reading every column of many files of measurements."""

import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from algoray.scoring.read.csv_files import CLOCKS, Floats, Table, column_name, read_table
from algoray.scoring.read.measurements import Curve, curve_of, metric_column

_MOST_BYTES = 1 << 20
_EMPTY_START = re.compile(rb"\n[\n, ]")
_PLAIN_HEADER = re.compile(rb"[\w/]+(,[\w/]+)+")


class BulkReader:
    """Parses the files that are as a runner wrote them together, which is much faster.

    Any other file is left to the reader that `score` uses.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self._tables: dict[Path, Table] = {}
        bodies: dict[bytes, dict[Path, bytes]] = defaultdict(dict)
        for path in paths:
            with suppress(OSError), path.open("rb") as file:
                header, body = file.readline(1 << 16).removesuffix(b"\n"), file.read(_MOST_BYTES)
                # Empty rows, which a spreadsheet may fill with commas, are no evaluations.
                plain = b"\r" not in body and not _EMPTY_START.search(b"\n" + body)
                if plain and body.endswith(b"\n") and len(body) < _MOST_BYTES:
                    bodies[header][path] = body
        for header, files in bodies.items():
            names = header.decode().split(",") if _PLAIN_HEADER.fullmatch(header) else []
            distinct = {column_name(name) for name in names}
            if distinct == set(names) and len(distinct) == len(names) and distinct & {*CLOCKS}:
                with suppress(pa.ArrowInvalid):
                    self._parse(names, files)

    def _parse(self, names: list[str], files: dict[Path, bytes]) -> None:
        parsed = pyarrow.csv.read_csv(
            pa.py_buffer(b"".join(files.values())),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(quote_char=False, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, "f8"), null_values=[""]),
        )
        columns = {name: _floats(parsed[name].combine_chunks()) for name in names}
        start = 0
        for path, body in files.items():
            rows = slice(start, start := start + body.count(b"\n"))
            own = {name: values[rows] for name, values in columns.items()}
            self._tables[path] = Table(own, range(2, rows.stop - rows.start + 2))

    def read_curve(self, path: Path, metric: str) -> Curve:
        table = self._tables.get(path)
        if table is None or metric_column(metric) not in table.columns:
            table = read_table(path, [metric_column(metric)])
        return curve_of(table, metric)


def _floats(column: pa.Array) -> Floats:
    """Return a column with NaN for null; `to_numpy` would import pandas, which takes longer."""
    valid, data = column.buffers()
    values = np.frombuffer(data, count=len(column))
    if not column.null_count:
        return values
    bits = np.unpackbits(np.frombuffer(valid, np.uint8), count=len(column), bitorder="little")
    return np.where(bits, values, np.nan)
