"""From lines of the click logs to compact rows, and from rows to the model's 39 floats."""

import codecs
import io
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from algoray.runner.errors import UsageError

DENSE = 13
BUCKETS = (
    39884406, 39043, 17289, 7420, 20263, 3, 7120, 1543, 63, 38532951, 2953546, 403346, 10, 2208,
    11938, 155, 4, 976, 14, 39979771, 25641295, 39664984, 585935, 12972, 108, 36,
)  # fmt: skip
FEATURES = DENSE + len(BUCKETS)
# Each bucket takes the fewest bytes that hold it, which makes a row 113 bytes rather than 160.
ROW = np.dtype(
    [
        ("label", "u1"),
        ("dense", "<f4", DENSE),
        *((f"bucket{j}", np.min_scalar_type(count - 1)) for j, count in enumerate(BUCKETS)),
    ]
)

_K = 0x9AE16A3B2F90404F
_NOT_HEX = np.ones(256, np.bool_)
_NOT_HEX[list(b"0123456789abcdefABCDEF")] = False
_FIELDS = [
    ("0 or 1", re.compile(rb"(-1|[01](\.0*)?)?")),
    *[("a whole number", re.compile(rb"(-?\d{1,38}(\.0*)?)?"))] * DENSE,
    *[("8 hexadecimal digits", re.compile(rb"(-1|[0-9a-fA-F]{8})?"))] * len(BUCKETS),
]


def fingerprint(tokens: NDArray[np.uint64], column: int) -> NDArray[np.uint64]:
    """Return FarmHash's Fingerprint64 of each 8-byte token followed by the column's number.

    >>> fingerprint(np.frombuffer(b"68fd1e64", "<u8"), 0).tolist()
    [9066014191666271819]
    """
    suffix = str(column).encode()
    m = np.uint64(_K + 2 * (8 + len(suffix)))
    a = tokens + np.uint64(_K)
    b = tokens >> 8 * len(suffix) | np.uint64(int.from_bytes(suffix.rjust(8, b"\0"), "little"))
    u = (b >> 37 | b << 27) * m + a
    v = ((a >> 25 | a << 39) + b) * m
    mixed = (u ^ v) * m
    mixed = (v ^ mixed ^ mixed >> 47) * m
    return np.asarray((mixed ^ mixed >> 47) * m, np.uint64)


def parse(text: bytes, name: str, first_line: int = 1) -> NDArray[Any]:
    """Return a `ROW` for each line that is not blank, or name the first bad line."""
    text = text.removeprefix(codecs.BOM_UTF8)
    if not text.strip(b"\r\n"):
        return np.empty(0, ROW)
    try:
        return _rows(text)
    except ValueError as error:
        for number, line in enumerate(text.splitlines(), first_line):
            if line and (fault := _fault(line)):
                raise UsageError(
                    f"{name}, line {number}: {fault}. Correct or delete the line, or copy the "
                    "file again."
                ) from None
        raise UsageError(
            f"{name} cannot be read from line {first_line} on: {error}. Copy the file again."
        ) from None


def _rows(text: bytes) -> NDArray[Any]:
    from pyarrow import csv

    names = [str(field) for field in range(1 + FEATURES)]
    types = [pa.float32()] * (1 + DENSE) + [pa.binary(8)] * len(BUCKETS)
    table = csv.read_csv(
        io.BytesIO(text),
        csv.ReadOptions(column_names=names, use_threads=False),
        csv.ParseOptions(delimiter="\t", quote_char=False),
        csv.ConvertOptions(
            column_types=dict(zip(names, types, strict=True)),
            null_values=["", "-1"],
            strings_can_be_null=True,
        ),
    )
    return from_columns(table.columns)


def from_columns(columns: Sequence[pa.ChunkedArray]) -> NDArray[Any]:
    """Return the rows of 14 columns of float32 and 26 of 8 bytes, in which null means missing."""
    label, *counts = (column.fill_null(0).to_numpy() for column in columns[: 1 + DENSE])
    dense = np.stack(counts, 1)
    whole = np.isfinite(dense) & (dense == np.rint(dense))
    if not (np.isin(label, (0, 1)).all() and whole.all()):
        raise ValueError("a number is out of range")
    rows = np.empty(len(label), ROW)
    rows["label"] = label
    rows["dense"] = np.log(np.maximum(dense, 0) + np.float32(1))
    for j, column in enumerate(columns[1 + DENSE :]):
        filled = column.fill_null(b"00000000").combine_chunks()
        tokens = np.frombuffer(filled.buffers()[1], "<u8", len(filled), 8 * filled.offset)
        if _NOT_HEX.take(tokens.view(np.uint8)).any():
            raise ValueError("a token is not hexadecimal")
        rows[f"bucket{j}"] = fingerprint(tokens, j) % np.uint64(BUCKETS[j])
    return rows


def _fault(line: bytes) -> str | None:
    fields = line.split(b"\t")
    if len(fields) != len(_FIELDS):
        return f"it has {len(fields)} tab-separated fields, not {len(_FIELDS)}"
    for number, (field, (wanted, pattern)) in enumerate(zip(fields, _FIELDS, strict=True), 1):
        if not pattern.fullmatch(field):
            return f"field {number} is {field[:40].decode(errors='replace')!r}, not {wanted}"
    return None


def unpack(parts: Sequence[NDArray[Any]], size: int) -> dict[str, NDArray[np.float32]]:
    """Return a batch of these rows, filled up to `size` with zeros."""
    inputs, targets = np.zeros((size, FEATURES), np.float32), np.zeros(size, np.float32)
    done = 0
    for part in parts:
        # Pieces that stay in the processor's cache while each column is visited in turn.
        for start in range(0, len(part), 2048):
            rows = part[start : start + 2048]
            here = slice(done, done := done + len(rows))
            targets[here] = rows["label"]
            inputs[here, :DENSE] = rows["dense"]
            for j in range(len(BUCKETS)):
                # Rounds buckets above 2^24, which is part of the benchmark.
                inputs[here, DENSE + j] = rows[f"bucket{j}"]
    return {"inputs": inputs, "targets": targets}
