"""The CSV files that the official scorer writes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from algoray.runner.system.files import require_writable, write_atomically, writing
from algoray.scoring.rank import profiles
from algoray.scoring.rank.scoreboard import Entrant, Scoreboard
from algoray.scoring.rank.times import counted_s
from algoray.scoring.read.trial import Trial
from algoray.scoring.show.spelling import spell_speedup
from algoray.scoring.show.tables import cost_cell, csv_text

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
    rows, workloads = board.entrants, sorted(board.workloads)
    shares_ST = profiles.profiles(np.array([list(row.ratios.values()) for row in rows]))
    tables: dict[str, Iterable[Sequence[object]]] = {
        "scores": [("submission", "score"), *((r.name, r.score) for r in rows if r.ranked)],
        f"{'time' if board.by == 'seconds' else board.by}_to_targets": [
            ("submission", *workloads),
            *((row.name, *(cost_cell(row.results.get(w)) for w in workloads)) for row in rows),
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
                (row.name, row.speedup.exact or spell_speedup(row.speedup), row.speedup.official)
                for row in rows
                if row.speedup
            ),
        ]
    if marks := [(row.name, m.workload, m.name, m.reason) for row in rows for m in row.marks]:
        tables["marks"] = [("submission", "workload", "mark", "reason"), *marks]
    for row in rows:
        if not row.published:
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


def _summary(board: Scoreboard, row: Entrant) -> Iterator[Sequence[object]]:
    yield _SUMMARY_COLUMNS
    for workload, result in row.results.items():
        own = board.group.comparisons[workload].own
        step_time_s = _step_time_s(result.trials)
        for trial in result.trials:
            target, curve, time_s = trial.target, trial.curve, counted_s(trial, board.method)
            steps = trial.measured(trial.hit, "steps")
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
                board.group.version.step_hint(workload) if own else None,
                trial.study,
                int(steps) if math.isfinite(steps + time_s) else None,
            )
