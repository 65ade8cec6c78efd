"""The official CSV files, and the `metrics_logger` that submissions write to."""

import csv
import io
import itertools
import math
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from algoray.runner.options.user_files import decode
from algoray.runner.pacing import LAG
from algoray.runner.progress import Progress, Row
from algoray.runner.records.histograms import Histogram, is_histogram
from algoray.runner.records.history import History
from algoray.runner.records.trackers import Tracker
from algoray.runner.system.files import write_atomically, writing
from algoray.runner.system.storage import Store

EVALUATIONS = "eval_measurements.csv"
EVERYTHING = "measurements.csv"
# Values stay on their devices until the next halt, unless there are this many rows or an array.
_WAITING_ROWS = 256


class Table:
    """A CSV file that grows by appending, and is written anew from `every_row` when it must be."""

    def __init__(self, path: Path, every_row: Callable[[], Iterable[Row]]) -> None:
        self._path, self._every_row = path, every_row
        self._columns: dict[str, None] = {}
        self._stamp: tuple[int, int] | None = None
        self._rewrite()

    def append(self, rows: Sequence[Row]) -> None:
        """Add rows that `every_row` gives already."""
        known = all(name in self._columns for row in rows for name in row)
        if not known or self._stamp != self._present_stamp():
            self._rewrite()
            return
        with self._path.open("a", encoding="utf-8", newline="") as file:
            file.write(self._format(rows))
        self._stamp = self._present_stamp()

    def _present_stamp(self) -> tuple[int, int] | None:
        """Return what changes when another program saves the file."""
        found = self._path.stat() if self._path.exists() else None
        return (found.st_ino, found.st_size) if found else None

    def _format(self, rows: Iterable[Mapping[str, Any]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, list(self._columns), lineterminator="\n").writerows(rows)
        return text.getvalue()

    def _rewrite(self) -> None:
        if rows := list(self._every_row()):
            self._columns = dict.fromkeys(name for row in rows for name in sorted(row))
            header = {name: _as_text(name) for name in self._columns}
            write_atomically(self._path, self._format([header, *rows]))
        else:
            self._path.unlink(missing_ok=True)
        self._stamp = self._present_stamp()


def _as_text(name: str) -> str:
    """Keep a spreadsheet from taking a submission's column name for a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name


def _rows_as_written(stored: bytes, progress: Progress) -> list[Row] | None:
    """Return the CSV file's rows up to the checkpoint, if it is still as we wrote it."""
    try:
        text = decode(stored)
        reader = csv.DictReader(io.StringIO(text[: text.rfind("\n") + 1], newline=""))
        rows = [
            {
                name: int(cell) if cell.isdigit() else float(cell)
                for name, cell in row.items()
                if cell
            }
            for row in itertools.islice(reader, progress.rows_logged)
        ]
    except (ValueError, AttributeError, TypeError, csv.Error):
        return None
    scores = [row["score"] for row in progress.evaluations]
    exact = {row.get("score") for row in rows} >= set(scores)
    return rows if exact and len(rows) == progress.rows_logged else None


class MetricsLogger:
    """Rank 0's log. Logging touches no disk and drains no device; `flush` is off the clock."""

    def __init__(self, progress: Progress, hold: Callable[[Any], Any]) -> None:
        self._progress = progress
        self._hold = hold
        self._evaluated = len(progress.evaluations)
        self._waiting: deque[tuple[int, dict[str, Any], dict[str, Any]]] = deque()
        self._holds_arrays = False
        # Compiled JAX code logs from a thread of its own.
        self._fetching = threading.Lock()
        self._rows: list[Row] = []
        self._histograms: list[tuple[int, dict[str, Histogram]]] = []
        self._trackers: Sequence[Tracker] = ()

    @property
    def step(self) -> int:
        """The number of the step that is being taken."""
        return self._progress.step

    def open(self, store: Store, trackers: Sequence[Tracker], warn: Callable[[str], None]) -> None:
        """Bring the files to where the trial's progress stands; later rows are from lost work."""
        self._store, self._trackers, progress = store, trackers, self._progress
        with writing(store.location):
            self._history = history = History(store)
            rows = list(history.read(progress.rows_logged))
            if not (unchanged := len(rows) == progress.rows_logged):
                rows = self._recover(rows, warn)
            elif not progress.step and store.read(EVERYTHING):
                warn(
                    "There is no checkpoint to carry on from, so the trial starts again at step 0. "
                    f"Its earlier rows are kept in {self._set_aside()}."
                )
            history.start_from(rows, unchanged)
            self._everything = Table(store.path / EVERYTHING, lambda: history.read(history.count))
            self._evaluations = Table(
                store.path / EVALUATIONS, lambda: progress.evaluations[: self._evaluated]
            )
        progress.rows_logged = history.count

    def _recover(self, known: list[Row], warn: Callable[[str], None]) -> list[Row]:
        """Return the rows of a trial whose history is damaged, or from before there was one."""
        progress = self._progress
        if rows := _rows_as_written(self._store.read(EVERYTHING) or b"", progress):
            return rows
        scores = {row.get("score") for row in known}
        rows = known + [row for row in progress.evaluations if row["score"] not in scores]
        warn(
            f"{EVERYTHING} has been cut short or saved by another program. It is written anew with "
            f"every evaluation, but lacks {progress.rows_logged - len(rows)} rows that the "
            f"submission logged. The file as it was is {self._set_aside()}."
        )
        return rows

    def _set_aside(self) -> str:
        names = (f"{EVERYTHING}.{number}.bak" for number in itertools.count(1))
        name = next(name for name in names if self._store.read(name) is None)
        self._store.write(name, self._store.read(EVERYTHING) or b"")
        return name

    def append_scalar_metrics(
        self,
        metrics: Mapping[str, Any],
        global_step: int,
        preemption_count: int | None = None,
        is_eval: bool = False,
    ) -> None:
        """Add a row to `measurements.csv`; arrays go to the trackers, as histograms."""
        row: dict[str, Any] = {}
        arrays: dict[str, Any] = {}
        for name, value in metrics.items():
            if isinstance(value, str | bytes | Mapping) or value is None:
                raise TypeError(
                    f"The metric {name!r} must be a number, an array or the pair that "
                    f"numpy.histogram returns, not {value!r}."
                )
            if is_histogram(value):
                arrays[str(name)] = tuple(map(self._hold, value))
            elif isinstance(value, list | tuple):
                arrays[str(name)] = [self._hold(part) for part in value]
            elif math.prod(np.shape(value)) == 1:
                row[str(name)] = self._hold(value)
            else:
                arrays[str(name)] = [self._hold(value)]
        row["global_step"] = global_step
        if preemption_count is not None:
            row["preemption_count"] = preemption_count
        waiting = self._waiting
        waiting.append((self._progress.step, row, arrays))
        self._holds_arrays |= bool(arrays)
        done = self._progress.step - 2 * LAG  # The devices are sure to have done this step.
        many = len(waiting) > _WAITING_ROWS and waiting[_WAITING_ROWS // 2][0] <= done
        if many or self._holds_arrays:
            self._fetch(until_step=done)

    def _fetch(self, until_step: float) -> None:
        with self._fetching:
            self._fetch_alone(until_step)

    def _fetch_alone(self, until_step: float) -> None:
        while self._waiting and self._waiting[0][0] <= until_step:
            _, held, arrays = self._waiting.popleft()
            row = {name: _number(value) for name, value in held.items()}
            if arrays:
                found = {name: Histogram.of(value) for name, value in arrays.items()}
                self._histograms.append((int(row["global_step"]), found))
            if not arrays or row.keys() - {"global_step", "preemption_count"}:
                self._rows.append(row)

    def flush(self) -> None:
        self._fetch(math.inf)
        rows, self._rows = self._rows, []
        histograms, self._histograms, self._holds_arrays = self._histograms, [], False
        with writing(self._store.location):
            if rows:
                self._history.append(rows)
                self._everything.append(rows)
                self._progress.rows_logged = self._history.count
            for tracker in self._trackers:
                for row in rows:
                    values = {name: value for name, value in row.items() if name != "global_step"}
                    tracker.log(int(row["global_step"]), values)
                for step, found in histograms:
                    tracker.log_histograms(step, found)

    def log_evaluation(self, row: Row) -> None:
        """Write the newest of the progress's evaluations."""
        self._fetch(math.inf)
        self._rows.append(row)
        self._evaluated += 1
        with writing(self._store.location):
            self._evaluations.append([row])
        self.flush()

    def log_closing_row(self) -> None:
        progress = self._progress
        row = {"score": progress.submission_s, "preemption_count": progress.preemptions}
        self._fetch(math.inf)
        self._rows.append({**row, "global_step": progress.step})
        self.flush()

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()


def _number(value: Any) -> float:
    value = value.item() if hasattr(value, "item") else value
    return int(value) if isinstance(value, int) else float(value)
