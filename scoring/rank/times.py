"""From trials to one result per workload."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from algoray.scoring.rank.group import Group
from algoray.scoring.read.trial import PENDING, Trial
from algoray.scoring.rules import median_places, median_study, study_times, trial_time_s
from algoray.scoring.versions import Measure, Method


@dataclass(frozen=True)
class WorkloadTime:
    """A submission's result on one workload; a miss is infinity.

    `cost` is in the measure that is scored, and the target was crossed after `lower`. `time_s`,
    `steps` and `examples` are those of the trials that set the cost, of which `median` is the
    slower; `best` is the fastest of all and `winners` those of the studies. `absent` studies
    were counted as misses. `unsettled` holds the trials that may still lower the cost, and is
    empty once that is final.
    """

    cost: float
    lower: float
    time_s: float
    steps: float | None
    examples: float | None
    study_costs: dict[str, float]
    study_times_s: dict[str, float]
    absent: int
    median: Trial | None
    best: Trial | None
    winners: tuple[Trial, ...]
    trials: tuple[Trial, ...]
    unsettled: tuple[Trial, ...]

    @property
    def pruned(self) -> bool:
        return any(trial.status == "pruned" for trial in self.trials)

    @property
    def pending(self) -> bool:
        """Whether there is no time yet, and trials that have not had their chance may bring one."""
        return self.cost == math.inf and any(t.status != "failed" for t in self.unsettled)

    @property
    def sample(self) -> list[float]:
        """Return the costs that the median was taken over."""
        return [*self.study_costs.values(), *[math.inf] * self.absent]


Times = dict[str, dict[str, WorkloadTime]]


def counted_s(trial: Trial, method: Method) -> float:
    """Return a trial's time; only the written rules hold it to its budget."""
    return trial_time_s(trial.time_s, trial.budget_s if method == "rules" else None)


def cost(trial: Trial, method: Method, by: Measure) -> float:
    """Return what a trial spent to reach the target: infinity for a miss, NaN if it is unknown."""
    if counted_s(trial, method) == math.inf:
        return math.inf
    return trial.measured((trial.time_s, trial.steps), by)


def _floor(trial: Trial, method: Method, by: Measure) -> float:
    """Return the least cost that a trial might still get, if it were run on or again."""
    if trial.reached or trial.stopped_early or trial.status not in (*PENDING, "failed", "pruned"):
        return cost(trial, method, by)
    if trial.status != "pruned":
        return 0.0  # It may have to start again from its first step.
    if trial.ran[0] >= (trial.budget_s or math.inf):
        return math.inf
    return max(0.0, trial.measured(trial.ran, by))


def workload_time(
    trials: Sequence[Trial], method: Method, studies: int = 0, by: Measure = "seconds"
) -> WorkloadTime:
    """Return the median study; under the rules, studies short of `studies` are misses."""
    costs = {trial: cost(trial, method, by) for trial in trials}

    def rank(trial: Trial) -> tuple[float, float]:
        by_count = method == "published" and by == "seconds"
        return (trial.evaluations if by_count else 0, costs[trial])

    by_study = defaultdict(list)
    for trial in trials:
        by_study[trial.study].append(trial)
    winners = {study: min(members, key=rank) for study, members in sorted(by_study.items())}
    absent = [math.inf] * (studies - len(winners) if method == "rules" else 0)

    def median_of(each: dict[Trial, float]) -> float:
        return median_study([*study_times((t.study, x) for t, x in each.items()).values(), *absent])

    total = median_of({trial: costs[trial] for trial in winners.values()})
    time_s, steps, examples, median = math.inf, math.nan, math.nan, None
    if total < math.inf:
        ordered = sorted(winners.values(), key=costs.__getitem__)
        middle = [ordered[place] for place in median_places(len(winners) + len(absent))]
        time_s, steps, examples = (
            median_study(cost(trial, method, measure) for trial in middle)
            for measure in ("seconds", "steps", "examples")
        )
        median = middle[1]
    floors = {trial: _floor(trial, method, by) for trial in trials}
    ceilings, fastest = study_times((t.study, x) for t, x in costs.items()), median_of(costs)
    settled = median_of(floors) == fastest
    best = min(trials, key=costs.__getitem__)
    return WorkloadTime(
        cost=total,
        lower=median_of(
            {t: max(0.0, t.measured(t.before, by)) if x < math.inf else x for t, x in costs.items()}
        ),
        time_s=time_s,
        steps=steps if math.isfinite(steps) else None,
        examples=examples if math.isfinite(examples) else None,
        study_costs={study: costs[trial] for study, trial in winners.items()},
        study_times_s={study: counted_s(trial, method) for study, trial in winners.items()},
        absent=len(absent),
        median=median,
        best=best if costs[best] < math.inf else None,
        winners=tuple(winners.values()),
        trials=tuple(trials),
        unsettled=tuple(
            t for t in trials if not settled and floors[t] < min(ceilings[t.study], fastest)
        ),
    )


def group_times(
    group: Group, method: Method, studies: int | None = None, by: Measure = "seconds"
) -> Times:
    """Return submission to workload to result, for every workload that was run.

    A submission is left out if the cost of one of its successes is unknown in this measure.
    """
    members: dict[str, dict[str, list[Trial]]] = defaultdict(lambda: defaultdict(list))
    unknown = {trial.submission for trial in group.trials if math.isnan(cost(trial, method, by))}
    for trial in group.trials:
        if trial.submission not in unknown:
            members[trial.submission][trial.workload].append(trial)

    def time_of(workload: str, trials: list[Trial]) -> WorkloadTime:
        planned = None if trials[0].status == "published" else studies
        return workload_time(trials, method, expected_studies(group, workload, planned), by)

    return {
        submission: {
            workload: time_of(workload, trials) for workload, trials in sorted(by_workload.items())
        }
        for submission, by_workload in sorted(members.items())
    }


def expected_studies(group: Group, workload: str, studies: int | None) -> int:
    """Return how many studies a workload should have; the rules set none outside the benchmark."""
    ruled = not group.development and workload in (*group.scored, *group.held_out)
    return studies or (group.version.studies if ruled else 0)
