"""The best use of a limited number of hours: first what tells most about the place for its cost.

Arrays end in N, the draws of a forecast in both its readings.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from algoray.scoring.rank.forecast import Attempt, Forecast
from algoray.scoring.rank.prior import earned
from algoray.scoring.read.csv_files import Floats
from algoray.scoring.rules import trial_time_s
from algoray.scoring.versions import base_of
from algoray.trials.sweep.choosing import Chooser
from algoray.trials.sweep.pruning import PlannedTrial

# A trial is started if it ends within the hours left in this share of the forecast's draws.
_LIKELY = 0.8
# The trials of a tuned study run about so many times as long as the one that wins it.
_LOSERS_RUN_ON = 1.5
# The ways in which a study can end are told apart as a miss, or one of so many ranges of time.
_RANGES = 3


@dataclass(frozen=True)
class Subject:
    """The workload of a forecast for which some trials stand."""

    forecast: Forecast
    workload: str
    # The forecast's seconds in one of the trials', which is 1 unless their budget is another.
    scale: float = 1.0
    # Whether the trials are like the known ones, so that the forecast tells how long they take.
    timed: bool = True
    # The studies that a score needs, and that the sweep has not been asked for.
    absent: Collection[int] = ()


@dataclass
class Hours:
    """Device time, in seconds. Its owner keeps it up to date."""

    left_s: float
    # What a second on a trial's clock takes, in each workload.
    rates: dict[str, float] = field(default_factory=dict)

    def rate(self, trial: PlannedTrial) -> float:
        return self.rates.get(trial.workload, 1.0)


@dataclass(frozen=True)
class _Prospect:
    """What a waiting trial promises; times are the clock that it has yet to spend."""

    # By how much the variance of the score falls, for each of the forecast's seconds.
    worth: float = 0.0
    likely_s: float = 0.0


class CappedChooser(Chooser):
    """Starts only what is likely to end in time, and chooses again after each result.

    Within a workload the order is that of any sweep, so more hours lead to the same trials.
    """

    def __init__(
        self,
        trials: Iterable[PlannedTrial],
        subjects: Mapping[str, Subject],
        hours: Hours,
        *,
        prunes: bool = True,
        barred: Collection[str] = (),
    ) -> None:
        self._trials: dict[str, list[PlannedTrial]] = defaultdict(list)
        for trial in trials:
            self._trials[trial.workload].append(trial)
        super().__init__(trial for own in self._trials.values() for trial in own)
        self.subjects, self.hours, self._prunes, self._barred = subjects, hours, prunes, set(barred)
        self._clocks_s: dict[PlannedTrial, float] = defaultdict(float)
        # None for a trial that was stopped before it could tell.
        self._times_s: dict[PlannedTrial, float | None] = {}
        self._prospects: dict[PlannedTrial, _Prospect] = {}
        # The clock at which each running trial was expected to end.
        self._ends_s: dict[PlannedTrial, float] = {}
        self._stale = set(subjects)

    def has_run(self, trial: PlannedTrial, clock_s: float) -> None:
        """Note how far a trial's clock has got."""
        self._clocks_s[trial] = clock_s

    def clock_s(self, trial: PlannedTrial) -> float:
        return self._clocks_s[trial]

    def longest_s(self, trial: PlannedTrial) -> float:
        """Return the clock at which the trial would be stopped."""
        return self.bound_s(trial) if self._prunes else trial.budget_s

    def running(self, trial: PlannedTrial, clock_s: float = 0.0) -> None:
        if trial not in self._ends_s:
            self._ends_s[trial] = self._clocks_s[trial] + self._prospect(trial).likely_s
        super().running(trial, clock_s)

    def finished(self, trial: PlannedTrial, time_s: float | None) -> None:
        super().finished(trial, time_s)
        self._times_s[trial] = trial_time_s(time_s, trial.budget_s)
        self._ended(trial)

    def pruned(self, trial: PlannedTrial) -> None:
        super().pruned(trial)
        self._times_s[trial] = None
        self._ended(trial)

    def failed(self, trial: PlannedTrial) -> None:
        super().failed(trial)
        self._ended(trial)

    def _ended(self, trial: PlannedTrial) -> None:
        self._ends_s.pop(trial, None)
        self._stale.add(trial.workload)
        self._prospects.clear()

    def next_trial(self) -> PlannedTrial | None:
        heads = [trial for trial in self.heads() if trial.workload not in self._barred]
        if skipped := [trial for trial in heads if not self.longest_s(trial)]:
            return skipped[0]
        promised_s = sum(
            max(end_s - self._clocks_s[trial], 0.0) * self.hours.rate(trial)
            for trial, end_s in self._ends_s.items()
        )
        fitting = (t for t in heads if self.likely_s(t) < self.hours.left_s - promised_s)
        return max(fitting, key=self._merit, default=None)

    def likely_s(self, trial: PlannedTrial) -> float:
        """Return the device time within which a trial is likely to end; 0 if nothing tells."""
        return self._prospect(trial).likely_s * self.hours.rate(trial)

    def doubts(self) -> dict[str, float]:
        """Return each workload's share of the variance of its submission's score."""
        self.bring_up_to_date()
        found = {}
        for name, subject in self.subjects.items():
            forecast = subject.forecast
            total = sum(_earned(forecast, each).var() for each in forecast.prior.scored)
            found[name] = float(_earned(forecast, subject.workload).var() / total) if total else 0.0
        return found

    def bring_up_to_date(self) -> None:
        """Tell the forecasts all that has happened."""
        for name in self._stale & self.subjects.keys():
            subject = self.subjects[name]
            attempts = [self._attempt(trial, subject.scale) for trial in self._trials[name]]
            subject.forecast.observe(subject.workload, [*attempts, *map(Attempt, subject.absent)])
        self._stale.clear()

    def _attempt(self, trial: PlannedTrial, scale: float) -> Attempt:
        time_s = self._times_s.get(trial)
        cost = None if time_s is None else time_s * scale
        return Attempt(trial.study, cost, self._clocks_s[trial] * scale, trial.point)

    def _merit(self, trial: PlannedTrial) -> tuple[float, ...]:
        # A trial that is running will answer much of what its sibling would.
        siblings = len(self._running[trial.workload])
        worth = self._prospect(trial).worth / (1 + siblings) ** 2
        if (subject := self.subjects.get(trial.workload)) and subject.timed:
            worth /= self.hours.rate(trial)
        return worth, -siblings, self._clocks_s[trial], -trial.budget_s

    def _prospect(self, trial: PlannedTrial) -> _Prospect:
        if trial not in self._prospects:
            self._prospects[trial] = self._weigh(trial)
        return self._prospects[trial]

    def _weigh(self, trial: PlannedTrial) -> _Prospect:
        own, clock_s = self._trials[trial.workload], self._clocks_s[trial]
        longest_s = self.longest_s(trial)
        ended_s = [self._clocks_s[each] for each in own if self._times_s.get(each)]
        likely_s = min(statistics.median(ended_s or [0.0]), longest_s)
        if (subject := self.subjects.get(trial.workload)) is None:
            return _Prospect(0.0, max(likely_s - clock_s, 0.0))
        self.bring_up_to_date()
        forecast, places = subject.forecast, subject.forecast.places()
        study_N = forecast.workloads[subject.workload].studies_RAD[trial.study][places].ravel()
        study_N = np.where(study_N < longest_s * subject.scale, study_N / subject.scale, np.inf)
        # It is the study that tells something, so all its waiting trials are weighed together.
        waiting = self._waiting[trial.workload]
        siblings = max(sum(each.study == trial.study for each in waiting), 1)
        tuned = sum(each.study == trial.study for each in own) > 1
        ends_N = np.minimum(study_N * (_LOSERS_RUN_ON if tuned else 1.0), longest_s)
        if subject.timed:
            likely_s = longest_s if tuned else float(np.quantile(ends_N, _LIKELY))
        earned_N = _earned(forecast, subject.workload)
        cost_s = max(siblings * float(ends_N.mean()) - clock_s, 1e-3 * trial.budget_s)
        worth = _variance_explained(earned_N, study_N) / (cost_s * subject.scale)
        return _Prospect(worth, max(likely_s - clock_s, 0.0))


def _earned(forecast: Forecast, workload: str) -> Floats:
    """Return draws of what a workload earns, or the one for which it is the held-out variant."""
    prior, places = forecast.prior, forecast.places()

    def alone(name: str) -> Floats:
        costs_N = forecast.workloads[name].costs_RAD[places].ravel()
        return earned(costs_N, prior.workloads[name].record)

    base = base_of(workload) if workload in prior.held_out else workload
    earned_N = alone(base or workload)
    for variant in (name for name in prior.held_out if base_of(name) == base):
        earned_N = earned_N * (alone(variant) > 0)
    return earned_N


def _variance_explained(values_N: Floats, times_N: Floats) -> float:
    """Return the variance of the values' mean, over the ways in which a study can end."""
    hits = times_N[times_N < math.inf]
    edges = np.quantile(hits, np.arange(1, _RANGES) / _RANGES) if len(hits) else hits
    ways_N = np.digitize(times_N, [*edges, math.inf])
    counts, sums = np.bincount(ways_N), np.bincount(ways_N, values_N - values_N.mean())
    return float((sums**2 / np.maximum(counts, 1)).sum() / len(values_N))


def rehearse(
    chooser: CappedChooser, outcomes: Mapping[PlannedTrial, tuple[float, float | None]]
) -> dict[PlannedTrial, float]:
    """Play a sweep, one trial at a time, and return the clock that each trial spent, in order.

    `outcomes` holds the clock at which each trial would end, and its time to target or None. The
    chooser learns of one only as far as the hours have paid for it.
    """
    spent_s, hours = {}, chooser.hours
    while trial := chooser.next_trial():
        if not (longest_s := chooser.longest_s(trial)):
            chooser.pruned(trial)
            continue
        chooser.running(trial)
        (end_s, time_s), began_s = outcomes[trial], chooser.clock_s(trial)
        affordable_s = began_s + hours.left_s / hours.rate(trial)
        clock_s = max(min(end_s, longest_s, affordable_s), began_s)
        spent_s[trial] = clock_s - began_s
        hours.left_s -= spent_s[trial] * hours.rate(trial)
        chooser.has_run(trial, clock_s)
        if clock_s >= min(end_s, trial.budget_s):
            chooser.finished(trial, time_s)
        elif clock_s >= longest_s:
            chooser.pruned(trial)
        else:
            chooser.failed(trial)  # The limit suspends it, and it settles nothing.
            break
    chooser.bring_up_to_date()
    return spent_s
