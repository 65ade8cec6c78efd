"""The official CSV files, and the `metrics_logger` that submissions write to."""

import csv
import io
import itertools
import math
import os
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from algoray.runner.pacing import LAG
from algoray.runner.progress import Progress, Row
from algoray.runner.records.trackers import Tracker
from algoray.runner.system.files import write_atomically, writing

EVALUATIONS = "eval_measurements.csv"
EVERYTHING = "measurements.csv"
# Rows of the submission wait for the next halt, unless there are this many.
_WAITING_ROWS = 256


class Table:
    """A CSV file that grows by appending, and is written anew only for a new column."""

    def __init__(self, path: Path, keep: int) -> None:
        """Open the file with its first `keep` rows; any after them are from lost work."""
        self._path = path
        self._columns: list[str] = []
        self.rows = 0
        if keep and path.exists():
            self._rewrite([], keep)
        else:
            path.unlink(missing_ok=True)

    def append(self, rows: Sequence[Mapping[str, float]]) -> None:
        cells = [{_as_text(name): value for name, value in row.items()} for row in rows]
        names = dict.fromkeys(name for row in cells for name in sorted(row))
        if new := [name for name in names if name not in self._columns]:
            self._rewrite(new, self.rows, cells)
            return
        with self._path.open("a", encoding="utf-8", newline="") as file:
            file.write(self._format(cells))
            file.flush()
            os.fsync(file.fileno())  # A checkpoint is about to count these rows.
        self.rows += len(rows)

    def _format(self, rows: Sequence[Mapping[str, Any]]) -> str:
        text = io.StringIO()
        csv.DictWriter(text, self._columns, lineterminator="\n").writerows(rows)
        return text.getvalue()

    def _rewrite(self, new: list[str], keep: int, more: Sequence[Mapping[str, Any]] = ()) -> None:
        rows: list[Mapping[str, Any]] = []
        if keep:
            with self._path.open(encoding="utf-8", newline="", errors="replace") as file:
                reader = csv.DictReader(file)
                rows = list(itertools.islice(reader, keep))
                self._columns = list(reader.fieldnames or [])
        self._columns += new
        rows += more
        header = {name: name for name in self._columns}
        write_atomically(self._path, self._format([header, *rows]))
        self.rows = len(rows)


def _as_text(name: str) -> str:
    """Keep a spreadsheet from taking a submission's column name for a formula."""
    return f"'{name}" if name.startswith(("=", "+", "-", "@", "\t", "\r")) else name


class MetricsLogger:
    """Rank 0's log. A device scalar is read later, so that logging never drains the queue."""

    def __init__(
        self,
        folder: Path,
        progress: Progress,
        hold: Callable[[Any], Any],
        trackers: Sequence[Tracker],
    ) -> None:
        self._folder = folder
        self._progress = progress
        self._hold = hold
        self._trackers = trackers
        self._waiting: deque[tuple[int, dict[str, Any]]] = deque()
        with writing(folder):
            self._everything = Table(folder / EVERYTHING, progress.rows_logged)
            self._evaluations = Table(folder / EVALUATIONS, 0)
            if progress.evaluations:
                self._evaluations.append(progress.evaluations)

    def append_scalar_metrics(
        self,
        metrics: Mapping[str, Any],
        global_step: int,
        preemption_count: int | None = None,
        is_eval: bool = False,
    ) -> None:
        """Add a row to `measurements.csv`; only the runner's own evaluations are ever scored."""
        row = {}
        for name, value in metrics.items():
            if isinstance(value, str) or math.prod(np.shape(value)) != 1:
                raise TypeError(f"The metric {name!r} must be one number, not {value!r}.")
            row[str(name)] = self._hold(value)
        row["global_step"] = global_step
        if preemption_count is not None:
            row["preemption_count"] = preemption_count
        self._waiting.append((self._progress.step, row))
        done = self._progress.step - 2 * LAG  # The devices are sure to have done this step.
        if len(self._waiting) > _WAITING_ROWS and self._waiting[_WAITING_ROWS // 2][0] <= done:
            self.flush(until_step=done)

    def flush(self, until_step: float = math.inf) -> None:
        rows = []
        while self._waiting and self._waiting[0][0] <= until_step:
            rows.append({k: _number(v) for k, v in self._waiting.popleft()[1].items()})
        if rows:
            self._write(rows)

    def log_evaluation(self, row: Row) -> None:
        self.flush()
        with writing(self._folder / EVALUATIONS):
            self._evaluations.append([row])
        self._write([row])

    def log_closing_row(self) -> None:
        self.flush()
        progress = self._progress
        row = {"score": progress.submission_s, "preemption_count": progress.preemptions}
        self._write([{**row, "global_step": progress.step}])

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()

    def _write(self, rows: Sequence[Row]) -> None:
        with writing(self._folder / EVERYTHING):
            self._everything.append(rows)
        self._progress.rows_logged = self._everything.rows
        for row in rows:
            values = {name: value for name, value in row.items() if name != "global_step"}
            with writing(self._folder):
                for tracker in self._trackers:
                    tracker.log(int(row["global_step"]), values)


def _number(value: Any) -> float:
    value = value.item() if hasattr(value, "item") else value
    return int(value) if isinstance(value, int) else float(value)
