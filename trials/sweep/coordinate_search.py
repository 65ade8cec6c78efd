"""Tuning one hyperparameter at a time, as a pure function of the trials so far."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from algoray.runner.options.hyperparameters import Point, is_number
from algoray.runner.options.search_space import Choice, Range
from algoray.scoring.rank.tuned import Outcome, TuningCurve, point_key

STEPS_A_DECADE = 3
_DECADES_EACH_WAY = 8
# One worse neighbour may be noise, on the flat ground of rates that are far too low.
_MARGIN = 2
_LEAST_VALUES = 5

# An index along each axis.
_Position: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class Axis:
    """Parts of a point, in order. All of a listed axis are tried; others only near the best."""

    values: tuple[Point, ...]
    start: int
    is_listed: bool


def _rounded(value: float) -> float:
    return float(f"{value:.3g}")


def rate_axis(own_rate: float) -> Axis:
    reach = _DECADES_EACH_WAY * STEPS_A_DECADE
    rates = [
        _rounded(own_rate * 10 ** (step / STEPS_A_DECADE)) if step else own_rate
        for step in range(-reach, reach + 1)
    ]
    return Axis(tuple({"learning_rate": rate} for rate in rates), reach, is_listed=False)


def axis_of(name: str, dimension: Range | Choice) -> Axis:
    if isinstance(dimension, Choice):
        values = list({point_key({name: value}): value for value in dimension.values}.values())
        if all(map(is_number, values)):
            values.sort()
            return Axis(tuple({name: v} for v in values), len(values) // 2, is_listed=True)
        return Axis(tuple({name: v} for v in values), 0, is_listed=True)
    count = _LEAST_VALUES
    if dimension.scaling == "log":
        decades = math.log10(dimension.high / dimension.low)
        count = max(count, round(STEPS_A_DECADE * decades) + 1)
    # Six digits, or a narrow range such as a beta's would fall together.
    inner = [float(f"{dimension.at(n / (count - 1)):.6g}") for n in range(1, count - 1)]
    values = sorted({dimension.low, *inner, dimension.high})
    return Axis(tuple({name: value} for value in values), len(values) // 2, is_listed=False)


@dataclass(frozen=True)
class CoordinateSearch:
    axes: tuple[Axis, ...]
    fixed: Point

    @property
    def can_tune(self) -> bool:
        return any(len(axis.values) > 1 for axis in self.axes)

    def _point(self, position: _Position) -> Point:
        point: Point = {}
        for axis, index in zip(self.axes, position, strict=True):
            point |= axis.values[index]
        return point | self.fixed

    def _position(self, point: Mapping[str, Any]) -> _Position | None:
        """Return where a point lies, unless the space or `--set` has changed since."""
        position = []
        for axis in self.axes:
            held = (n for n, part in enumerate(axis.values) if part.items() <= point.items())
            position.append(next(held, 0))
        is_ours = point_key(self._point(tuple(position))) == point_key(point)
        return tuple(position) if is_ours else None

    def holds(self, point: Mapping[str, Any]) -> bool:
        return self._position(point) is not None

    @property
    def numbers_to_search(self) -> list[str]:
        """The names that have an axis of numbers to themselves."""
        lines = (axis.values for axis in self.axes if len(axis.values) > 1)
        alone = (line for line in lines if all(len(part) == 1 for part in line))
        return [name for line in alone for name, value in line[0].items() if is_number(value)]

    def _ranked(self, outcomes: Sequence[Outcome]) -> dict[_Position, float]:
        """Return the positions that were tried with their badness, best first."""
        curve = TuningCurve(outcomes)
        keys = sorted(curve.badness, key=curve.badness.__getitem__)
        return {self._position(curve.points[key]) or (): curve.badness[key] for key in keys}

    def _best(self, ranked: Mapping[_Position, float]) -> _Position:
        return next(iter(ranked), tuple(axis.start for axis in self.axes))

    def best(self, outcomes: Sequence[Outcome]) -> Point:
        return self._point(self._best(self._ranked(outcomes)))

    def _wanted_along(self, number: int, ranked: Mapping[_Position, float]) -> list[_Position]:
        axis, best = self.axes[number], self._best(ranked)
        line = [(*best[:number], index, *best[number + 1 :]) for index in range(len(axis.values))]
        at, least = best[number], ranked.get(best, math.inf)
        wanted = line
        if not axis.is_listed:
            # Values that tie with the best, as do all that diverge, are no worse ones.
            ties = [at, *(n for n, place in enumerate(line) if ranked.get(place) == least)]
            higher = 0 if least == math.inf and ranked else _MARGIN
            wanted = line[max(min(ties) - _MARGIN, 0) : max(ties) + higher + 1]
        untried = (place for place in wanted if place not in ranked)
        return sorted(untried, key=lambda place: abs(place[number] - at))

    def needed(self, outcomes: Sequence[Outcome]) -> list[Point]:
        """Return the points to try next; none once no single name can improve on the best."""
        ranked = self._ranked(outcomes)
        for number in range(len(self.axes) if self.can_tune else 0):
            if wanted := self._wanted_along(number, ranked):
                return list(map(self._point, wanted))
        return []

    def proposals(self, outcomes: Sequence[Outcome]) -> Iterator[tuple[Point, int]]:
        """Yield points without end, each with how often it has been tried, the most useful first.

        Those beyond the needed ones keep an entrant level with one that needs more.
        """
        ranked = self._ranked(outcomes)
        best = self._best(ranked)
        tries = Counter(point_key(outcome.point) for outcome in outcomes)

        def taken(point: Point) -> tuple[Point, int]:
            tries[point_key(point)] += 1
            return point, tries[point_key(point)] - 1

        def distance(position: _Position) -> tuple[int, int]:
            steps = [abs(index - at) for index, at in zip(position, best, strict=True)]
            return sum(steps), sum(step > 0 for step in steps)

        ranges = (range(len(axis.values)) for axis in self.axes)
        lines = (
            (*best[:number], index, *best[number + 1 :])
            for number, axis in enumerate(self.axes)
            for index in range(len(axis.values))
        )
        places = itertools.chain(sorted(lines, key=distance), itertools.product(*ranges))
        fresh = itertools.chain(self.needed(outcomes), map(self._point, places))
        yield from (taken(point) for point in fresh if not tries[point_key(point)])
        # The space is used up, so its best points get further seeds.
        again = [self._point(position) for position in ranked] or [self._point(best)]
        yield from map(taken, itertools.cycle(again))


def trials_to_add(
    searches: Sequence[tuple[CoordinateSearch, Sequence[Outcome]]], most: int
) -> list[list[tuple[Point, int]]]:
    """Return each entrant's next trials, after which all that can be tuned have had as many."""
    tunable = [(search, outcomes) for search, outcomes in searches if search.can_tune]
    had = max((len(outcomes) for _, outcomes in tunable), default=0)
    wanted = max((len(done) + len(search.needed(done)) for search, done in tunable), default=0)
    level = max(had, min(wanted, most))
    return [
        list(itertools.islice(search.proposals(outcomes), level - len(outcomes)))
        if search.can_tune
        else []
        for search, outcomes in searches
    ]
