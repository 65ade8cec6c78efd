"""What a partial run may claim: what is settled, what is still possible, and an estimate.

Arrays end in their axes: S submissions, W workloads.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from algoray.runner.facts import OFFICIAL_GPUS
from algoray.runner.records.conditions import Standing
from algoray.scoring.rank import faults, leaderboard, profiles
from algoray.scoring.rank.forecast import COVERAGE, Attempt, Estimate, Forecast, estimates
from algoray.scoring.rank.group import Group
from algoray.scoring.rank.marks import is_ranked
from algoray.scoring.rank.prior import Prior, learn
from algoray.scoring.rank.times import (
    Times,
    WorkloadTime,
    cost,
    expected_studies,
    group_times,
    is_open,
    known_spent,
)
from algoray.scoring.read.csv_files import Floats
from algoray.scoring.read.layout import EVALUATIONS
from algoray.scoring.read.trial import Trial
from algoray.scoring.rules import median_study
from algoray.scoring.versions import TRIALS_PER_STUDY, Measure, Method, Ruleset, built_in_facts

_MOST_MOMENTS = 20


@dataclass(frozen=True)
class Possible:
    """The ends between which the final score and place lie, however the open trials turn out."""

    score: tuple[float, float]
    place: tuple[int, int]


@dataclass(frozen=True)
class Outlook:
    """One submission, while a trial that bears on its score has yet to end."""

    # The least and the most that each workload's cost can become; infinity is a miss.
    ranges: dict[str, tuple[float, float]]
    possible: Possible
    estimate: Estimate
    # The open workloads on which published trials missed on a faulty machine.
    doubtful: list[str]

    @property
    def settled(self) -> dict[str, float]:
        return {name: least for name, (least, most) in self.ranges.items() if least == most}

    @property
    def is_partial(self) -> bool:
        return len(self.settled) < len(self.ranges)

    def as_dict(self) -> dict[str, Any]:
        def finite(value: float) -> float | None:
            return value if value < math.inf else None

        possible, estimate, settled = self.possible, self.estimate, self.settled
        still_open = {name: ends for name, ends in self.ranges.items() if name not in settled}
        return {
            "settled": {name: finite(value) for name, value in settled.items()},
            "possible": {
                "score": list(possible.score),
                "place": list(possible.place),
                "costs": {name: list(map(finite, ends)) for name, ends in still_open.items()},
            },
            "estimate": {
                "median": estimate.score,
                "interval": list(estimate.score_interval),
                "median_place": estimate.place,
                "place_interval": list(estimate.place_interval),
                "level": COVERAGE,
                "doubtful": self.doubtful,
            },
        }


def published_prior(
    ruleset: Ruleset,
    workloads: Collection[str] = (),
    by: Measure = "seconds",
    official_in: str | None = None,
    at_least: Mapping[str, float] = {},
) -> Prior:
    """Return what the shipped leaderboard says of a new submission, on these workloads or all.

    `official_in` is the framework in which the official runner runs it, if that does.
    """
    group = leaderboard.published_group(workloads)
    limits = {}
    for name in group.scored:
        facts, budget_s = built_in_facts(name), group.version.budget_s(name, ruleset)
        assert facts and budget_s, "the version's workloads are built in"
        steps = budget_s / facts.official_step_s
        limits[name] = {"seconds": budget_s, "steps": steps, "examples": steps * facts.batch_size}[
            by
        ]
        limits[name] = max(limits[name], at_least.get(name, 0.0))
    whole = group_times(leaderboard.published_group(), "published")
    elsewhere = faults.on_another_machine(whole, group.version, official_in)
    return learn(group_times(group, "published", by=by), limits, (), elsewhere, by)


@dataclass(frozen=True)
class Outlooks:
    """The submissions from the folder, each as if all of them were run to their end."""

    group: Group
    times: Times
    method: Method
    by: Measure
    studies: int | None

    def of_all(self) -> dict[str, Outlook]:
        """Return the outlooks; there are none once every score is final."""
        ranges = {name: self._ranges(name) for name in self._own()}
        if all(least == most for own in ranges.values() for least, most in own.values()):
            return {}
        forecasts = {name: self._forecast(name) for name in ranges}
        drawn = [
            np.clip(forecasts[name].costs(), *np.array(list(own.values())).T)
            for name, own in ranges.items()
        ]
        prior = next(iter(forecasts.values())).prior
        found = estimates(drawn, self._fixed(), prior, self.method)
        return {
            name: Outlook(
                ranges=own,
                possible=self._possible(name, ranges),
                estimate=estimate,
                doubtful=[
                    workload
                    for workload, (least, most) in own.items()
                    if least < most and forecasts[name].prior.workloads[workload].doubtful
                ],
            )
            for (name, own), estimate in zip(ranges.items(), found, strict=True)
        }

    def history(self, name: str, now: Estimate | None = None) -> list[tuple[float, Estimate]]:
        """Return the GPU hours and the estimate, before the first trial and as the trials ended."""
        results = [got for w, got in self.times[name].items() if w in self.group.scored]
        trials = sorted((t for got in results for t in got.counted if t.ran.seconds), key=_written)
        others = [self._forecast(other).costs() for other in self._own() if other != name]
        hours = np.cumsum([0.0, *map(_gpu_hours, trials)]).tolist()
        counts = np.unique(np.linspace(0, len(trials), _MOST_MOMENTS).round().astype(int)).tolist()
        forecast, moments = self._forecast(name), []
        for count in counts:
            self._tell(forecast, name, hidden=set(trials[count:]))
            drawn = [forecast.costs(), *others]
            estimate = estimates(drawn, self._fixed(), forecast.prior, self.method)[0]
            moments.append((hours[count], now if now and count == len(trials) else estimate))
        return moments

    def _own(self) -> list[str]:
        return [
            name
            for name, results in self.times.items()
            if is_ranked(self.group, results) and not next(iter(results.values())).published
        ]

    def _fixed(self) -> Floats:
        own = self._own()
        rivals = {name: results for name, results in self.times.items() if name not in own}
        return profiles.cost_matrix(rivals, self.group.scored)

    def _studies(self, name: str, workload: str) -> list[Sequence[Trial | None]]:
        """Return the trials of each study that a score needs, with None for one that is missing."""
        members: dict[str, list[Trial]] = defaultdict(list)
        result = self.times[name].get(workload)
        for trial, study in result.counted.items() if result else ():
            members[study].append(trial)
        studies: list[Sequence[Trial | None]] = []
        for own in members.values():
            # A sweep lists its waiting trials itself, and may have been asked for fewer.
            swept = any(trial.swept for trial in own)
            missing = 0 if swept else TRIALS_PER_STUDY[self.group.ruleset] - len(own)
            studies.append([*own, *[None] * missing])
        absent = expected_studies(self.group, workload, self.studies) - len(studies)
        return [*studies, *[[None]] * absent]

    def _ranges(self, name: str) -> dict[str, tuple[float, float]]:
        return {
            workload: self._range(self.times[name].get(workload), self._studies(name, workload))
            for workload in self.group.scored
        }

    def _range(
        self, result: WorkloadTime | None, studies: Sequence[Sequence[Trial | None]]
    ) -> tuple[float, float]:
        if result is None or result.void:
            return 0.0, math.inf
        if result.least is None and not any(_is_to_run(t) for own in studies for t in own):
            return result.cost, result.cost
        floors, ceilings = [], []
        for own in studies:
            trials = [trial for trial in own if trial]
            ceiling = result.study_costs[result.counted[trials[0]]] if trials else math.inf
            floor = min(map(self._floor, own))
            if not any(trial is None or is_open(trial) for trial in own):
                floor = ceiling
            elif self.method == "published" and self.by == "seconds" and any(map(_is_to_run, own)):
                # A trial with fewer evaluations wins by this method, even if it is slower.
                ceiling = max([ceiling, *(trial.budget_s or math.inf for trial in trials)])
            floors.append(floor)
            ceilings.append(ceiling)
        return median_study(floors), median_study(ceilings)

    def _floor(self, trial: Trial | None) -> float:
        if trial is None:
            return 0.0
        return known_spent(trial, self.by) if is_open(trial) else cost(trial, self.method, self.by)

    def _possible(
        self, name: str, ranges: Mapping[str, Mapping[str, tuple[float, float]]]
    ) -> Possible:
        """Return the bounds. A score falls with its own costs, and rises with everybody else's."""
        fixed_SW = self._fixed()
        own_2SW = np.array([list(own.values()) for own in ranges.values()]).transpose(2, 0, 1)
        least_SW, most_SW = (np.concatenate([own_SW, fixed_SW]) for own_SW in own_2SW)
        alone_SS1 = np.eye(len(least_SW), dtype=bool)[:, :, None]

        def scores(own_SW: Floats, others_SW: Floats) -> Floats:
            costs_SSW = np.where(alone_SS1, own_SW, others_SW)
            ratios_SSW = profiles.ratios(costs_SSW, self.group.scored, ())
            return np.diagonal(profiles.scores(ratios_SSW, self.method))

        lows_S, highs_S = scores(most_SW, least_SW), scores(least_SW, most_SW)
        row = list(ranges).index(name)
        low, high = float(lows_S[row]), float(highs_S[row])
        surely_ahead = (lows_S > high + profiles.TIE).sum()
        perhaps_ahead = (np.delete(highs_S, row) > low + profiles.TIE).sum()
        return Possible((low, high), (1 + int(surely_ahead), 1 + int(perhaps_ahead)))

    def _forecast(self, name: str) -> Forecast:
        results = self.times[name]
        # In steps or examples, a budget holds more for a submission whose steps are quick.
        reached = {
            workload: max(filter(math.isfinite, [0.0, *got.study_costs.values()]))
            for workload, got in results.items()
        }
        official_in = faults.official_framework(results)
        prior = published_prior(
            self.group.ruleset, self.group.scored, self.by, official_in, reached
        )
        forecast = Forecast(prior, [Attempt(0)], name)
        self._tell(forecast, name)
        return forecast

    def _tell(self, forecast: Forecast, name: str, hidden: Collection[Trial] = ()) -> None:
        for workload in self.group.scored:
            attempts = [
                Attempt(study) if trial is None or trial in hidden else self._attempt(study, trial)
                for study, trials in enumerate(self._studies(name, workload))
                for trial in trials
            ]
            forecast.observe(workload, attempts)

    def _attempt(self, study: int, trial: Trial) -> Attempt:
        spent = max(0.0, trial.measured(trial.ran, self.by))  # `max` drops a NaN that comes second.
        attempt = Attempt(study, None, spent, trial.setting if trial.hyperparameters() else None)
        if is_open(trial) and trial.ended_by != "gave_up":
            return attempt
        return replace(attempt, cost=cost(trial, self.method, self.by))


def _is_to_run(trial: Trial | None) -> bool:
    return trial is None or (trial.standing is Standing.UNFINISHED and not trial.reached)


def _written(trial: Trial) -> tuple[float, str]:
    with suppress(OSError):
        return (trial.folder / EVALUATIONS).stat().st_mtime, trial.name
    return math.inf, trial.name


def _gpu_hours(trial: Trial) -> float:
    record = trial.record
    if record is None:
        return OFFICIAL_GPUS * sum(trial.spent_s.values()) / 3600
    cards = len(record.hardware.get("devices", ())) or 1
    wall_s = record.held_time_s or record.raw_submission_time_s + record.eval_time_s
    wall_s = wall_s or trial.ran.seconds / (trial.conditions.clock.scale or 1.0)
    return float(cards * (trial.config.get("gpus_per_trial") or 1) * wall_s / 3600)
