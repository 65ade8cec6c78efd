"""What is running, done and waiting under a results folder, from its files alone."""

import math
import re
from collections import Counter
from typing import Any

from algoray.scoring.rank.comparisons import group_by_conditions
from algoray.scoring.read.layout import printable
from algoray.scoring.read.reading import Found
from algoray.scoring.read.trial import PENDING, Trial

FORMAT_VERSION = 1
_ORDER = ("running", "unfinished", "waiting")


def status_of(found: Found) -> dict[str, Any]:
    """Return what `algoray status --json` prints; times left are upper limits, in wall time."""
    group_by_conditions(found.trials)
    paces: dict[tuple[str, str], tuple[float, float]] = {}
    for trial in found.trials:
        if pace := _wall_per_clock_s(trial):
            # Waiting trials come last, and know least.
            paces.setdefault((trial.submission, trial.workload), (pace, _budget_s(trial)))
    ordered = sorted(found.trials, key=_place)
    rows = [
        _row(trial, *paces.get((trial.submission, trial.workload), (0, 0))) for trial in ordered
    ]
    running = [row["time_left_s"] for row in rows if row["state"] == "running"]
    left = [row["time_left_s"] for row in rows if row["state"] in PENDING]
    known = bool(running) and None not in left
    return {
        "format_version": FORMAT_VERSION,
        "counts": dict(Counter(row["state"] for row in rows)),
        "time_left_s": max(*running, sum(left) / len(running)) if known else None,
        "trials": rows,
        "warnings": [
            printable(f"Left out {entry.path}: {entry.reason}.")
            for entry in found.skipped
            if entry.suspect
        ],
    }


def _place(trial: Trial) -> tuple[int, str]:
    order = _ORDER.index(trial.status) if trial.status in _ORDER else len(_ORDER)
    return order, re.sub(r"\d+", lambda number: number[0].zfill(6), trial.name)


def _budget_s(trial: Trial) -> float:
    return trial.live.budget_s if trial.live else trial.budget_s or 0.0


def _wall_per_clock_s(trial: Trial) -> float | None:
    """Return the wall time that a second on a trial's clock takes, where it is known."""
    clock = trial.conditions.clock
    if clock.scale:
        return 1 / clock.scale
    if (live := trial.live) and live.budget_s > live.clock_s and not live.max_steps:
        return live.time_left_s / (live.budget_s - live.clock_s)
    return 1.0 if clock.kind == "raw" and trial.budget_s else None


def _row(trial: Trial, pace: float, usual_budget_s: float) -> dict[str, Any]:
    live = trial.live if trial.status == "running" else None
    clock_s, step = (live.clock_s, live.step) if live else trial.ran[:2]
    budget_s = _budget_s(trial) or usual_budget_s
    length, target = trial.conditions.length, trial.target
    max_steps = live.max_steps if live else length.max_steps or length.step_hint
    metric = trial.judged_by.column if trial.judged_by else None
    recorded = trial.curve.recorded(metric) if trial.curve and metric else []
    value = recorded[-1] if recorded else None
    progress, left_s = 1.0, None
    if trial.status in PENDING:
        progress = min(max(clock_s / (budget_s or math.inf), step / (max_steps or math.inf)), 1.0)
        left_s = max(budget_s - clock_s, 0.0) * pace if budget_s and pace else None
    if live:
        left_s, value = live.time_left_s, live.evaluation.get(metric or "", value)
    return {
        "trial": trial.name,
        "state": trial.status or ("reached" if trial.reached else "logged"),
        "standing": trial.standing.value,
        "void_reason": trial.void_reason,
        "comparison": trial.workload,
        "phase": live.phase if live else None,
        "host": live.host if live else None,
        "step": int(step) if math.isfinite(step) else None,
        "clock_s": clock_s,
        "budget_s": budget_s or None,
        "progress": progress,
        "metric": metric,
        "value": value,
        "target": target.value if target and metric == f"validation/{target.metric}" else None,
        "time_to_target_s": trial.time_s if trial.reached else None,
        "time_left_s": left_s,
    }
