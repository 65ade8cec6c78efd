"""A trial's evaluations: its validation metric against what it had spent."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from algoray.scoring.read.csv_files import CLOCKS, Floats, Table, column_name, read_table
from algoray.scoring.read.errors import UnreadableError

BATCHES = "batches_drawn"
_OFF_CLOCK = ("accumulated_eval_time", "accumulated_logging_time")
# What a curve reads besides the clock, the steps and the metrics.
CURVE_COLUMNS = (BATCHES, *_OFF_CLOCK)


class Spent(NamedTuple):
    """How far a trial had got at some moment; NaN where that is unknown."""

    seconds: float = 0.0
    steps: float = 0.0
    batches: float = 0.0


@dataclass(frozen=True, eq=False)
class Curve:
    """A trial's evaluations in file order, with NaN for an empty cell."""

    clock_s: Floats
    steps: Floats
    batches: Floats
    values: Floats
    table: Table
    # The table's rows that are evaluations.
    rows: slice | NDArray[np.bool_]
    eval_s: float = 0.0
    logging_s: float = 0.0
    oddities: tuple[str, ...] = ()

    def spent(self, row: int) -> Spent:
        return Spent(float(self.clock_s[row]), float(self.steps[row]), float(self.batches[row]))

    def column(self, name: str) -> Floats:
        """Return any column, which is all NaN if the file lacks it."""
        found = self.table.columns.get(column_name(name))
        return np.full(len(self.values), np.nan) if found is None else found[self.rows]

    def recorded(self, name: str) -> list[float]:
        """Return the values that were written in a column, NaN among them."""
        if (name := column_name(name)) not in self.table.columns:
            return []
        values: list[float] = self.column(name)[self.table.filled(name)[self.rows]].tolist()
        return values


def metric_column(metric: str) -> str:
    return column_name(f"validation/{metric}")


def read_curve(path: Path, metric: str) -> Curve:
    """Return the validation metric against the submission's clock."""
    return curve_of(read_table(path, [metric_column(metric)]), metric)


def curve_of(table: Table, metric: str, batches_per_step: float = 1.0) -> Curve:
    """Return the curve in a table; `batches_per_step` serves where batches were not counted."""
    columns = table.require([metric_column(metric)]).columns
    clock = next(name for name in CLOCKS if name in columns)
    clock_s, values = columns[clock], columns[metric_column(metric)]
    steps = columns["global_step"] if "global_step" in columns else np.full(len(values), np.nan)
    batches = steps if batches_per_step == 1 else steps * batches_per_step
    if BATCHES in columns:
        batches = np.where(np.isnan(columns[BATCHES]), batches, columns[BATCHES])
    rows: slice | NDArray[np.bool_] = slice(None)
    timed = np.isfinite(clock_s) & (clock_s >= 0)
    if not timed.all():
        if (untimed := ~timed & ~np.isnan(values)).any():
            line = table.lines[int(untimed.argmax())]
            raise UnreadableError(f"line {line} has a result but no time under {clock}; fill it in")
        if not timed.any():
            raise UnreadableError("it has a header but no evaluations")
        rows = timed
        clock_s, steps, batches, values = clock_s[rows], steps[rows], batches[rows], values[rows]
    oddities = table.oddities
    if (clock_s[1:] < clock_s[:-1]).any():
        oddities += ("its clock runs backwards, and rows are taken in file order",)
    # `max` keeps its first argument beside a NaN.
    eval_s, logging_s = (max(0.0, float(columns.get(name, [0.0])[-1])) for name in _OFF_CLOCK)
    return Curve(clock_s, steps, batches, values, table, rows, eval_s, logging_s, oddities)
