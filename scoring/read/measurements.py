"""A trial's evaluations: its validation metric against its clock and its steps."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from algoray.scoring.read.csv_files import (
    CLOCKS,
    Floats,
    Table,
    UnreadableError,
    column_name,
    read_table,
)

_OFF_CLOCK = ("accumulated_eval_time", "accumulated_logging_time")


@dataclass(frozen=True, eq=False)
class Curve:
    """A trial's evaluations in file order, with NaN for an empty cell."""

    clock_s: Floats
    steps: Floats
    values: Floats
    table: Table
    eval_s: float = 0.0
    logging_s: float = 0.0
    oddities: tuple[str, ...] = ()


def metric_column(metric: str) -> str:
    return column_name(f"validation/{metric}")


def read_curve(path: Path, metric: str) -> Curve:
    """Return the validation metric against the submission's clock."""
    return curve_of(read_table(path, [metric_column(metric)], _OFF_CLOCK), metric)


def curve_of(table: Table, metric: str) -> Curve:
    """Return the curve in a table that holds the metric."""
    columns = table.columns
    clock = next(name for name in CLOCKS if name in columns)
    clock_s, values = columns[clock], columns[metric_column(metric)]
    steps = columns["global_step"] if "global_step" in columns else np.full(len(values), np.nan)
    timed = np.isfinite(clock_s) & (clock_s >= 0)
    if not timed.all():
        if (untimed := ~timed & ~np.isnan(values)).any():
            line = table.lines[int(untimed.argmax())]
            raise UnreadableError(f"line {line} has a result but no time under {clock}; fill it in")
        if not timed.any():
            raise UnreadableError("it has a header but no evaluations")
        clock_s, steps, values = clock_s[timed], steps[timed], values[timed]
    oddities = table.oddities
    if (clock_s[1:] < clock_s[:-1]).any():
        oddities += ("its clock runs backwards, and rows are taken in file order",)
    # `max` keeps its first argument beside a NaN.
    eval_s, logging_s = (max(0.0, float(columns.get(name, [0.0])[-1])) for name in _OFF_CLOCK)
    return Curve(clock_s, steps, values, table, eval_s, logging_s, oddities)
