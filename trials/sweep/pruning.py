"""Which trials of a workload can still change its time, and which to start next.

A study's time is its fastest trial and the workload's is the median study. Each study's time lies
between a floor (the least time that one of its trials might still get) and a ceiling (its best
time so far). Floors only rise and ceilings only fall, so a bound never loosens: acting on a stale
one, or on several at once, is safe.

Arrays end in their axes: T trials, S studies, P points, W waiting trials.
"""

import math
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from algoray.scoring.rules import median_places, trial_time_s

_WAITING, _RUNNING, _FAILED, _ENDED = range(4)


@dataclass(frozen=True)
class PlannedTrial:
    """One trial of a workload; equal `point`s mean the same hyperparameters."""

    study: int
    trial: int
    budget_s: float
    point: Hashable = None
    workload: str = ""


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
        self._trials = sorted(trials, key=lambda trial: (trial.study, trial.trial))
        self._place = {trial: place for place, trial in enumerate(self._trials)}
        self._study_T = _numbered(trial.study for trial in self._trials)
        # A trial without a point shares it with no other.
        self._point_T = _numbered(t if t.point is None else t.point for t in self._trials)
        self._state_T = np.full(len(self._trials), _WAITING)
        self._floor_T = np.zeros(len(self._trials))
        studies, points = len(set(self._study_T)), len(set(self._point_T))
        self._first_S = np.searchsorted(self._study_T, np.arange(studies + 1))
        self._floor_S, self._ceiling_S = np.zeros(studies), np.full(studies, math.inf)
        self._busy_S = np.zeros(studies, int)
        self._best_P, self._tries_P = np.full(points, math.inf), np.zeros(points, int)
        self._bound_S: NDArray[np.float64] | None = None

    def running(self, trial: PlannedTrial, clock_s: float = 0.0) -> None:
        """Note that a trial has started, and cannot reach the target before `clock_s`.

        A trial that may restart from a checkpoint is only sure of that checkpoint's clock.
        """
        place = self._place[trial]
        if self._state_T[place] != _ENDED:
            self._note(place, _RUNNING, max(self._floor_T[place], clock_s))

    def finished(self, trial: PlannedTrial, time_s: float | None) -> None:
        """Note a trial's time to target, or None if it missed, diverged or was given up."""
        place, counted_s = self._place[trial], trial_time_s(time_s, trial.budget_s)
        study, point = self._study_T[place], self._point_T[place]
        self._ceiling_S[study] = min(self._ceiling_S[study], counted_s)
        self._best_P[point] = min(self._best_P[point], counted_s)
        self._tries_P[point] += 1
        self._note(place, _ENDED, counted_s)

    def pruned(self, trial: PlannedTrial) -> None:
        """Note that a trial was stopped at its bound, or skipped."""
        self.finished(trial, None)

    def failed(self, trial: PlannedTrial) -> None:
        """Note a crash. It bounds nothing, because the trial may be run again and succeed."""
        place = self._place[trial]
        if self._state_T[place] != _ENDED:
            self._note(place, _FAILED, self._floor_T[place])

    def bound_s(self, trial: PlannedTrial) -> float:
        """Return the clock past which the trial cannot change the workload's time.

        That is 0 if it need not run (on), and its budget if nothing tighter is known.
        """
        return min(trial.budget_s, float(self._bounds()[self._study_T[self._place[trial]]]))

    def next_trial(self) -> PlannedTrial | None:
        """Return the waiting trial to take next, or None; if its bound is 0, mark it pruned.

        It stays the answer until it is noted as running, finished or pruned.
        """
        places_W = np.flatnonzero(self._state_T == _WAITING)
        if not len(places_W):
            return None
        study_W, point_W = self._study_T[places_W], self._point_T[places_W]
        # A point that won elsewhere is the quickest way to a bound, and one that lost the slowest.
        best_W = self._best_P[point_W]
        promise_W = np.where(best_W < self._ceiling_S[study_W], 0, 1 + self._tries_P[point_W])
        # Siblings that run side by side cannot bound each other from the start.
        busy_W = self._busy_S[study_W]
        first = np.arange(len(places_W))
        for key_W in (self._bounds()[study_W] > 0, promise_W, busy_W, best_W):
            first = first[(keys := key_W[first]) == keys.min()]
        return self._trials[int(places_W[first[0]])]

    def _note(self, place: int, state: int, floor_s: float) -> None:
        study = self._study_T[place]
        self._busy_S[study] += (state == _RUNNING) - int(self._state_T[place] == _RUNNING)
        self._state_T[place], self._floor_T[place] = state, floor_s
        self._floor_S[study] = self._floor_T[self._first_S[study] : self._first_S[study + 1]].min()
        self._bound_S = None

    def _bounds(self) -> NDArray[np.float64]:
        if self._bound_S is None:
            floors, ceilings = np.sort(self._floor_S), np.sort(self._ceiling_S)
            lower, upper = median_places(len(floors))
            self._bound_S = np.minimum(self._ceiling_S, ceilings[upper])
            if floors[lower] + floors[upper] == ceilings[lower] + ceilings[upper]:
                self._bound_S[:] = 0.0  # The median is settled.
            elif lower:
                # A study that is sure to lie below the median need not improve.
                others_S = np.where(self._floor_S > floors[lower - 1], *floors[[lower - 1, lower]])
                self._bound_S[self._ceiling_S <= others_S] = 0.0
        return self._bound_S


def still_pruned(
    trials: Iterable[PlannedTrial],
    finished: Mapping[PlannedTrial, float | None],
    pruned_at_s: Mapping[PlannedTrial, float],
) -> set[PlannedTrial]:
    """Return the pruned trials of a workload that still cannot change its time.

    Only real outcomes count: the times of `finished` trials (None for a miss), and the clock up to
    which each pruned trial really ran. The other pruned trials must run on.

    >>> trials = [PlannedTrial(study, 1, budget_s=100.0) for study in range(3)]
    >>> len(still_pruned(trials, {trials[0]: None, trials[1]: None}, {trials[2]: 0.0}))
    1
    >>> len(still_pruned(trials, {trials[0]: None}, {trials[2]: 0.0}))
    0
    """
    pruner = Pruner(trials)
    for trial, time_s in finished.items():
        pruner.finished(trial, time_s)
    for trial, clock_s in pruned_at_s.items():
        pruner.running(trial, clock_s if clock_s < trial.budget_s else math.inf)
    return {trial for trial, clock_s in pruned_at_s.items() if pruner.bound_s(trial) <= clock_s}


def _numbered(keys: Iterable[Hashable]) -> NDArray[np.intp]:
    """Return a number for each key, counting distinct keys from 0 as they first appear."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)
