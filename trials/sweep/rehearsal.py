"""The plan of a sweep with a limit on its hours, from playing it on outcomes that are drawn."""

import copy
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
import pydantic

from algoray.scoring.rank import leaderboard, profiles
from algoray.scoring.rank.forecast import Estimate, estimates
from algoray.scoring.rank.times import group_times
from algoray.trials.sweep import costs
from algoray.trials.sweep.capped import CappedChooser, rehearse
from algoray.trials.sweep.hour_limit import LeftOut, left_out_of
from algoray.trials.sweep.pruning import PlannedTrial
from algoray.trials.sweep.trial import SweepTrial

_PLAYS, _FEWEST_PLAYS = 20, 4


class LikelyTrial(pydantic.BaseModel, frozen=True):
    workload: str
    study: int
    trial: int
    # The share of the plays in which it ran, and what it usually took there.
    chance: float
    gpu_hours: float


class Rehearsal(pydantic.BaseModel, frozen=True):
    """What the hours are likely to buy."""

    gpu_hours: float
    # In their usual order. Together they take no more than the hours.
    trials: list[LikelyTrial]
    # The usual width of the 90% intervals, before and after; None where there is no estimate.
    score_widths: tuple[float, float] | None
    place_widths: tuple[float, float] | None


def plan_hours(
    chooser: CappedChooser, trials: Sequence[SweepTrial]
) -> tuple[Rehearsal, list[LeftOut]]:
    """Return what is likely to fit into the chooser's hours, and the workloads that are not."""
    generator = np.random.default_rng(0)
    left = [trial for trial in trials if not trial.result]
    rivals = group_times(leaderboard.published_group(), "published")
    timed = [subject for subject in chooser.subjects.values() if subject.timed]

    def estimate(played: CappedChooser) -> Estimate:
        forecast = next(each for each in played.subjects.values() if each.timed).forecast
        rivals_SW = profiles.cost_matrix(rivals, forecast.prior.scored)
        return estimates([forecast.costs()], rivals_SW, forecast.prior, "published")[0]

    chooser.bring_up_to_date()
    turns, hours, after = defaultdict(list), defaultdict(list), []
    for _ in range(_PLAYS):
        played = copy.deepcopy(chooser)
        spent_s = rehearse(played, _draw(chooser, left, generator))
        for turn, (trial, clock_s) in enumerate(spent_s.items()):
            turns[trial].append(turn)
            hours[trial].append(clock_s * chooser.hours.rate(trial) / 3600)
        after += [estimate(played)] if timed else []
    left_h = max(chooser.hours.left_s, 0.0) / 3600
    usual_h = {trial: statistics.median(own) for trial, own in hours.items()}
    likely: list[PlannedTrial] = []
    for trial in sorted(turns, key=lambda trial: -len(turns[trial])):
        if (
            len(turns[trial]) >= _FEWEST_PLAYS
            and sum(map(usual_h.__getitem__, [*likely, trial])) <= left_h
        ):
            likely.append(trial)
    likely.sort(key=lambda trial: statistics.median(turns[trial]))

    def widths(interval: str) -> tuple[float, float] | None:
        if not timed:
            return None
        before, *rest = (np.ptp(getattr(each, interval)) for each in (estimate(chooser), *after))
        return float(before), float(np.median(rest))

    rehearsal = Rehearsal(
        gpu_hours=left_h,
        trials=[
            LikelyTrial(
                workload=trial.workload,
                study=trial.study,
                trial=trial.trial,
                chance=len(turns[trial]) / _PLAYS,
                gpu_hours=usual_h[trial],
            )
            for trial in likely
        ],
        score_widths=widths("score_interval"),
        place_widths=widths("place_interval"),
    )
    reached = {trial.workload for trial in likely}
    counts = Counter(trial.group for trial in left if trial.group not in reached)
    return rehearsal, left_out_of(chooser, counts, {})


def _draw(
    chooser: CappedChooser, trials: Sequence[SweepTrial], generator: np.random.Generator
) -> dict[PlannedTrial, tuple[float, float | None]]:
    """Return one way in which the trials may end: a study's winner hits, and the rest miss."""
    outcomes: dict[PlannedTrial, tuple[float, float | None]] = {
        trial.planned: (costs.longest_s(trial.plan), None) for trial in trials
    }
    studies = defaultdict(list)
    for planned in outcomes:
        studies[planned.workload, planned.study].append(planned)
    level = generator.random()
    for (group, study), members in studies.items():
        if (subject := chooser.subjects.get(group)) and subject.timed:
            forecast = subject.forecast
            plain_N = forecast.workloads[subject.workload].studies_RAD[study][forecast.places()][0]
            if (time_s := float(plain_N[int(level * len(plain_N))]) / subject.scale) < math.inf:
                winner = members[generator.integers(len(members))]
                outcomes[winner] = (time_s, time_s)
    return outcomes
