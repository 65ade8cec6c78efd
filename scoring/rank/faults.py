"""Telling from step times which results describe a machine, and not an algorithm."""

import math
import statistics
from collections import defaultdict

from algoray.scoring.rank import leaderboard
from algoray.scoring.rank.times import Times, WorkloadTime
from algoray.scoring.versions import Version

# A costly optimizer is slow on every workload, and a faulty machine only on some.
_TIMES_OFFICIAL, _TIMES_OWN = 1.75, 1.5
_FEWEST_WITNESSES = 2


def step_s(result: WorkloadTime) -> float:
    """Return the seconds that a step of the trials took; NaN if they count no steps."""
    if result.published:
        return leaderboard.step_s(result.trials[0])
    paces = [trial.ran.seconds / trial.ran.steps for trial in result.trials if trial.ran.steps > 1]
    return statistics.median(paces) if paces else math.nan


def official_framework(results: dict[str, WorkloadTime]) -> str | None:
    """Return the framework in which the official runner ran a submission; None if algoray did."""
    trials = [trial for result in results.values() for trial in result.trials]
    if any(trial.status for trial in trials):
        return None
    return statistics.mode(trial.framework for trial in trials)


def on_another_machine(
    known: Times, version: Version, official_in: str | None = None
) -> set[tuple[str, str]]:
    """Return the pairs of submission and workload whose machine a new submission does not share.

    Those are the ones that ran far too slowly. But where most of a framework's submissions did, the
    fault is the official runner's, and one that it runs in `official_in` will have it too.
    """
    slow = {(name, each) for name, own in known.items() for each in _slow(own, version)}
    by_framework = defaultdict(set)
    for name, results in known.items():
        for workload, result in results.items():
            by_framework[result.trials[0].framework, workload].add((name, workload))
    found = slow.copy() if official_in is None else set()
    for (framework, workload), cells in by_framework.items():
        witnesses = len(cells & slow)
        if witnesses < _FEWEST_WITNESSES or 2 * witnesses <= len(cells):
            continue
        if framework == official_in:
            found |= {(name, workload) for name in known} - cells
        else:
            found |= cells
    return found


def _slow(results: dict[str, WorkloadTime], version: Version) -> list[str]:
    paces = {}
    for workload, result in results.items():
        budget_s, steps = version.budget_s(workload, "external"), version.step_hint(workload)
        if budget_s and steps and (seconds := step_s(result)) > 0:
            paces[workload] = seconds / (budget_s / steps)
    slowest = max(_TIMES_OFFICIAL, _TIMES_OWN * statistics.median(paces.values() or [0.0]))
    return [workload for workload, pace in paces.items() if pace > slowest]
