"""What tuning trials show: the best point, whether it lies at an edge, and how sure it is."""

import json
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from algoray.runner.options.hyperparameters import is_number


@dataclass(frozen=True)
class Outcome:
    """One trial. Its `badness` is lower for a better objective, and infinite if it has none."""

    point: Mapping[str, Any]
    seed: Hashable
    badness: float


def point_key(point: Mapping[str, Any]) -> str:
    return json.dumps(point, sort_keys=True)


class TuningCurve:
    """The mean of each point that was tried, without the luck of its seeds."""

    def __init__(self, outcomes: Sequence[Outcome]) -> None:
        self.points = {point_key(outcome.point): outcome.point for outcome in outcomes}
        by_point: dict[str, dict[Hashable, float]] = defaultdict(dict)
        for outcome in outcomes:
            by_point[point_key(outcome.point)][outcome.seed] = outcome.badness
        seeds = Counter(outcome.seed for outcome in outcomes)
        usual = next((seed for seed, _ in seeds.most_common(1)), None)

        def luck(seed: Hashable) -> float:
            both = (own for own in by_point.values() if seed in own and usual in own)
            gaps = [gap for own in both if math.isfinite(gap := own[seed] - own[usual])]
            return statistics.fmean(gaps) if gaps else 0.0

        luck_of = {seed: luck(seed) for seed in seeds}
        self.badness = {
            key: statistics.fmean(value - luck_of[seed] for seed, value in own.items())
            for key, own in by_point.items()
        }

    @property
    def best(self) -> Mapping[str, Any] | None:
        """The point with the best mean; of equals, the one that was tried first."""
        key = min(self.badness, key=self.badness.__getitem__, default=None)
        return None if key is None else self.points[key]

    def along(self, name: str, through: Mapping[str, Any]) -> list[tuple[float, float]]:
        """Return each number tried for one name, with its mean, where all else is the same."""
        others = {other: value for other, value in through.items() if other != name}
        return sorted(
            (point[name], self.badness[key])
            for key, point in self.points.items()
            if is_number(point.get(name))
            and others == {other: value for other, value in point.items() if other != name}
        )

    def edges(self, chosen: Mapping[str, Any]) -> list[str]:
        """Return the names for which no worse value was seen on one side of the chosen one."""
        own, found = self.badness.get(point_key(chosen), math.inf), []
        for name, value in chosen.items():
            if len(line := self.along(name, chosen)) < 2:
                continue
            below = value == 0 or any(x < value and badness > own for x, badness in line)
            above = any(x > value and badness > own for x, badness in line)
            if not (below and above):
                found.append(name)
        return found

    def gain_between_points(self, chosen: Mapping[str, Any]) -> float:
        """Return about how much a finer grid might have improved on the chosen point."""
        return sum(_parabolas_gain(self.along(name, chosen), v) for name, v in chosen.items())

    def squared_regret(self, chosen: Mapping[str, Any], noise: float) -> float:
        """Return the expected square of what was lost if the runner-up is really the better.

        `noise` is the standard deviation of the difference between two trials of one seed.
        """
        own = self.badness.get(point_key(chosen), math.inf)
        others = [value for key, value in self.badness.items() if key != point_key(chosen)]
        if not others or not noise or not math.isfinite(lead := min(others) - own):
            return 0.0
        z, normal = lead / noise, statistics.NormalDist()
        return noise**2 * max((1 + z * z) * normal.cdf(-z) - z * normal.pdf(z), 0.0)


def _parabolas_gain(line: list[tuple[float, float]], chosen: Any) -> float:
    """Return how far below the chosen value a parabola through it and two neighbours dips.

    Of the parabolas there are, the gentlest counts: past its best rate an optimizer falls off a
    cliff, which says nothing of the floor of the valley.
    """
    line = [(x, badness) for x, badness in line if math.isfinite(badness)]
    if len(line) < 3 or chosen not in (values := [x for x, _ in line]):
        return 0.0
    at = values.index(chosen)
    x = np.log(values) if values[0] > 0 else np.array(values, float)
    x, y = x - x[at], np.array([badness for _, badness in line]) - line[at][1]
    # The optimum is nearer to the chosen point than to its neighbours.
    reach = x[max(at - 1, 0)] / 2, x[min(at + 1, len(x) - 1)] / 2
    gains = []
    for first in range(max(at - 2, 0), min(at, len(x) - 3) + 1):
        curvature, slope, _ = np.polyfit(x[first : first + 3], y[first : first + 3], 2)
        if curvature > 0:
            lowest = np.clip(-slope / (2 * curvature), *reach)
            gains.append(float(-curvature * lowest**2 - slope * lowest))
    # Beside a run that has blown up, a parabola may dip lower than a loss can go.
    room = line[at][1] if min(badness for _, badness in line) >= 0 else math.inf
    return min(max(min(gains, default=0.0), 0.0), room)
