"""From trials to one time per workload."""

import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

from algoray.scoring.group import Group
from algoray.scoring.records import Trial
from algoray.scoring.versions import Method


@dataclass(frozen=True)
class WorkloadTime:
    """A submission's result on one workload; a miss is infinity.

    `median` is the trial that set the time (for an even count, the slower of the two) and `best`
    the fastest of all; `steps` go with the time. `absent` studies were counted as misses.
    """

    time_s: float
    steps: float | None
    study_times_s: dict[str, float]
    absent: int
    median: Trial | None
    best: Trial | None
    trials: tuple[Trial, ...]

    @property
    def pruned(self) -> bool:
        return any(trial.status == "pruned" for trial in self.trials)

    @property
    def sample_s(self) -> list[float]:
        """Return the times that the median was taken over."""
        return [*self.study_times_s.values(), *[math.inf] * self.absent]


Times = dict[str, dict[str, WorkloadTime]]


def counted_s(trial: Trial, method: Method) -> float:
    """Return a trial's time; only the written rules hold it to its budget."""
    late = method == "rules" and trial.time_s > (trial.budget_s or math.inf)
    return math.inf if late else trial.time_s


def workload_time(trials: list[Trial], method: Method, studies: int = 0) -> WorkloadTime:
    """Return the median study; under the rules, studies short of `studies` are misses."""

    def seconds(trial: Trial) -> float:
        return counted_s(trial, method)

    def rank(trial: Trial) -> tuple[float, float]:
        return (trial.evaluations if method == "published" else 0, seconds(trial))

    by_study = defaultdict(list)
    for trial in trials:
        by_study[trial.study].append(trial)
    winners = {study: min(members, key=rank) for study, members in sorted(by_study.items())}
    absent = max(studies - len(winners), 0) if method == "rules" else 0
    study_times_s = {study: seconds(trial) for study, trial in winners.items()}
    time_s = statistics.median([*study_times_s.values(), *[math.inf] * absent])
    steps, median = math.nan, None
    if time_s < math.inf:
        ordered, count = sorted(winners.values(), key=seconds), len(winners) + absent
        median = ordered[count // 2]
        steps = (ordered[(count - 1) // 2].steps + median.steps) / 2
    best = min(trials, key=seconds)
    return WorkloadTime(
        time_s=time_s,
        steps=steps if math.isfinite(steps) else None,
        study_times_s=study_times_s,
        absent=absent,
        median=median,
        best=best if seconds(best) < math.inf else None,
        trials=tuple(trials),
    )


def group_times(group: Group, method: Method, studies: int | None = None) -> Times:
    """Return submission to workload to result, for every workload that was run."""
    members: dict[str, dict[str, list[Trial]]] = defaultdict(lambda: defaultdict(list))
    for trial in group.trials:
        members[trial.submission][trial.workload].append(trial)

    def time_of(workload: str, trials: list[Trial]) -> WorkloadTime:
        planned = None if trials[0].status == "published" else studies
        return workload_time(trials, method, expected_studies(group, workload, planned))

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
