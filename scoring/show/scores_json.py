"""A scoreboard as the values that `--json` prints."""

import math
from collections.abc import Callable
from typing import Any

from algoray.scoring.rank.scoreboard import Entrant, Scoreboard
from algoray.scoring.rank.times import WorkloadTime
from algoray.scoring.read.layout import printable

FORMAT_VERSION = 1


def as_dict(board: Scoreboard) -> dict[str, Any]:
    """Return the whole scoreboard, with None for a miss."""
    rows = board.entrants

    def finite(values: dict[str, float]) -> dict[str, float | None]:
        return {key: value if value < math.inf else None for key, value in values.items()}

    def each(value: Callable[[WorkloadTime], Any]) -> dict[str, dict[str, Any]]:
        return {row.name: {w: value(got) for w, got in row.results.items()} for row in rows}

    def marked(value: Callable[[Entrant], Any]) -> dict[str, Any]:
        return {row.name: found for row in rows if (found := value(row))}

    def metrics(row: Entrant) -> dict[str, Any]:
        return {
            workload: {"mean": seeds.mean, "std": seeds.deviation}
            | {"metric": str(board.group.objective(workload))}
            | {"trials": [trial.name for trial in seeds.trials]}
            for workload, seeds in row.seeds.items()
        }

    def open_costs(row: Entrant) -> dict[str, list[float | None]]:
        return {
            workload: [got.least, got.cost if got.median else None]
            for workload, got in row.results.items()
            if got.least is not None
        }

    def speedup_bounds(row: Entrant) -> dict[str, float | None] | None:
        if (speedup := row.speedup) is None or speedup.exact:
            return None
        ends = finite({"low": speedup.low, "high": speedup.high})
        return ends | {"workloads": speedup.workloads}

    def marks(row: Entrant) -> list[dict[str, str | None]]:
        return [
            {"mark": mark.name, "workload": mark.workload, "reason": printable(mark.reason)}
            for mark in row.marks
        ]

    by_objective = {"objective": board.objective_ranks} if board.objective_ranks else {}
    return {
        "format_version": FORMAT_VERSION,
        "benchmark": board.group.version.name,
        "ruleset": board.group.ruleset,
        "method": board.method,
        "by": board.by,
        "development": board.group.development,
        "workloads": list(board.group.scored),
        "conditions": {name: c.conditions for name, c in board.group.comparisons.items()},
        "scores": board.scores,
        "ranks": {**by_objective, **board.ranks},
        "partial": {name: outlook.as_dict() for name, outlook in board.outlooks.items()},
        "intervals": {row.name: row.interval and list(row.interval) for row in rows},
        "times": each(lambda got: got.time_s if got.median else None),
        "steps": each(lambda got: got.steps),
        "examples": each(lambda got: got.examples),
        "lower_bounds": each(lambda got: got.lower if got.median else None),
        "cost_bounds": marked(open_costs),
        "study_times": each(lambda got: finite(got.study_times_s)),
        "best_metrics": marked(metrics),
        "ratios": {row.name: finite(row.ratios) for row in rows},
        "reference": board.reference,
        "speedups": marked(lambda row: row.speedup and row.speedup.exact),
        "speedup_bounds": marked(speedup_bounds),
        "relative_times": marked(lambda row: row.speedup and row.speedup.official),
        "cannot_be_told_apart": marked(lambda row: row.peers),
        "overlaps": {w: list(map(list, pairs)) for w, pairs in board.overlaps.items()},
        "marks": marked(marks),
        "not_ranked": [row.name for row in rows if not row.ranked],
        "not_final": marked(lambda row: list(row.marked("not final"))),
        "may_be_too_low": [row.name for row in rows if row.marked("may be too low")],
        "published": [row.name for row in rows if row.published],
        "unsound": marked(lambda row: row.marked("unsound")),
        "left_out": board.left_out,
        "pruned": marked(lambda row: row.pruned),
        "departures": marked(lambda row: row.departures),
        "warnings": board.warnings,
        "notes": board.notes,
        "skipped": [
            {"path": printable(entry.path), "reason": printable(entry.reason)}
            for entry in board.group.skipped
        ],
    }
