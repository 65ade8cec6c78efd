"""A results folder as Arrow tables: its trials, their evaluations, and all that they logged."""

import json
import math
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from algoray.scoring.objective import Objective
from algoray.scoring.rank.comparisons import group_by_conditions
from algoray.scoring.read.csv_files import Floats, Table, read_tables
from algoray.scoring.read.layout import EVERYTHING, Listing, printable
from algoray.scoring.read.reading import read_results
from algoray.scoring.read.trial import Trial

_COUNTS = ("global_step", "batches_drawn", "preemption_count")


class _Pair(NamedTuple):
    trials: pa.Table
    evaluations: pa.Table


class Results(_Pair):
    """Tables that join on `trial`, the path of a trial's folder under the root.

    It unpacks as `trials, evaluations`. `logged` holds every row of `measurements.csv`.
    """

    logged: pa.Table


def _known(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _whole(value: float) -> int | None:
    return int(value) if abs(value) < 2**63 else None


def _status(trial: Trial) -> str:
    return trial.status or ("reached" if trial.reached else "missed")


def _best_value(trial: Trial) -> float | None:
    return trial.value(Objective.of_target(trial.target)) if trial.target else None


def _code(trial: Trial) -> str | None:
    return trial.record.submission_sha256 or None if trial.record else None


def _texts(texts: Sequence[str]) -> list[str]:
    return list(map(printable, texts))


def _point(trial: Trial) -> dict[str, Any]:
    """Return the hyperparameters that were given, and the defaults that were in effect."""
    in_effect = trial.record.hyperparameters if trial.record else {}
    return {**in_effect, **trial.hyperparameters()}


_Columns = dict[str, tuple[Any, Callable[[Trial], Any]]]
_NAMES: _Columns = {
    "trial": (pa.string(), lambda trial: trial.name),
    "submission": (pa.string(), lambda trial: trial.submission),
    "workload": (pa.string(), lambda trial: trial.conditions.task.workload),
    "comparison": (pa.string(), lambda trial: trial.workload),
    "framework": (pa.string(), lambda trial: trial.framework or None),
    "study": (pa.string(), lambda trial: trial.study),
    "seed": (pa.int64(), lambda trial: trial.config.get("seed")),
}
_OUTCOMES: _Columns = {
    "status": (pa.string(), _status),
    "standing": (pa.string(), lambda trial: trial.standing.value),
    "void_reason": (pa.string(), lambda trial: trial.void_reason),
    "ended_by": (pa.string(), lambda trial: trial.ended_by or None),
    "metric": (pa.string(), lambda trial: trial.target and f"validation/{trial.target.metric}"),
    "target": (pa.float64(), lambda trial: trial.target and trial.target.value),
    "best_value": (pa.float64(), _best_value),
    "objective": (pa.string(), lambda trial: trial.objective and str(trial.objective)),
    "objective_value": (pa.float64(), lambda trial: trial.objective and trial.value()),
    "time_to_target_s": (pa.float64(), lambda trial: _known(trial.time_s)),
    "steps_to_target": (pa.int64(), lambda trial: _whole(trial.measured(trial.hit, "steps"))),
    "examples_to_target": (pa.int64(), lambda trial: _whole(trial.measured(trial.hit, "examples"))),
    "submission_time_s": (pa.float64(), lambda trial: trial.ran.seconds),
    "steps": (pa.int64(), lambda trial: _whole(trial.ran.steps)),
    "batch_size": (pa.int64(), lambda trial: trial.batch_size),
    "budget_s": (pa.float64(), lambda trial: trial.budget_s),
    "clock": (pa.string(), lambda trial: trial.conditions.clock.kind),
    "time_scale": (pa.float64(), lambda trial: trial.conditions.clock.scale),
    "hardware": (pa.string(), lambda trial: trial.conditions.clock.hardware or None),
    "submission_sha256": (pa.string(), _code),
    "departures": (pa.list_(pa.string()), lambda trial: _texts(trial.departures)),
    "warnings": (pa.list_(pa.string()), lambda t: _texts(t.record.warnings if t.record else ())),
}


def load_tables(listing: Listing) -> Results:
    """Read the listed trials, and warn of each file that had to be left out."""
    found = read_results(listing, every_column=True)
    left_out = [(entry.path, entry.reason) for entry in found.skipped if entry.suspect]
    trials = found.trials
    group_by_conditions(trials)
    paths = [trial.folder / EVERYTHING for trial in trials]
    logs = read_tables(filter(Path.exists, paths))
    left_out += [(path, str(log)) for path, log in logs.items() if not isinstance(log, Table)]
    for path, reason in left_out:
        warnings.warn(printable(f"Left out {path}: {reason}."), stacklevel=3)

    names, outcomes = (
        {name: pa.array(list(map(get, trials)), kind) for name, (kind, get) in columns.items()}
        for columns in (_NAMES, _OUTCOMES)
    )
    evaluated = _stacked([trial.curve.table if trial.curve else None for trial in trials])
    logged = _stacked([log if isinstance(log := logs.get(path), Table) else None for path in paths])
    points = list(map(_point, trials))
    settings = {
        name: _setting([point.get(name) for point in points])
        for name in dict.fromkeys(name for point in points for name in point)
    }

    def named(taken: set[str]) -> dict[str, pa.Array]:
        return {printable(f"hparams/{n}" if n in taken else n): c for n, c in settings.items()}

    def with_owners(owners: pa.Array, measured: dict[str, pa.Array], taken: set[str]) -> pa.Table:
        first = {name: column.take(owners) for name, column in names.items()}
        last = {name: column.take(owners) for name, column in named(taken).items()}
        return pa.table(first | measured | last)

    taken = {*names, *outcomes, *evaluated[1]}
    results = Results(pa.table(names | outcomes | named(taken)), with_owners(*evaluated, taken))
    # The step logs its `learning_rate`, which must not rename that column of the other tables.
    results.logged = with_owners(*logged, taken | logged[1].keys())
    return results


def _stacked(tables: Sequence[Table | None]) -> tuple[pa.Array, dict[str, pa.Array]]:
    """Return each row's table, by its place, and every column that any table has."""
    counts = [len(table.lines) if table else 0 for table in tables]
    total, end = sum(counts), 0
    columns: dict[str, Floats] = {}
    for table, count in zip(tables, counts, strict=True):
        rows = slice(end, end := end + count)
        for name, values in table.columns.items() if table else ():
            if name not in columns:
                columns[name] = np.full(total, np.nan)
            columns[name][rows] = values
    arrays = {}
    for name, values in sorted(columns.items()):
        empty = np.isnan(values)
        counted = name in _COUNTS or name.endswith("/num_examples")
        whole = np.where(abs(values) < 2**63, values, 0).astype(np.int64) if counted else values
        exact = whole if ((whole == values) | empty).all() else values
        arrays[f"measured/{name}" if name in _NAMES else name] = pa.array(exact, mask=empty)
    return pa.array(np.repeat(np.arange(len(tables)), counts)), arrays


def _setting(values: list[Any]) -> pa.Array:
    """Return a hyperparameter's column; values of several kinds become their JSON."""
    kinds = {type(value) for value in values if value is not None}
    if kinds <= {int, float} or len(kinds) == 1:
        try:
            return pa.array(values)
        except (pa.ArrowException, OverflowError, UnicodeError):
            pass
    return pa.array([None if value is None else json.dumps(value) for value in values], pa.string())
