"""Scoring a results folder: the ranking, and everything a reader must be told about it."""

import functools
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoray.runner.errors import UsageError, unknown
from algoray.scoring.options import ScoreOptions
from algoray.scoring.rank import caveats, clocks, leaderboard, profiles, ties
from algoray.scoring.rank.group import Group, read_group
from algoray.scoring.rank.marks import Mark, explained, is_ranked, marks_of
from algoray.scoring.rank.outlook import Outlook, Outlooks
from algoray.scoring.rank.seeds import Seeds
from algoray.scoring.rank.speedups import Speedup, speedups
from algoray.scoring.rank.times import Times, WorkloadTime, group_times
from algoray.scoring.read.layout import REPORT_NAME, list_results, printable
from algoray.scoring.versions import Measure, Method
from algoray.scoring.wording import some

FORMAT_VERSION = 1
_UNLIKE_PUBLISHED = (
    "raw seconds, a --time-scale given by hand and a shared card give seconds that do not mean "
    "what the published ones do; run with --time-scale auto to compare seconds"
)


@dataclass(frozen=True)
class Entrant:
    """One submission's row; `peers` are those from which it cannot be told apart."""

    name: str
    rank: int
    score: float
    # Whether it has a result on which that score rests.
    ranked: bool
    interval: tuple[float, float] | None
    results: dict[str, WorkloadTime]
    ratios: dict[str, float]
    speedup: Speedup | None
    peers: list[str]
    marks: list[Mark]
    # The comparisons that are shown beside the scored ones.
    aside: frozenset[str]

    @functools.cached_property
    def seeds(self) -> dict[str, Seeds]:
        return {workload: got.seeds for workload, got in self.results.items() if got.seeds}

    @property
    def published(self) -> bool:
        return next(iter(self.results.values())).published

    @property
    def departures(self) -> list[str]:
        trials = [trial for result in self.results.values() for trial in result.trials]
        return sorted({departure for trial in trials for departure in trial.departures})

    @property
    def pruned(self) -> list[str]:
        return [workload for workload, result in self.results.items() if result.pruned]

    @property
    def mark_names(self) -> list[str]:
        """Return the words that must stand beside the name."""
        names = list(dict.fromkeys(m.name for m in self.marks if m.workload not in self.aside))
        return ["published", *names] if self.published else names

    def marked(self, name: str) -> dict[str, str]:
        """Return the workloads that have this mark, with its reason."""
        return {m.workload: m.reason for m in self.marks if m.name == name and m.workload}


@dataclass(frozen=True)
class Scoreboard:
    """A group's entrants, best first. Warnings bear on the numbers; notes explain them.

    `ranks` holds the ranking in the measure `by`, and against the leaderboard in others too.
    `left_out` are the submissions whose cost in that measure is unknown.
    """

    group: Group
    method: Method
    by: Measure
    reference: str | None
    entrants: list[Entrant]
    ranks: dict[Measure, dict[str, int]]
    overlaps: dict[str, list[tuple[str, str]]]
    left_out: list[str]
    shared_departures: list[str]
    warnings: list[str]
    notes: list[str]
    # Against the leaderboard: what the trials that have yet to run may change, and what each
    # submission from the folder may claim until all of them are whole.
    ahead: Outlooks | None
    outlooks: dict[str, Outlook]
    # The submissions whose rank in each measure those trials may change.
    open_ranks: dict[Measure, set[str]]

    def is_partial(self, row: Entrant) -> bool:
        """Say whether workloads that are still open keep a submission from having a score."""
        return row.name in self.outlooks and self.outlooks[row.name].is_partial

    @property
    def scores(self) -> dict[str, float]:
        return {row.name: row.score for row in self.entrants}

    @property
    def own(self) -> list[Entrant]:
        """Return the rows that come from the folder, not from the shipped leaderboard."""
        return [row for row in self.entrants if not row.published]

    @property
    def reached(self) -> bool:
        """Whether anybody has a time; without one, only the metrics tell submissions apart."""
        return any(got.median for row in self.entrants for got in row.results.values())

    @property
    def workloads(self) -> list[str]:
        """Return the workloads that somebody ran: scored, held out, then the rest."""
        present = {workload for row in self.entrants for workload in row.results}
        ordered = dict.fromkeys([*self.group.scored, *self.group.held_out, *sorted(present)])
        return [workload for workload in ordered if workload in present]

    @property
    def compared_by_metric(self) -> list[str]:
        """Return the workloads on which to show the best metric, since times do not say enough."""

        def shown(workload: str) -> bool:
            rows = [row for row in self.own if workload in row.results]
            swept = rows and self.group.comparisons[workload].objective
            if self.reached and self.group.is_ruled(workload) and not swept:
                return False
            return any(workload in row.seeds for row in rows)

        return list(filter(shown, self.workloads))

    @functools.cached_property
    def objective_ranks(self) -> dict[str, int]:
        """Return the ranks by the sweeps' objective, if every scored workload has one.

        Over several workloads, the mean of a submission's places counts.
        """
        group = self.group
        if not group.development:
            return {}
        places: dict[str, list[int]] = {row.name: [] for row in self.entrants}
        for workload in group.scored:
            if (objective := group.comparisons[workload].objective) is None:
                return {}
            means = {
                row.name: row.seeds[workload].mean for row in self.own if workload in row.seeds
            }
            badness = {name: objective.badness(means.get(name)) for name in places}
            for name, own in badness.items():
                places[name].append(1 + sum(other < own for other in badness.values()))
        rated = (row.name for row in self.entrants if row.seeds.keys() & set(group.scored))
        return profiles.ranks({name: -statistics.fmean(places[name]) for name in rated})

    @property
    def reasons(self) -> list[str]:
        """Return the sentences that explain the rows' marks."""
        return list(map(printable, explained({row.name: row.marks for row in self.entrants})))

    @property
    def title(self) -> str:
        group = self.group
        what = "Development workloads" if group.development else f"AlgoPerf {group.version.name}"
        return f"{what}, {'self-tuning' if group.ruleset == 'self' else 'external tuning'}"

    def as_dict(self) -> dict[str, Any]:
        """Return what `--json` prints, with None for a miss."""
        rows = self.entrants

        def finite(values: dict[str, float]) -> dict[str, float | None]:
            return {key: value if value < math.inf else None for key, value in values.items()}

        def each(value: Callable[[WorkloadTime], Any]) -> dict[str, dict[str, Any]]:
            return {row.name: {w: value(got) for w, got in row.results.items()} for row in rows}

        def marked(value: Callable[[Entrant], Any]) -> dict[str, Any]:
            return {row.name: found for row in rows if (found := value(row))}

        def metrics(row: Entrant) -> dict[str, Any]:
            return {
                workload: {"mean": seeds.mean, "std": seeds.deviation}
                | {"metric": str(self.group.objective(workload))}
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

        by_objective = {"objective": self.objective_ranks} if self.objective_ranks else {}
        return {
            "format_version": FORMAT_VERSION,
            "benchmark": self.group.version.name,
            "ruleset": self.group.ruleset,
            "method": self.method,
            "by": self.by,
            "development": self.group.development,
            "workloads": list(self.group.scored),
            "conditions": {name: c.conditions for name, c in self.group.comparisons.items()},
            "scores": self.scores,
            "ranks": {**by_objective, **self.ranks},
            "partial": {name: outlook.as_dict() for name, outlook in self.outlooks.items()},
            "intervals": {row.name: row.interval and list(row.interval) for row in rows},
            "times": each(lambda got: got.time_s if got.median else None),
            "steps": each(lambda got: got.steps),
            "examples": each(lambda got: got.examples),
            "lower_bounds": each(lambda got: got.lower if got.median else None),
            "cost_bounds": marked(open_costs),
            "study_times": each(lambda got: finite(got.study_times_s)),
            "best_metrics": marked(metrics),
            "ratios": {row.name: finite(row.ratios) for row in rows},
            "reference": self.reference,
            "speedups": marked(lambda row: row.speedup and row.speedup.exact),
            "speedup_bounds": marked(speedup_bounds),
            "relative_times": marked(lambda row: row.speedup and row.speedup.official),
            "cannot_be_told_apart": marked(lambda row: row.peers),
            "overlaps": {w: list(map(list, pairs)) for w, pairs in self.overlaps.items()},
            "marks": marked(marks),
            "not_ranked": [row.name for row in rows if not row.ranked],
            "not_final": marked(lambda row: list(row.marked("not final"))),
            "may_be_too_low": [row.name for row in rows if row.marked("may be too low")],
            "published": [row.name for row in rows if row.published],
            "unsound": marked(lambda row: row.marked("unsound")),
            "left_out": self.left_out,
            "pruned": marked(lambda row: row.pruned),
            "departures": marked(lambda row: row.departures),
            "warnings": self.warnings,
            "notes": self.notes,
            "skipped": [
                {"path": printable(entry.path), "reason": printable(entry.reason)}
                for entry in self.group.skipped
            ],
        }


def score_folder(root: Path | str | None, **given: Any) -> Scoreboard:
    """Score every submission in a folder against the others, with the `ScoreOptions` given.

    Against the leaderboard, there need be no folder.
    """
    options = ScoreOptions.of(given)
    method, studies, reference = options.method, options.studies, options.reference
    group = _read(None if root is None else Path(root), options)
    named = leaderboard.fill_batch_sizes(group)
    by, unlike = _choose_measure(group, options)
    if by == "seconds" and not options.allow_mixed:
        clocks.require_one_clock(group)
    times = group_times(group, method, studies, by)
    left_out = sorted({trial.submission for trial in group.trials} - times.keys())
    if not times:
        raise UsageError(f"{caveats.about_left_out(left_out, by)} Score by another measure.")
    if reference is not None and reference not in times:
        raise unknown("reference submission", reference, times)
    ratios, scores = _rate(group, times, method)
    intervals = profiles.intervals(times, group.scored, group.held_out, method)
    faster = speedups(group, times, reference, by) if reference else {}
    ranks = {by: profiles.ranks(scores)}
    peers = ties.by_score(group, times, method)
    ahead = Outlooks(group, times, method, by, studies) if options.against else None
    outlooks = ahead.of_all() if ahead else {}
    # What they have yet to run would count as missed.
    partial = {name for name, outlook in outlooks.items() if outlook.is_partial}
    intervals |= dict.fromkeys(partial)
    peers = {n: [p for p in own if not {n, p} & partial] for n, own in peers.items()}
    unplaced = {name for name, outlook in outlooks.items() if len(set(outlook.possible.place)) > 1}
    open_ranks = {by: partial | unplaced}
    marks = marks_of(group, times, method, by, studies)
    shared_departures, departures = caveats.departures_of(group, times)
    for name, own in departures.items():
        marks[name].append(Mark("departures", "; ".join(own), sign="", warns=False))
    for name in unlike if by == "seconds" else ():
        marks[name].append(Mark("not comparable", _UNLIKE_PUBLISHED))
    entrants = [
        Entrant(
            name=name,
            rank=ranks[by][name],
            score=scores[name],
            ranked=is_ranked(group, results),
            interval=intervals[name],
            results=results,
            ratios=ratios[name],
            speedup=faster.get(name),
            peers=peers[name],
            marks=marks[name],
            aside=frozenset(w for w in results if w not in (*group.scored, *group.held_out)),
        )
        for name, results in times.items()
    ]
    entrants.sort(key=lambda row: (row.rank, not row.ranked))

    def of_marks(warns: bool) -> list[str]:
        return explained({name: [m for m in marks[name] if m.warns == warns] for name in marks})

    warnings = [*group.warnings, *caveats.about_files(group), *of_marks(warns=True)]
    if left_out:
        warnings.append(caveats.about_left_out(left_out, by))
    warnings += caveats.about_counts(group, times)
    if method == "published":
        by_rules = group_times(group, "rules", studies, by)
        rule_scores = _rate(group, by_rules, "rules")[1]
        warnings += caveats.about_methods(times, by_rules, scores, rule_scores, by)
    notes = [*group.notes, *caveats.about_conditions(group), *caveats.about_group(group, times, by)]
    if by == "seconds":
        notes += clocks.about_clocks(group)
    if options.against:
        for measure, other in _other_times(group, options, by, unlike, notes).items():
            ranks[measure] = profiles.ranks(_rate(group, other, method)[1]) if other else {}
            open_ranks[measure] = open_ranks[by] | _with_open_results(group, other)
        ranks = {m: ranks[m] for m in ("seconds", "steps", "examples") if m in ranks}
    if named and "examples" in ranks:
        notes.append(
            f"The logs of {some(named, 3)} have no batch sizes, so they were given those "
            "of the published submissions with the same names."
        )
    overlaps = ties.by_workload(times, group.scored)
    if not any(comparison.objective for comparison in group.comparisons.values()):
        notes += caveats.about_ties(times, peers, overlaps)
    notes += of_marks(warns=False)
    if shared_departures:
        notes.append(f"Every submission departs from the rules: {'; '.join(shared_departures)}.")
    return Scoreboard(
        group=group,
        method=method,
        by=by,
        reference=reference,
        entrants=entrants,
        ranks=ranks,
        overlaps=overlaps,
        left_out=left_out,
        shared_departures=shared_departures,
        warnings=list(map(printable, warnings)),
        notes=list(map(printable, notes)),
        ahead=ahead,
        outlooks=outlooks,
        open_ranks=open_ranks,
    )


def _read(root: Path | None, options: ScoreOptions) -> Group:
    if not options.against:
        if root is None:
            raise UsageError(
                "No results folder is given. Name one, or see the published results with "
                "--against leaderboard."
            )
        return read_group(root, options)
    # A sweep may not have written anything yet.
    if root and not (root.is_dir() and all(map(_is_no_result, root.iterdir()))):
        return _read_against(root, options)
    if (options.benchmark or "1.0", options.ruleset or "self") != ("1.0", "self"):
        raise UsageError(
            "The published results are self-tuning, in version 1.0. Leave out --benchmark and "
            "--ruleset."
        )
    return leaderboard.published_group(options.workloads or (), options.submissions or ())


def _is_no_result(path: Path) -> bool:
    return path.name.startswith(".") or path.name == REPORT_NAME


def _read_against(root: Path, options: ScoreOptions) -> Group:
    """Read the folder and add the leaderboard; `--submissions` may name published ones too."""
    asked = options.submissions or ()
    own = {place.submission for place in list_results(root).trials} if asked else set()
    published = [
        name for name in asked if name not in own and name in leaderboard.published_names()
    ]
    rest = tuple(name for name in asked if name not in published)
    group = read_group(root, options.model_copy(update={"submissions": rest}))
    leaderboard.add_published(group, published)
    return group


def _choose_measure(group: Group, options: ScoreOptions) -> tuple[Measure, list[str]]:
    """Return the measure to rank by, and who cannot be ranked by seconds among the published."""
    unlike = clocks.unlike_published(group) if options.against else []
    if not unlike or options.allow_mixed:
        return options.by or "seconds", unlike
    why = f"{some(unlike)} did not run in benchmark seconds: {_UNLIKE_PUBLISHED}"
    if options.by == "seconds":
        raise UsageError(f"{why}, or give --by examples; --allow-mixed ranks them all the same.")
    group.warnings.append(f"Ranked by {options.by or 'examples'}, and not by seconds, since {why}.")
    return options.by or "examples", unlike


def _other_times(
    group: Group, options: ScoreOptions, by: Measure, unlike: list[str], notes: list[str]
) -> dict[Measure, Times]:
    """Return the results in seconds and in examples, each of those whose figures allow it."""
    found = {}
    measures: tuple[Measure, ...] = ("seconds", "examples")
    for measure in (measure for measure in measures if measure != by):
        times = group_times(group, options.method, options.studies, measure)
        if left_out := sorted({trial.submission for trial in group.trials} - times.keys()):
            notes.append(caveats.about_left_out(left_out, measure))
        if measure == "seconds" and not options.allow_mixed:
            times = {name: got for name, got in times.items() if name not in unlike}
        found[measure] = times
    return found


def _with_open_results(group: Group, times: Times) -> set[str]:
    """Return those with a result that is a bound; pruning settles only the seconds."""
    scored = (
        (name, got) for name, own in times.items() for w, got in own.items() if w in group.scored
    )
    return {name for name, got in scored if got.least is not None and not got.published}


def _rate(
    group: Group, times: Times, method: Method
) -> tuple[dict[str, dict[str, float]], dict[str, float]]:
    costs_SW = profiles.cost_matrix(times, [*group.scored, *group.held_out])
    ratios_SW = profiles.ratios(costs_SW, group.scored, group.held_out)
    ratios = [dict(zip(group.scored, row, strict=True)) for row in ratios_SW.tolist()]
    scores = profiles.scores(ratios_SW, method).tolist()
    return dict(zip(times, ratios, strict=True)), dict(zip(times, scores, strict=True))
