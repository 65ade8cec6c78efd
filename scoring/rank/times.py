"""From trials to one result per workload."""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from algoray.runner.records.conditions import Standing
from algoray.scoring.rank.group import Group
from algoray.scoring.rank.seeds import Seeds, as_studies, over_seeds
from algoray.scoring.read.trial import Trial
from algoray.scoring.rules import median_places, median_study, study_times, trial_time_s
from algoray.scoring.versions import Measure, Method


@dataclass(frozen=True)
class WorkloadTime:
    """A submission's result in one comparison. Costs are in the measure that is scored."""

    # Infinity where there is no time, or none yet.
    cost: float
    # The cost at the evaluation before, after which the target was crossed.
    lower: float
    # The least that the cost could become if every trial ran to its end, or None if it is exact.
    least: float | None
    # The target costs no less than this, however the trials that missed had gone on.
    at_least: float
    # Those of the trials that set the cost, of which `median` is the slower.
    time_s: float
    steps: float | None
    examples: float | None
    study_costs: dict[str, float]
    study_times_s: dict[str, float]
    # The studies that were not run, and count as misses.
    absent: int
    median: Trial | None
    best: Trial | None
    winners: tuple[Trial, ...]
    trials: tuple[Trial, ...]
    # The trials that make up the cost, each with its study.
    counted: Mapping[Trial, str]
    # The trials that can be run on, and may then lower the cost.
    unsettled: tuple[Trial, ...]
    # The studies whose own costs are not exact; pruning keeps only their median.
    open_studies: frozenset[str]

    @property
    def published(self) -> bool:
        return self.trials[0].status == "published"

    @property
    def pruned(self) -> bool:
        return any(trial.status == "pruned" for trial in self.trials)

    @property
    def void(self) -> bool:
        return not self.counted

    @property
    def missed(self) -> bool:
        """Whether it is certain that there is no time."""
        return self.cost == math.inf and self.least is None and not self.void

    @property
    def sample(self) -> list[float]:
        """Return the costs that the median was taken over."""
        return [*self.study_costs.values(), *[math.inf] * self.absent]

    @functools.cached_property
    def seeds(self) -> Seeds | None:
        return over_seeds(self.trials)


Times = dict[str, dict[str, WorkloadTime]]


def counted_s(trial: Trial, method: Method) -> float:
    """Return a trial's time; only the written rules hold it to its budget."""
    return trial_time_s(trial.time_s, trial.budget_s if method == "rules" else None)


def cost(trial: Trial, method: Method, by: Measure) -> float:
    """Return what a trial spent to reach the target: infinity if it did not, NaN if unknown."""
    if counted_s(trial, method) == math.inf:
        return math.inf
    return trial.measured(trial.hit, by)


def is_open(trial: Trial) -> bool:
    """Say whether a trial without a time might get one, if it were run on or again."""
    if trial.reached or trial.standing is Standing.COMPLETE:
        return False
    if trial.standing is Standing.UNFINISHED or trial.out_of_time:
        return True
    return trial.ran.seconds < (trial.budget_s or math.inf)


def known_spent(trial: Trial, by: Measure) -> float:
    """Return what a trial is known to have spent without reaching the target."""
    if trial.standing is Standing.UNFINISHED:
        return 0.0  # It may have to start again from its first step.
    return max(0.0, trial.measured(trial.ran, by))  # `max` keeps its first argument beside a NaN.


def workload_time(
    trials: Sequence[Trial], method: Method, studies: int = 0, by: Measure = "seconds"
) -> WorkloadTime:
    """Return the median study; under the rules, studies short of `studies` are misses."""
    every_cost = {trial: cost(trial, method, by) for trial in trials}
    counted = as_studies(trials, every_cost.__getitem__)
    costs = {trial: every_cost[trial] for trial in counted}
    by_count = method == "published" and by == "seconds"
    members = defaultdict(list)
    for trial, study in counted.items():
        members[study].append(trial)
    winners = {
        study: min(own, key=lambda trial: (trial.evaluations if by_count else 0, costs[trial]))
        for study, own in sorted(members.items())
    }
    absent = max(studies - len(winners), 0) if method == "rules" else 0

    def by_study(each: dict[Trial, float]) -> dict[str, float]:
        return study_times((counted[trial], value) for trial, value in each.items())

    def median_of(each: dict[Trial, float], if_absent: float = math.inf) -> float:
        return median_study([*by_study(each).values(), *[if_absent] * absent] or [if_absent])

    total = median_of({trial: costs[trial] for trial in winners.values()})
    time_s, steps, examples, median = math.inf, math.nan, math.nan, None
    if total < math.inf:
        ordered = sorted(winners.values(), key=costs.__getitem__)
        middle = [ordered[place] for place in median_places(len(winners) + absent)]
        time_s, steps, examples = (
            median_study(cost(trial, method, measure) for trial in middle)
            for measure in ("seconds", "steps", "examples")
        )
        median = middle[1]

    fastest, ceilings = median_of(costs), by_study(costs)
    floors = costs | {trial: known_spent(trial, by) for trial in counted if is_open(trial)}
    least = median_of(floors)
    # Nothing runs on a trial that a sweep has given up.
    reachable = floors | {trial: costs[trial] for trial in counted if trial.stopped_early}
    unsettled = []
    if median_of(reachable) < fastest:
        unsettled = [t for t in counted if reachable[t] < min(ceilings[counted[t]], fastest)]
    hits = [trial for trial in counted if costs[trial] < math.inf]
    lower_bounds = costs | {trial: max(0.0, trial.measured(trial.before, by)) for trial in hits}
    known = {trial: known_spent(trial, by) for trial in counted} | {t: costs[t] for t in hits}
    return WorkloadTime(
        cost=total,
        lower=median_of(lower_bounds),
        least=least if least < fastest else None,
        at_least=median_of(known, if_absent=0.0),
        time_s=time_s,
        steps=steps if math.isfinite(steps) else None,
        examples=examples if math.isfinite(examples) else None,
        study_costs={study: costs[trial] for study, trial in winners.items()},
        study_times_s={study: counted_s(trial, method) for study, trial in winners.items()},
        absent=absent,
        median=median,
        best=min(hits, key=costs.__getitem__, default=None),
        winners=tuple(winners.values()),
        trials=tuple(trials),
        counted=counted,
        unsettled=tuple(unsettled),
        open_studies=frozenset(s for s, floor in by_study(floors).items() if floor < ceilings[s]),
    )


def group_times(
    group: Group, method: Method, studies: int | None = None, by: Measure = "seconds"
) -> Times:
    """Return submission to comparison to result, for all that was run.

    A submission is left out if the cost of a scored success is unknown in this measure.
    """
    members: dict[str, dict[str, list[Trial]]] = defaultdict(lambda: defaultdict(list))
    for trial in group.trials:
        members[trial.submission][trial.workload].append(trial)
    ranked = {*group.scored, *group.held_out}
    times = {}
    for submission, by_workload in sorted(members.items()):
        unknown = {
            workload
            for workload, trials in by_workload.items()
            if any(math.isnan(cost(trial, method, by)) for trial in trials)
        }
        if unknown & ranked or unknown == by_workload.keys():
            continue
        times[submission] = {
            workload: workload_time(trials, method, _expected(group, trials, studies), by)
            for workload, trials in sorted(by_workload.items())
            if workload not in unknown
        }
    return times


def _expected(group: Group, trials: list[Trial], studies: int | None) -> int:
    planned = None if trials[0].status == "published" else studies
    return expected_studies(group, trials[0].workload, planned)


def expected_studies(group: Group, workload: str, studies: int | None) -> int:
    """Return how many studies a workload should have; the rules set none outside the benchmark."""
    return studies or (group.version.studies if group.is_ruled(workload) else 0)
