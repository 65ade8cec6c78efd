"""Preparing the click logs from the publisher's Parquet parts or text, or the official pieces."""

import contextlib
import functools
import gzip
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algoray.datasets.cache import Cache
from algoray.datasets.corpus import Corpus, Job, Output, Plan, Request
from algoray.datasets.criteo import lines, parquet
from algoray.datasets.disk import Sizes
from algoray.datasets.source_files import damaged, uncompressed, walk
from algoray.runner.errors import UsageError

OFFICIAL_ROWS = {"train": 4_195_197_692, "validation": 83_274_637, "test": 95_000_000}
# The official preparation cuts each day into files of this many lines.
PIECE_ROWS = 5_000_000
LAST_DAY = 23
BLOCK_BYTES = 1 << 24
LINE_LIMIT_BYTES = 1 << 16
# The official test and validation splits are the start and the rest of that day's lines.
UNKNOWN_SPLIT = (
    "split: the last day is from Parquet, whose order of rows may not be the official one; "
    f"day_{LAST_DAY} in text gives the official validation split"
)
_DAY = re.compile(r"day_(\d+)(?:_(\d+))?(?:\.txt|\.tsv)?(?:\.gz)?", re.IGNORECASE)
_OTHER = re.compile(r"train\w*\.(txt|tsv)(\.gz)?", re.IGNORECASE)


@dataclass(frozen=True)
class _Log:
    """A file of lines, on its own or in a zip."""

    path: Path
    member: str | None
    size: int
    piece_rows: int

    def __str__(self) -> str:
        return f"{self.path}:{self.member}" if self.member else str(self.path)

    @property
    def name(self) -> str:
        return Path(self.member or self.path).name

    @property
    def place(self) -> tuple[int, int] | None:
        """The day and the piece, which is -1 for a whole day."""
        match = _DAY.fullmatch(self.name)
        return (int(match[1]), int(match[2] or -1)) if match else None

    @property
    def day(self) -> int | None:
        return self.place[0] if self.place else None

    @property
    def first_row(self) -> int:
        return max(self.place[1], 0) * self.piece_rows if self.place else 0

    @property
    def paths(self) -> list[Path]:
        return [self.path]

    @property
    def cache_bytes(self) -> int:
        line_bytes = 78 if self.name.lower().endswith(".gz") else 245
        return self.size * lines.ROW.itemsize // line_bytes

    @contextlib.contextmanager
    def open(self) -> Iterator[Any]:
        with contextlib.ExitStack() as stack:
            file: Any = stack.enter_context(self.path.open("rb"))
            if self.member:
                file = stack.enter_context(zipfile.ZipFile(file).open(self.member))
            yield uncompressed(file, self.name)

    def blocks(self) -> Iterator[NDArray[Any]]:
        line = 1
        try:
            with self.open() as file:
                while text := file.read(BLOCK_BYTES):
                    text += file.readline(LINE_LIMIT_BYTES)
                    yield lines.parse(text, str(self), line)
                    line += text.count(b"\n")
        except (EOFError, gzip.BadGzipFile, zipfile.BadZipFile, zlib.error) as error:
            raise damaged(self, f"at or after line {line}: {error}") from None


def _candidates(source: Path) -> Iterator[_Log]:
    for path in walk(source):
        if path.suffix.lower() != ".zip":
            yield _Log(path, None, path.stat().st_size, PIECE_ROWS)
        elif zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                for info in archive.filelist:
                    yield _Log(path, info.filename, info.file_size, PIECE_ROWS)
        elif path == source:
            raise UsageError(f"{path} is cut off or no zip file. Download it again.")


def _find(source: Path) -> Sequence[_Log | parquet.Piece]:
    """Return the logs in order, each day in one form only."""
    found = [log for log in _candidates(source) if not parquet.is_part(log.path)]
    placed: dict[tuple[int, int], _Log] = {}
    # Of several copies the last counts: one outside a zip, and unpacked.
    for log in sorted(found, key=lambda log: (not log.member, -len(log.name))):
        if log.place:
            placed[log.place] = log
    # A whole day wins over pieces, which an interrupted cutting may have left incomplete.
    in_text = [placed[day, n] for day, n in sorted(placed) if n < 0 or (day, -1) not in placed]
    # Text wins over Parquet, since its order of rows is known to be the official one.
    parts = parquet.by_day(filter(parquet.is_part, walk(source)))
    days: list[_Log | parquet.Piece] = [*in_text]
    for day in parts.keys() - {log.day for log in in_text} - {None}:
        days += parquet.pieces(day, parts[day], PIECE_ROWS)
    days.sort(key=lambda log: (log.day, log.first_row))
    logs = (
        days
        or [log for log in found if log.path == source and not log.member]
        or [log for log in found if _OTHER.fullmatch(log.name)]
        or parquet.pieces(None, parts.get(None, []), PIECE_ROWS)
    )
    if not logs:
        raise UsageError(
            f"{source} holds no click logs. Give --source the publisher's folder of Parquet parts, "
            "its zip, a folder of day_<d>.gz or day_<d>_<nn> files, or one file of such lines."
        )
    return logs


def _convert(
    log: _Log | parquet.Piece, holdout: float | None, test_rows: int, output: Output
) -> None:
    done = log.first_row
    for rows in log.blocks():
        places = np.arange(done, done := done + len(rows))
        if holdout:
            # Evenly spaced rows, since a stream's length is not known ahead.
            held = np.floor((places + 1) * holdout) > np.floor(places * holdout)
            parts = {"train": rows[~held], "validation": rows[held]}
        elif log.day == LAST_DAY:
            parts = {"test": rows[places < test_rows], "validation": rows[places >= test_rows]}
        else:
            parts = {"train": rows}
        for split, part in parts.items():
            if len(part):
                output.write(split, {"row": part.view(np.uint8).reshape(len(part), -1)})


def _review(cache: Cache) -> list[str]:
    for split in ("train", "validation"):
        if not cache.rows(split):
            raise UsageError(
                f"These logs give no {split} rows. Add lines, or give a --holdout that leaves "
                "some for both training and validation."
            )
    return [
        f"data: {cache.rows(split):,} {split} rows, not {official:,}"
        for split, official in OFFICIAL_ROWS.items()
        if cache.rows(split) != official
    ]


def _plan(request: Request) -> Plan:
    logs, holdout = _find(request.source), request.options.get("holdout")
    last = [log.day == LAST_DAY for log in logs]
    if not holdout and (all(last) or not any(last)):
        lacking = f"days before {LAST_DAY} to train on" if all(last) else f"day {LAST_DAY}"
        raise UsageError(
            f"{request.source} has no {lacking}, so the official splits cannot be made. "
            "Add --holdout 0.1 to set a tenth of these rows aside for validation."
        )
    departures = []
    if holdout:
        departures.append(f"data: {holdout:g} of the rows held out for validation")
    elif any(isinstance(log, parquet.Piece) and log.day == LAST_DAY for log in logs):
        departures.append(UNKNOWN_SPLIT)
    return Plan(
        [
            Job(f"{number:04}", functools.partial(_convert, log, holdout, OFFICIAL_ROWS["test"]))
            for number, log in enumerate(logs)
        ],
        inputs=sorted({path for log in logs for path in log.paths}),
        bytes_needed=sum(log.cache_bytes for log in logs),
        departures=departures,
        details={"piece_rows": PIECE_ROWS},
        review=_review,
    )


CORPUS = Corpus(
    "criteo1tb",
    revision=1,
    plan=_plan,
    sizes=Sizes(source_gb=276, cache_gb=494),
    how_to_get="Accept Criteo's terms and download the data set criteo/CriteoClickLogs (276 GB) "
    "from Hugging Face.",
    options=["holdout"],
)
CORPORA = (CORPUS,)
