"""Speedups over a reference, which are bounds wherever a cost is not known exactly."""

import math
import statistics
from dataclasses import dataclass

from algoray.scoring.rank.group import Group
from algoray.scoring.rank.times import Times, WorkloadTime
from algoray.scoring.versions import Measure

_LEAST_COST = 1e-9


@dataclass(frozen=True)
class Speedup:
    """The geometric mean over workloads of the reference's cost over a submission's.

    It lies between `low` and `high`, which are 0 and infinity where nothing is known. It is over
    those of the `scored` workloads on which either has a time, since two misses have no ratio.
    `official` is the reciprocal as the official tool gives it, which puts a figure to each miss.
    """

    low: float
    high: float
    official: float = 1.0
    workloads: int = 1
    scored: int = 1

    @property
    def exact(self) -> float | None:
        """The speedup, if it rests on a final time of both for every workload."""
        return self.low if self.low == self.high and self.workloads == self.scored else None


def speedups(group: Group, times: Times, reference: str, by: Measure) -> dict[str, Speedup]:
    """Return each submission's speedup over the reference."""
    official, scored = _official_means(group, times, by), len(group.scored)
    found = {}
    for name, results in times.items():
        pairs = [(_range(times[reference].get(w)), _range(results.get(w))) for w in group.scored]
        pairs = [(theirs, own) for theirs, own in pairs if min(theirs[1], own[1]) < math.inf]
        low = _mean([theirs[0] / own[1] for theirs, own in pairs])
        inverse = _mean([own[0] / theirs[1] for theirs, own in pairs])
        exact = pairs and all(least == most for pair in pairs for least, most in pair)
        high = low if exact else 1 / inverse if inverse else math.inf
        found[name] = Speedup(low, high, official[name] / official[reference], len(pairs), scored)
    return found | {reference: Speedup(1.0, 1.0)}


def _range(result: WorkloadTime | None) -> tuple[float, float]:
    """Return the least and the most that the target can cost."""
    if result is None:
        return 0.0, math.inf
    most = max(result.cost, _LEAST_COST)
    return most if result.median and result.least is None else result.at_least, most


def _mean(ratios: list[float]) -> float:
    return statistics.geometric_mean(ratios) if ratios and all(ratios) else 0.0


def _official_means(group: Group, times: Times, by: Measure) -> dict[str, float]:
    """Follow the official tool, in which a miss costs the budget and one second.

    Steps and examples have no budget, so there a miss costs one more than any trial spent.
    """
    most = dict.fromkeys(group.scored, 0.0)
    for trial in (trial for trial in group.trials if trial.workload in most):
        spent = (trial.measured(point, by) for point in (trial.ran, trial.hit or trial.ran))
        most[trial.workload] = max(most[trial.workload], *spent)

    def cost(results: dict[str, WorkloadTime], workload: str) -> float:
        if workload in results and results[workload].cost < math.inf:
            return max(results[workload].cost, _LEAST_COST)
        if by != "seconds":
            return most[workload] + 1
        # The published runs keep their self-tuning budget beside a user's external tuning.
        published = next(iter(results.values())).published
        budget_s = group.version.budget_s(workload, "self") if published else None
        return (budget_s or group.budget_s(workload)) + 1

    return {
        name: statistics.geometric_mean(cost(results, workload) for workload in group.scored)
        for name, results in times.items()
    }
