"""The ranking of a results folder, and everything a reader must be told about it."""

import functools
import statistics
from dataclasses import dataclass

from algoray.scoring.rank import profiles
from algoray.scoring.rank.group import Group
from algoray.scoring.rank.marks import Mark, explained
from algoray.scoring.rank.outlook import Outlook, Outlooks
from algoray.scoring.rank.seeds import Seeds
from algoray.scoring.rank.speedups import Speedup
from algoray.scoring.rank.times import WorkloadTime
from algoray.scoring.read.layout import printable
from algoray.scoring.versions import Measure, Method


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

    def is_rank_open(self, row: Entrant, by: Measure) -> bool:
        """Say whether trials that have yet to run may change its rank in this measure."""
        return row.name in self.open_ranks[by]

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
