"""The CSV files that the official scorer writes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from algoray.runner.system.files import require_writable, write_atomically, writing
from algoray.scoring.rank import profiles
from algoray.scoring.rank.scoreboard import Scoreboard, Standing
from algoray.scoring.rank.times import counted_s
from algoray.scoring.read.trial import Trial
from algoray.scoring.show.tables import csv_text

_SUMMARY_COLUMNS = (
    "workload",
    "trial",
    "val target metric name",
    "val target metric value",
    "val target reached",
    "best metric value on val",
    "time to best eval on val (s)",
    "time to target on val (s)",
    "step_time (s)",
    "step_hint",
    "study",
    "steps to target on val",
)


def write_tables(board: Scoreboard, folder: Path) -> list[Path]:
    """Write scores, times, profiles and a summary per submission, and return the files."""
    require_writable(folder, "--out")
    rows, workloads = board.standings, sorted(board.workloads)
    shares_ST = profiles.profiles(np.array([list(row.ratios.values()) for row in rows]))
    tables: dict[str, Iterable[Sequence[object]]] = {
        "scores": [("submission", "score"), *board.scores.items()],
        f"{'time' if board.by == 'seconds' else board.by}_to_targets": [
            ("submission", *workloads),
            *(
                (row.name, *(row.results[w].cost if w in row.results else "" for w in workloads))
                for row in rows
            ),
        ],
        "performance_profile_score": [
            ("submission", *profiles.TAUS_T.tolist()),
            *((row.name, *shares) for row, shares in zip(rows, shares_ST.tolist(), strict=True)),
        ],
    }
    if board.reference:
        tables["speedups"] = [
            ("submission", "speedup", "time_relative_to_reference"),
            *(
                (row.name, 1 / row.relative_time, row.relative_time)
                for row in rows
                if row.relative_time
            ),
        ]
    for row in rows:
        if "published" not in row.marks:
            tables[f"{row.name}_summary"] = _summary(board, row)
    for name, table in tables.items():
        with writing(folder / f"{name}.csv"):
            write_atomically(folder / f"{name}.csv", csv_text(table), durable=False)
    return [folder / f"{name}.csv" for name in tables]


def _step_time_s(trials: Iterable[Trial]) -> float:
    rates = []
    for curve in (trial.curve for trial in trials if trial.curve):
        seconds, steps = np.diff(curve.clock_s, prepend=0), np.diff(curve.steps, prepend=0)
        rates.append(seconds[steps > 0] / steps[steps > 0])
    return float(np.median(np.concatenate(rates))) if sum(map(len, rates)) else math.nan


def _summary(board: Scoreboard, row: Standing) -> Iterator[Sequence[object]]:
    yield _SUMMARY_COLUMNS
    for workload, result in row.results.items():
        step_time_s = _step_time_s(result.trials)
        for trial in result.trials:
            target, curve, time_s = trial.target, trial.curve, counted_s(trial, board.method)
            best = best_s = math.nan
            if target and curve and not np.isnan(curve.values).all():
                index = (np.nanargmax if target.higher_is_better else np.nanargmin)(curve.values)
                best, best_s = float(curve.values[index]), float(curve.clock_s[index])
            yield (
                f"{workload}_{trial.framework}" if trial.framework else workload,
                trial.name.rpartition("/")[2],
                target and f"validation/{target.metric}",
                target and target.value,
                time_s < math.inf,
                best,
                best_s,
                time_s,
                step_time_s,
                None if trial.stand_in else board.group.version.step_hint(workload),
                trial.study,
                int(trial.steps) if math.isfinite(trial.steps + time_s) else None,
            )
