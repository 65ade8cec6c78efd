"""Which trial of a sweep over several workloads to start next."""

import math
from collections import defaultdict
from collections.abc import Iterable

from algoray.runner.records.result import Result
from algoray.trials.sweep.pruning import PlannedTrial, Pruner


class Chooser:
    """A `Pruner` for each workload, behind the same methods.

    Trials that run side by side cannot prune each other, so a free place goes to the workload with
    the fewest running trials. Among those it goes to the one with the most work waiting, so that
    no long workload is left to run alone, or all at once, at the end.

    >>> short, long = PlannedTrial(0, 1, 10.0, workload="a"), PlannedTrial(0, 1, 99.0, workload="b")
    >>> Chooser([short, long]).next_trial() == long
    True
    """

    def __init__(self, trials: Iterable[PlannedTrial]) -> None:
        self._waiting: dict[str, set[PlannedTrial]] = defaultdict(set)
        for trial in trials:
            self._waiting[trial.workload].add(trial)
        self._pruners = {name: Pruner(members) for name, members in self._waiting.items()}
        self._running: dict[str, set[PlannedTrial]] = {name: set() for name in self._pruners}
        self._next: dict[str, PlannedTrial | None] = {}

    def running(self, trial: PlannedTrial, clock_s: float = 0.0) -> None:
        """Note that a trial has started, and cannot reach the target before `clock_s`."""
        self._taken(trial).running(trial, clock_s)
        self._running[trial.workload].add(trial)

    def finished(self, trial: PlannedTrial, time_s: float | None) -> None:
        """Note a trial's time to target, or None if it missed, diverged or was given up."""
        self._taken(trial).finished(trial, time_s)

    def pruned(self, trial: PlannedTrial) -> None:
        """Note that a trial was stopped at its bound, or skipped."""
        self._taken(trial).pruned(trial)

    def failed(self, trial: PlannedTrial) -> None:
        """Note a crash, which frees the trial's place and bounds nothing."""
        self._taken(trial).failed(trial)

    def bound_s(self, trial: PlannedTrial) -> float:
        """Return the clock past which the trial cannot change its workload's time."""
        return self._pruners[trial.workload].bound_s(trial)

    def next_trial(self) -> PlannedTrial | None:
        """Return the waiting trial to take next, or None; if its bound is 0, mark it pruned."""
        return min(self.heads(), key=self._priority, default=None)

    def heads(self) -> list[PlannedTrial]:
        """Return the next trial of each workload that has one waiting."""
        for name in self._pruners.keys() - self._next.keys():
            self._next[name] = self._pruners[name].next_trial()
        return [trial for name in self._pruners if (trial := self._next[name])]

    def _priority(self, trial: PlannedTrial) -> tuple[float, ...]:
        bound_s = self.bound_s(trial)
        waiting_s = bound_s * len(self._waiting[trial.workload])
        return bound_s > 0, len(self._running[trial.workload]), -waiting_s

    def _taken(self, trial: PlannedTrial) -> Pruner:
        self._waiting[trial.workload].discard(trial)
        self._running[trial.workload].discard(trial)
        self._next.pop(trial.workload, None)
        return self._pruners[trial.workload]


class InOrder:
    """Takes each study's trials as they were added, and prunes none."""

    def __init__(self, trials: Iterable[PlannedTrial]) -> None:
        self._waiting = dict.fromkeys(trials)

    def add(self, trial: PlannedTrial) -> None:
        self._waiting[trial] = None

    def running(self, trial: PlannedTrial, clock_s: float = 0.0) -> None:
        self._waiting.pop(trial, None)

    def finished(self, trial: PlannedTrial, time_s: float | None) -> None:
        self._waiting.pop(trial, None)

    def pruned(self, trial: PlannedTrial) -> None:
        self._waiting.pop(trial, None)

    def failed(self, trial: PlannedTrial) -> None:
        self._waiting.pop(trial, None)

    def bound_s(self, trial: PlannedTrial) -> float:
        return math.inf

    def next_trial(self) -> PlannedTrial | None:
        # Entrants take turns on each seed, so that a drift in the machine's pace falls on all.
        return min(self._waiting, key=lambda trial: trial.study, default=None)


def take_result(chooser: Chooser | InOrder, trial: PlannedTrial, result: Result) -> None:
    if result.status == "failed" and result.time_to_target_s is None:
        chooser.failed(trial)
    elif result.ended_by in ("pruned", "scheduler") and result.time_to_target_s is None:
        chooser.pruned(trial)
    else:
        chooser.finished(trial, result.time_to_target_s)
