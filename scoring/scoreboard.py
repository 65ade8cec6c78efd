"""Scoring a results folder: the ranking, and everything a reader must be told about it."""

import math
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from algoray.runner.errors import UsageError, unknown
from algoray.scoring import caveats, profiles
from algoray.scoring.group import Group, read_group
from algoray.scoring.leaderboard import add_published
from algoray.scoring.times import Times, WorkloadTime, group_times
from algoray.scoring.versions import Benchmark, Method, Ruleset

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Standing:
    """One submission's row; `relative_time` is its geometric mean time over the reference's."""

    name: str
    rank: int
    score: float
    interval: tuple[float, float] | None
    results: dict[str, WorkloadTime]
    ratios: dict[str, float]
    relative_time: float | None

    @property
    def departures(self) -> list[str]:
        trials = [trial for result in self.results.values() for trial in result.trials]
        return sorted({departure for trial in trials for departure in trial.departures})

    @property
    def pruned(self) -> list[str]:
        return [workload for workload, result in self.results.items() if result.pruned]

    @property
    def marks(self) -> list[str]:
        """Return the words that must stand beside the name."""
        statuses = {trial.status for result in self.results.values() for trial in result.trials}
        marks = [mark for mark in ("published", "pruned", "unfinished") if mark in statuses]
        return marks + ["departures"] * bool(self.departures)


@dataclass(frozen=True)
class Scoreboard:
    """A group's standings, best first. Warnings bear on the numbers; notes explain them."""

    group: Group
    method: Method
    reference: str | None
    standings: list[Standing]
    warnings: list[str]
    notes: list[str]

    @property
    def scores(self) -> dict[str, float]:
        return {row.name: row.score for row in self.standings}

    @property
    def workloads(self) -> list[str]:
        """Return the workloads that somebody ran: scored, held out, then the rest."""
        present = {workload for row in self.standings for workload in row.results}
        ordered = dict.fromkeys([*self.group.scored, *self.group.held_out, *sorted(present)])
        return [workload for workload in ordered if workload in present]

    @property
    def title(self) -> str:
        group = self.group
        what = "Development workloads" if group.development else f"AlgoPerf {group.version.name}"
        return f"{what}, {'self-tuning' if group.ruleset == 'self' else 'external tuning'}"

    def as_dict(self) -> dict[str, Any]:
        """Return what `--json` prints, with None for a miss."""
        rows = self.standings

        def finite(values: dict[str, float]) -> dict[str, float | None]:
            return {key: value if value < math.inf else None for key, value in values.items()}

        return {
            "format_version": FORMAT_VERSION,
            "benchmark": self.group.version.name,
            "ruleset": self.group.ruleset,
            "method": self.method,
            "development": self.group.development,
            "workloads": list(self.group.scored),
            "scores": self.scores,
            "intervals": {row.name: row.interval and list(row.interval) for row in rows},
            "times": {
                row.name: finite({name: got.time_s for name, got in row.results.items()})
                for row in rows
            },
            "steps": {
                row.name: {name: got.steps for name, got in row.results.items()} for row in rows
            },
            "study_times": {
                row.name: {name: finite(got.study_times_s) for name, got in row.results.items()}
                for row in rows
            },
            "ratios": {row.name: finite(row.ratios) for row in rows},
            "reference": self.reference,
            "speedups": {row.name: 1 / row.relative_time for row in rows if row.relative_time},
            "relative_times": {row.name: row.relative_time for row in rows if row.relative_time},
            "published": [row.name for row in rows if "published" in row.marks],
            "pruned": {row.name: row.pruned for row in rows if row.pruned},
            "departures": {row.name: row.departures for row in rows if row.departures},
            "warnings": self.warnings,
            "notes": self.notes,
            "skipped": [
                {"path": str(entry.path), "reason": entry.reason} for entry in self.group.skipped
            ],
        }


def score_folder(
    root: Path | str,
    *,
    benchmark: Benchmark | None = None,
    ruleset: Ruleset | None = None,
    method: Method = "published",
    against: Literal["leaderboard"] | None = None,
    reference: str | None = None,
    studies: int | None = None,
) -> Scoreboard:
    """Score every submission in a folder against the others."""
    if method not in ("published", "rules"):
        raise unknown("method", method, ["published", "rules"])
    if against not in (None, "leaderboard"):
        raise unknown("--against value", str(against), ["leaderboard"])
    if studies is not None and not 1 <= studies <= 1000:
        raise UsageError(f"--studies is {studies}. Give a number from 1 to 1000.")
    group = read_group(Path(root), benchmark, ruleset, official=bool(against))
    if against:
        add_published(group)
    times = group_times(group, method, studies)
    if reference is not None and reference not in times:
        raise unknown("reference submission", reference, times)
    ratios, scores = _rate(group, times, method)
    intervals = profiles.intervals(times, group.scored, group.held_out, method)
    relative = _relative_times(group, times, reference) if reference else {}
    ranks = profiles.ranks(scores)
    standings = [
        Standing(
            name=name,
            rank=ranks[name],
            score=scores[name],
            interval=intervals[name],
            results=times[name],
            ratios=ratios[name],
            relative_time=relative.get(name),
        )
        for name in times
    ]
    standings.sort(key=lambda row: row.rank)
    warnings = caveats.about_files(group) + caveats.about_counts(group, times, method, studies)
    if method == "published":
        by_rules = group_times(group, "rules", studies)
        warnings += caveats.about_methods(
            times, by_rules, scores, _rate(group, by_rules, "rules")[1]
        )
    notes = group.notes + caveats.about_group(group, times)
    return Scoreboard(group, method, reference, standings, warnings, notes)


def _rate(
    group: Group, times: Times, method: Method
) -> tuple[dict[str, dict[str, float]], dict[str, float]]:
    times_SW = profiles.time_matrix(times, [*group.scored, *group.held_out])
    ratios_SW = profiles.ratios(times_SW, group.scored, group.held_out)
    ratios = [dict(zip(group.scored, row, strict=True)) for row in ratios_SW.tolist()]
    scores = profiles.scores(ratios_SW, method).tolist()
    return dict(zip(times, ratios, strict=True)), dict(zip(times, scores, strict=True))


def _relative_times(group: Group, times: Times, reference: str) -> dict[str, float]:
    """Follow the official tool, in which a miss costs the budget and one second."""

    def cost_s(results: dict[str, WorkloadTime], workload: str) -> float:
        if workload in results and results[workload].time_s < math.inf:
            return max(results[workload].time_s, 1e-9)
        # The published runs keep their self-tuning budget beside a user's external tuning.
        published = next(iter(results.values())).trials[0].status == "published"
        budget_s = group.version.budget_s(workload, "self") if published else None
        return (budget_s or group.budget_s(workload)) + 1

    means = {
        name: statistics.geometric_mean(cost_s(results, workload) for workload in group.scored)
        for name, results in times.items()
    }
    return {name: mean / means[reference] for name, mean in means.items()}
