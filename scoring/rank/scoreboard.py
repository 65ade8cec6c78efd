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
from algoray.scoring.rank import caveats, leaderboard, mixing, profiles, ties
from algoray.scoring.rank.group import Group, read_group
from algoray.scoring.rank.seeds import Seeds, over_seeds
from algoray.scoring.rank.times import Times, WorkloadTime, group_times
from algoray.scoring.read.layout import list_results, printable
from algoray.scoring.versions import Measure, Method

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Standing:
    """One submission's row.

    `relative_time` is its geometric mean cost over the reference's, `peers` are those from which
    it cannot be told apart, and `unsound` says why a published result cannot be trusted.
    """

    name: str
    rank: int
    score: float
    interval: tuple[float, float] | None
    results: dict[str, WorkloadTime]
    ratios: dict[str, float]
    relative_time: float | None
    peers: list[str]
    unsound: dict[str, str]

    @functools.cached_property
    def seeds(self) -> dict[str, Seeds]:
        return {w: found for w, got in self.results.items() if (found := over_seeds(got.trials))}

    @property
    def departures(self) -> list[str]:
        trials = [trial for result in self.results.values() for trial in result.trials]
        return sorted({departure for trial in trials for departure in trial.departures})

    @property
    def pruned(self) -> list[str]:
        return [workload for workload, result in self.results.items() if result.pruned]

    @functools.cached_property
    def marks(self) -> list[str]:
        """Return the words that must stand beside the name."""
        trials = [trial for result in self.results.values() for trial in result.trials]
        marks = {
            "published": trials[0].status == "published",
            "not final": any(result.unsettled for result in self.results.values()),
            "pruned": any(t.status == "pruned" and not t.stopped_early for t in trials),
            "may be too low": any(trial.stopped_early for trial in trials),
            "shared card": any(trial.conditions.shared_card for trial in trials),
            "departures": bool(self.departures),
        }
        return [mark for mark, applies in marks.items() if applies]


@dataclass(frozen=True)
class Scoreboard:
    """A group's standings, best first. Warnings bear on the numbers; notes explain them.

    `ranks` holds the ranking in the measure `by`, and against the leaderboard in others too.
    `left_out` are the submissions whose cost in that measure is unknown.
    """

    group: Group
    method: Method
    by: Measure
    reference: str | None
    standings: list[Standing]
    ranks: dict[Measure, dict[str, int]]
    overlaps: dict[str, list[tuple[str, str]]]
    left_out: list[str]
    warnings: list[str]
    notes: list[str]

    @property
    def scores(self) -> dict[str, float]:
        return {row.name: row.score for row in self.standings}

    @property
    def own(self) -> list[Standing]:
        """Return the rows that come from the folder, not from the shipped leaderboard."""
        return [row for row in self.standings if "published" not in row.marks]

    @property
    def reached(self) -> bool:
        """Whether anybody has a time; without one, only the metrics tell submissions apart."""
        return any(got.median for row in self.standings for got in row.results.values())

    @property
    def workloads(self) -> list[str]:
        """Return the workloads that somebody ran: scored, held out, then the rest."""
        present = {workload for row in self.standings for workload in row.results}
        ordered = dict.fromkeys([*self.group.scored, *self.group.held_out, *sorted(present)])
        return [workload for workload in ordered if workload in present]

    @property
    def compared_by_metric(self) -> list[str]:
        """Return the workloads on which to show the best metric, since times do not say enough."""

        def shown(workload: str) -> bool:
            rows = [row for row in self.own if workload in row.results]
            ruled = not self.group.development and workload in self.group.scored
            if self.reached and (ruled or workload in self.group.held_out):
                return False
            return any(workload in row.seeds for row in rows)

        return list(filter(shown, self.workloads))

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

        def each(value: Callable[[WorkloadTime], Any]) -> dict[str, dict[str, Any]]:
            return {row.name: {w: value(got) for w, got in row.results.items()} for row in rows}

        def marked(value: Callable[[Standing], Any]) -> dict[str, Any]:
            return {row.name: found for row in rows if (found := value(row))}

        def metrics(row: Standing) -> dict[str, Any]:
            return {
                workload: {"mean": seeds.mean, "std": seeds.deviation}
                | {"trials": [trial.name for trial in seeds.trials]}
                for workload, seeds in row.seeds.items()
            }

        return {
            "format_version": FORMAT_VERSION,
            "benchmark": self.group.version.name,
            "ruleset": self.group.ruleset,
            "method": self.method,
            "by": self.by,
            "development": self.group.development,
            "workloads": list(self.group.scored),
            "scores": self.scores,
            "ranks": self.ranks,
            "intervals": {row.name: row.interval and list(row.interval) for row in rows},
            "times": each(lambda got: got.time_s if got.median else None),
            "steps": each(lambda got: got.steps),
            "examples": each(lambda got: got.examples),
            "lower_bounds": each(lambda got: got.lower if got.median else None),
            "study_times": each(lambda got: finite(got.study_times_s)),
            "best_metrics": marked(metrics),
            "ratios": {row.name: finite(row.ratios) for row in rows},
            "reference": self.reference,
            "speedups": marked(lambda row: row.relative_time and 1 / row.relative_time),
            "relative_times": marked(lambda row: row.relative_time),
            "cannot_be_told_apart": marked(lambda row: row.peers),
            "overlaps": {w: list(map(list, pairs)) for w, pairs in self.overlaps.items()},
            "not_final": marked(lambda row: [w for w, got in row.results.items() if got.unsettled]),
            "may_be_too_low": [row.name for row in rows if "may be too low" in row.marks],
            "published": [row.name for row in rows if "published" in row.marks],
            "unsound": marked(lambda row: row.unsound),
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


def score_folder(root: Path | str, **given: Any) -> Scoreboard:
    """Score every submission in a folder against the others, with the `ScoreOptions` given."""
    options = ScoreOptions.of(given)
    method, studies, reference = options.method, options.studies, options.reference
    group = (
        _read_against(Path(root), options) if options.against else read_group(Path(root), options)
    )
    named = leaderboard.fill_batch_sizes(group)
    by, unlike = _settle_measure(group, options)
    mixing.check_alike(group, by, options.allow_mixed)
    times = group_times(group, method, studies, by)
    left_out = sorted({trial.submission for trial in group.trials} - times.keys())
    if not times:
        raise UsageError(f"{caveats.about_left_out(left_out, by)} Score by another measure.")
    if reference is not None and reference not in times:
        raise unknown("reference submission", reference, times)
    ratios, scores = _rate(group, times, method)
    intervals = profiles.intervals(times, group.scored, group.held_out, method)
    relative = _relative_costs(group, times, reference, by) if reference else {}
    ranks = {by: profiles.ranks(scores)}
    peers = ties.by_score(group, times, method)
    standings = [
        Standing(
            name=name,
            rank=ranks[by][name],
            score=scores[name],
            interval=intervals[name],
            results=results,
            ratios=ratios[name],
            relative_time=relative.get(name),
            peers=peers[name],
            unsound={
                w: why for w, got in results.items() if (why := leaderboard.unsound(got.trials, by))
            },
        )
        for name, results in times.items()
    ]
    standings.sort(key=lambda row: row.rank)
    warnings = [*group.warnings, *caveats.about_files(group), *caveats.about_finality(times, by)]
    warnings += [caveats.about_left_out(left_out, by)] * bool(left_out)
    warnings += caveats.about_counts(group, times, method, studies)
    if method == "published":
        by_rules = group_times(group, "rules", studies, by)
        rule_scores = _rate(group, by_rules, "rules")[1]
        warnings += caveats.about_methods(times, by_rules, scores, rule_scores, by)
    notes = group.notes + caveats.about_group(group, times, by)
    if options.against:
        ranks = _other_ranks(group, options, by, unlike, notes) | ranks
        ranks = {m: ranks[m] for m in ("seconds", "steps", "examples") if m in ranks}
    if named and "examples" in ranks:
        notes.append(
            f"The logs of {caveats.some(named, 3)} have no batch sizes, so they were given those "
            "of the published submissions with the same names."
        )
    overlaps = ties.by_workload(times, group.scored)
    notes += caveats.about_ties(times, peers, overlaps)
    notes += caveats.about_unsound(why for row in standings for why in row.unsound.values())
    return Scoreboard(
        group=group,
        method=method,
        by=by,
        reference=reference,
        standings=standings,
        ranks=ranks,
        overlaps=overlaps,
        left_out=left_out,
        warnings=list(map(printable, warnings)),
        notes=list(map(printable, notes)),
    )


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


def _settle_measure(group: Group, options: ScoreOptions) -> tuple[Measure, list[str]]:
    """Return the measure to rank by, and who cannot be ranked by seconds among the published."""
    unlike = mixing.unlike_published(group) if options.against else []
    if options.against and (by_hand := mixing.scaled_by_hand(group)):
        group.warnings.append(
            f"{caveats.some(by_hand)} ran with a --time-scale that was given by hand. Such seconds "
            "compare with the published ones only if `algoray calibrate` gave that figure."
        )
    if not unlike:
        return options.by or "seconds", []
    why = (
        f"{caveats.some(unlike)} ran in raw seconds or on a shared card, and such seconds do not "
        "mean what the published ones do. Run with --time-scale auto to compare seconds"
    )
    if options.allow_mixed:
        group.warnings.append(f"Not comparable by seconds: {why}.")
        return options.by or "seconds", []
    if options.by == "seconds":
        raise UsageError(f"{why}, or give --by examples; --allow-mixed ranks them all the same.")
    group.warnings.append(f"Ranked by {options.by or 'examples'}, and not by seconds: {why}.")
    return options.by or "examples", unlike


def _other_ranks(
    group: Group, options: ScoreOptions, by: Measure, unlike: list[str], notes: list[str]
) -> dict[Measure, dict[str, int]]:
    """Return the ranks by seconds and by examples, each among those whose figures allow it."""
    ranks: dict[Measure, dict[str, int]] = {}
    measures: tuple[Measure, ...] = ("seconds", "examples")
    for measure in (measure for measure in measures if measure != by):
        times = group_times(group, options.method, options.studies, measure)
        if left_out := sorted({trial.submission for trial in group.trials} - times.keys()):
            notes.append(caveats.about_left_out(left_out, measure))
        if measure == "seconds":
            if mixed := set() if options.allow_mixed else mixing.clashing(group, unlike):
                notes.append(
                    f"Not ranked by seconds, as their clocks are unlike: "
                    f"{caveats.some(sorted(mixed))}. --by seconds says how."
                )
            times = {name: got for name, got in times.items() if name not in {*unlike, *mixed}}
        ranks[measure] = profiles.ranks(_rate(group, times, options.method)[1]) if times else {}
    return ranks


def _rate(
    group: Group, times: Times, method: Method
) -> tuple[dict[str, dict[str, float]], dict[str, float]]:
    costs_SW = profiles.cost_matrix(times, [*group.scored, *group.held_out])
    ratios_SW = profiles.ratios(costs_SW, group.scored, group.held_out)
    ratios = [dict(zip(group.scored, row, strict=True)) for row in ratios_SW.tolist()]
    scores = profiles.scores(ratios_SW, method).tolist()
    return dict(zip(times, ratios, strict=True)), dict(zip(times, scores, strict=True))


def _relative_costs(group: Group, times: Times, reference: str, by: Measure) -> dict[str, float]:
    """Follow the official tool, in which a miss costs the budget and one second.

    Steps and examples have no budget, so there a miss costs one more than any trial spent.
    """
    most = dict.fromkeys(group.scored, 0.0)
    for trial in (trial for trial in group.trials if trial.workload in most):
        spent = (trial.measured(point, by) for point in (trial.ran, (trial.time_s, trial.steps)))
        most[trial.workload] = max(most[trial.workload], *spent)

    def cost(results: dict[str, WorkloadTime], workload: str) -> float:
        if workload in results and results[workload].cost < math.inf:
            return max(results[workload].cost, 1e-9)
        if by != "seconds":
            return most[workload] + 1
        # The published runs keep their self-tuning budget beside a user's external tuning.
        published = next(iter(results.values())).trials[0].status == "published"
        budget_s = group.version.budget_s(workload, "self") if published else None
        return (budget_s or group.budget_s(workload)) + 1

    means = {
        name: statistics.geometric_mean(cost(results, workload) for workload in group.scored)
        for name, results in times.items()
    }
    return {name: mean / means[reference] for name, mean in means.items()}
