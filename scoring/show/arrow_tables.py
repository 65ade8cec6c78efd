"""A results folder as two Arrow tables: its trials, and their evaluations."""

import json
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from algoray.scoring.read.bulk import BulkReader
from algoray.scoring.read.csv_files import Floats
from algoray.scoring.read.layout import EVALUATIONS, Listing, printable
from algoray.scoring.read.reading import read_results
from algoray.scoring.read.trial import Trial


class Results(NamedTuple):
    """Two tables that join on `trial`, the path of a trial's folder under the root."""

    trials: pa.Table
    evaluations: pa.Table


def _known(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _whole(value: float) -> int | None:
    return int(value) if abs(value) < 2**63 else None


def _status(trial: Trial) -> str:
    return trial.status or ("reached" if trial.reached else "missed")


def _examples(trial: Trial) -> int | None:
    return _whole(trial.measured((trial.time_s, trial.steps), "examples"))


_Columns = dict[str, tuple[Any, Callable[[Trial], Any]]]
_NAMES: _Columns = {
    "trial": (pa.string(), lambda trial: trial.name),
    "submission": (pa.string(), lambda trial: trial.submission),
    "workload": (pa.string(), lambda trial: trial.workload),
    "framework": (pa.string(), lambda trial: trial.framework or None),
    "study": (pa.string(), lambda trial: trial.study),
    "seed": (pa.int64(), lambda trial: trial.config.get("seed")),
}
_OUTCOMES: _Columns = {
    "status": (pa.string(), _status),
    "ended_by": (pa.string(), lambda trial: trial.ended_by or None),
    "metric": (pa.string(), lambda trial: trial.target and f"validation/{trial.target.metric}"),
    "target": (pa.float64(), lambda trial: trial.target and trial.target.value),
    "best_value": (pa.float64(), lambda trial: _known(trial.best_value())),
    "time_to_target_s": (pa.float64(), lambda trial: _known(trial.time_s)),
    "steps_to_target": (pa.int64(), lambda trial: _whole(trial.steps)),
    "examples_to_target": (pa.int64(), _examples),
    "submission_time_s": (pa.float64(), lambda trial: trial.ran[0]),
    "steps": (pa.int64(), lambda trial: _whole(trial.ran[1])),
    "batch_size": (pa.int64(), lambda trial: trial.batch_size),
    "budget_s": (pa.float64(), lambda trial: trial.budget_s),
    "time_scale": (pa.float64(), lambda trial: trial.conditions.time_scale),
    "hardware": (pa.string(), lambda trial: trial.conditions.hardware or None),
    "submission_sha256": (pa.string(), lambda trial: trial.conditions.code or None),
    "departures": (pa.list_(pa.string()), lambda trial: list(map(printable, trial.departures))),
}


def load_tables(listing: Listing) -> Results:
    """Read the listed trials, and warn of each one that had to be left out."""
    reader = BulkReader(place.folder / EVALUATIONS for place in listing.trials)
    found = read_results(listing, reader.read_curve)
    for entry in (entry for entry in found.skipped if entry.suspect):
        warnings.warn(printable(f"Left out {entry.path}: {entry.reason}."), stacklevel=3)
    trials = found.trials
    names, outcomes = (
        {name: pa.array(list(map(get, trials)), kind) for name, (kind, get) in columns.items()}
        for columns in (_NAMES, _OUTCOMES)
    )
    owners, measured = _evaluations(trials)
    points = [trial.hyperparameters() for trial in trials]
    taken = {*names, *outcomes, *measured}
    settings = {
        printable(f"hparams/{name}" if name in taken else name): _setting(
            [point.get(name) for point in points]
        )
        for name in dict.fromkeys(name for point in points for name in point)
    }
    repeated = {name: column.take(owners) for name, column in (names | settings).items()}
    return Results(
        pa.table(names | outcomes | settings),
        pa.table({name: repeated[name] for name in names} | measured | repeated),
    )


def _evaluations(trials: Sequence[Trial]) -> tuple[pa.Array, dict[str, pa.Array]]:
    """Return each evaluation's trial, by its place, and every column that any file has."""
    tables = [trial.curve.table if trial.curve else None for trial in trials]
    counts = [len(table.lines) if table else 0 for table in tables]
    columns: dict[str, Floats] = {}
    end = 0
    for table, count in zip(tables, counts, strict=True):
        rows = slice(end, end := end + count)
        for name, values in table.columns.items() if table else ():
            if name not in columns:
                columns[name] = np.full(sum(counts), np.nan)
            columns[name][rows] = values
    arrays = {}
    for name, values in sorted(columns.items()):
        empty = np.isnan(values)
        counted = name in ("global_step", "preemption_count") or name.endswith("/num_examples")
        whole = np.where(abs(values) < 2**63, values, 0).astype(np.int64) if counted else values
        exact = whole if ((whole == values) | empty).all() else values
        arrays[f"measured/{name}" if name in _NAMES else name] = pa.array(exact, mask=empty)
    return pa.array(np.repeat(np.arange(len(trials)), counts)), arrays


def _setting(values: list[Any]) -> pa.Array:
    """Return a hyperparameter's column; values of several kinds become their JSON."""
    kinds = {type(value) for value in values if value is not None}
    if kinds <= {int, float} or len(kinds) == 1:
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError, UnicodeError):
            pass
    return pa.array([None if value is None else json.dumps(value) for value in values], pa.string())
