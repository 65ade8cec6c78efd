"""What a trial's time is, and how studies make a workload's time; a miss is infinity."""

import math
from collections.abc import Hashable, Iterable
from typing import TypeVar

Study = TypeVar("Study", bound=Hashable)


def trial_time_s(hit_s: float | None, budget_s: float | None = None) -> float:
    """Return a trial's time, from its clock at the first evaluation that met the target.

    Nothing after that evaluation matters, so a trial that crashed later keeps its time.

    >>> trial_time_s(40.0, 100.0), trial_time_s(101.0, 100.0), trial_time_s(None, 100.0)
    (40.0, inf, inf)
    """
    return math.inf if hit_s is None or hit_s > (budget_s or math.inf) else hit_s


def study_times(trials: Iterable[tuple[Study, float]]) -> dict[Study, float]:
    """Return each study's time, which is its fastest trial's, from pairs of study and time."""
    fastest: dict[Study, float] = {}
    for study, time in trials:
        fastest[study] = min(time, fastest.get(study, math.inf))
    return fastest


def median_places(studies: int) -> tuple[int, int]:
    """Return the places in the sorted study times that the median reads; one, for an odd count."""
    return (studies - 1) // 2, studies // 2


def median_study(times: Iterable[float]) -> float:
    """Return a workload's time from its studies' times.

    >>> median_study([10.0, math.inf, 30.0]), median_study([10.0, math.inf])
    (30.0, inf)
    """
    ordered = sorted(times)
    lower, upper = median_places(len(ordered))
    return (ordered[lower] + ordered[upper]) / 2
