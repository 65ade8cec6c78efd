"""The difference between an entrant and the baseline, and the steps that it is worth."""

import itertools
import math
import statistics
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

from algoray.scoring.rank.tuned import TuningCurve

LEVEL = 0.95


@dataclass(frozen=True)
class Sample:
    """An entrant's chosen point, its badness on each seed, and the tuning that chose it."""

    by_seed: Mapping[Hashable, float]
    chosen: Mapping[str, Any] = field(default_factory=dict)
    tuning: TuningCurve = field(default_factory=lambda: TuningCurve([]))

    @property
    def mean(self) -> float:
        return statistics.fmean(self.by_seed.values())


@dataclass(frozen=True)
class Difference:
    """The entrant's badness less the baseline's. One seed gives no `margin`."""

    mean: float
    margin: float | None
    seeds: int
    paired: bool

    @property
    def is_shown(self) -> bool:
        return self.margin is not None and abs(self.mean) > self.margin


def difference(entrant: Sample, baseline: Sample, entrants: int) -> Difference | None:
    """Return the difference, unless a trial has no value; the margin holds for all entrants.

    It is Student's on the paired seeds, widened by the error of tuning. Without that, two copies of
    one optimizer that have been tuned to neighbouring rates would be told apart.
    """
    values = [*entrant.by_seed.values(), *baseline.by_seed.values()]
    if not (entrant.by_seed and baseline.by_seed and all(map(math.isfinite, values))):
        return None
    shared = [seed for seed in entrant.by_seed if seed in baseline.by_seed]
    sizes = len(entrant.by_seed), len(baseline.by_seed)
    paired = len(shared) >= min(2, *sizes)
    if paired:
        gaps = [entrant.by_seed[seed] - baseline.by_seed[seed] for seed in shared]
        mean, seeds = statistics.fmean(gaps), len(gaps)
    else:
        mean, seeds = entrant.mean - baseline.mean, min(sizes)
    if seeds < 2:
        return Difference(mean, None, seeds, paired)
    if paired:
        noise, freedom = statistics.stdev(gaps), seeds - 1.0
        error = noise / math.sqrt(seeds)
    else:
        noise, error, freedom = _welch(entrant, baseline)
    from scipy import special  # Scoring needs it nowhere else, and it is slow to import.

    quantile = float(special.stdtrit(freedom, 1 - (1 - LEVEL) / (2 * entrants)))
    both = (entrant, baseline)
    regret = sum(each.tuning.squared_regret(each.chosen, noise) for each in both)
    # Twice the estimate, which is too low in a lopsided valley.
    between = 2 * max(each.tuning.gain_between_points(each.chosen) for each in both)
    margin = quantile * math.sqrt(error**2 + regret / 2) + between
    return Difference(mean, margin, seeds, paired)


def _welch(entrant: Sample, baseline: Sample) -> tuple[float, float, float]:
    """Return the noise of a difference, the error of the means' and its degrees of freedom."""
    samples = [list(each.by_seed.values()) for each in (entrant, baseline)]
    errors = [statistics.variance(sample) / len(sample) for sample in samples]
    spread = sum(e**2 / (len(sample) - 1) for e, sample in zip(errors, samples, strict=True))
    noise = math.sqrt(sum(map(statistics.variance, samples)))
    return noise, math.sqrt(sum(errors)), sum(errors) ** 2 / spread if spread else 1.0


@dataclass(frozen=True)
class StepRatio:
    """The baseline's steps over the entrant's, for the same result; `value` is None for a bound."""

    value: float | None
    at_least: float | None = None
    at_most: float | None = None

    def times(self, factor: float) -> "StepRatio":
        ends = (self.value, self.at_least, self.at_most)
        return StepRatio(*(None if end is None else end * factor for end in ends))


def steps_to_match(wanted: float, by_length: Mapping[float, float]) -> StepRatio:
    """Return the length at which the baseline gets this badness, given its own at some lengths.

    >>> steps_to_match(1.5, {1: 2.0, 4: 1.0}).value, steps_to_match(0.5, {1: 2.0, 4: 1.0}).at_least
    (2.0, 4)
    """
    runs = sorted(by_length.items())
    if runs[0][1] <= wanted:
        return StepRatio(None, at_most=runs[0][0])
    for (shorter, above), (longer, below) in itertools.pairwise(runs):
        if below <= wanted:
            share = (above - wanted) / (above - below) if math.isfinite(above) else 1.0
            return StepRatio(shorter * (longer / shorter) ** share, shorter, longer)
    # A run that diverged has not shown that its length is too short.
    longest = max(length for length, badness in runs if math.isfinite(badness))
    return StepRatio(None, at_least=longest)
