"""Which trials of a workload can still change its time, and which to start next.

A study's time is its fastest trial and the workload's is the median study. Each study's time lies
between a floor (the least time that one of its trials might still get) and a ceiling (its best
time so far). Floors only rise and ceilings only fall, so a bound never loosens: acting on a stale
one, or on several at once, is safe.
"""

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class PlannedTrial:
    """One trial of a workload; equal `point`s mean the same hyperparameters."""

    study: int
    trial: int
    budget_s: float
    point: Hashable = None


class Pruner:
    """What is known of one workload's trials, and what follows from it.

    After a restart, make a new one and tell it the outcomes on disk, in any order.

    >>> first, second, third = (PlannedTrial(study, 1, budget_s=100.0) for study in range(3))
    >>> pruner = Pruner([first, second, third])
    >>> pruner.finished(first, 40.0)
    >>> pruner.finished(second, 60.0)
    >>> pruner.bound_s(third)
    60.0
    """

    def __init__(self, trials: Iterable[PlannedTrial]) -> None:
        self._waiting = dict.fromkeys(trials)
        self._floor_s = dict.fromkeys(self._waiting, 0.0)
        self._time_s: dict[PlannedTrial, float] = {}
        self._studies: dict[int, list[PlannedTrial]] = {}
        for trial in self._waiting:
            self._studies.setdefault(trial.study, []).append(trial)

    def running(self, trial: PlannedTrial, clock_s: float = 0.0) -> None:
        """Note that a trial has started, and cannot reach the target before `clock_s`.

        A trial that may restart from a checkpoint is only sure of that checkpoint's clock.
        """
        if trial not in self._time_s:
            self._waiting.pop(trial, None)
            self._floor_s[trial] = max(self._floor_s[trial], clock_s)

    def finished(self, trial: PlannedTrial, time_s: float | None) -> None:
        """Note a trial's time to target, or None if it missed or diverged."""
        counted_s = time_s if time_s is not None and time_s <= trial.budget_s else math.inf
        self._waiting.pop(trial, None)
        self._floor_s[trial] = self._time_s[trial] = counted_s

    def pruned(self, trial: PlannedTrial) -> None:
        """Note that a trial was stopped at its bound, or skipped."""
        self.finished(trial, None)

    def failed(self, trial: PlannedTrial) -> None:
        """Note a crash. It bounds nothing, because the trial may be run again and succeed."""
        self.running(trial)

    def bound_s(self, trial: PlannedTrial) -> float:
        """Return the clock past which the trial cannot change the workload's time.

        That is 0 if it need not run (on), and its budget if nothing tighter is known.
        """
        ceilings = {study: self._ceiling_s(study) for study in self._studies}
        floors = {
            study: min(self._floor_s[member] for member in members)
            for study, members in self._studies.items()
        }
        # The median reads these two places in the sorted study times; they differ for even counts.
        lower, upper = (len(floors) - 1) // 2, len(floors) // 2
        if sorted(floors.values())[upper] == math.inf:
            return 0.0
        other_floors = sorted(floor for study, floor in floors.items() if study != trial.study)
        if lower and ceilings[trial.study] <= other_floors[lower - 1]:
            return 0.0  # The study is sure to lie below the median, however much it improves.
        return min(trial.budget_s, ceilings[trial.study], sorted(ceilings.values())[upper])

    def next_trial(self) -> PlannedTrial | None:
        """Return the waiting trial to take next, or None; if its bound is 0, mark it pruned.

        It stays the answer until it is noted as running, finished or pruned.
        """
        return min(self._waiting, key=self._priority, default=None)

    def _ceiling_s(self, study: int) -> float:
        return min(self._time_s.get(trial, math.inf) for trial in self._studies[study])

    def _priority(self, trial: PlannedTrial) -> tuple[float, ...]:
        # A point that won elsewhere is the quickest way to a bound, and one that lost the slowest.
        elsewhere = [
            time_s
            for other, time_s in self._time_s.items()
            if trial.point is not None and other.point == trial.point
        ]
        best_s = min(elsewhere, default=math.inf)
        promise = 0 if best_s < self._ceiling_s(trial.study) else 1 + len(elsewhere)
        # Siblings that run side by side cannot bound each other from the start.
        busy = sum(
            member not in self._waiting and member not in self._time_s
            for member in self._studies[trial.study]
        )
        return (self.bound_s(trial) > 0, promise, busy, best_s, trial.study, trial.trial)
