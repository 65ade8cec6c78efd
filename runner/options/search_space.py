"""Search spaces: checking both official forms, and dealing their points over studies."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from algoray.runner.errors import UsageError
from algoray.runner.options.hyperparameters import (
    Point,
    check_name,
    check_values,
    is_number,
    refuse,
)
from algoray.runner.options.user_files import read_document

# The official sequence gives each name one of the primes that end at 991.
_PRIMES = [n for n in range(2, 992) if all(n % d for d in range(2, math.isqrt(n) + 1))]
_FIRST_INDEX = 101
_ENTRY_FORMS = '{"min": 1e-4, "max": 1e-2, "scaling": "log"} or {"feasible_points": [0.9, 0.99]}'


@dataclass(frozen=True)
class Range:
    """Real numbers from `low` to `high`, spread evenly or evenly in the logarithm."""

    low: float
    high: float
    scaling: Literal["linear", "log"]

    def at(self, unit: float) -> float:
        """Return the value that lies this share of the way through."""
        if self.scaling == "log":
            return float(self.low * (self.high / self.low) ** unit)
        return self.low + unit * (self.high - self.low)


@dataclass(frozen=True)
class Choice:
    """A few values, equally likely."""

    values: tuple[Any, ...]

    def at(self, unit: float) -> Any:
        """Return the value that lies this share of the way through."""
        return self.values[math.floor(unit * len(self.values))]


@dataclass(frozen=True)
class PointList:
    """The list form: points to be tried as they are."""

    points: tuple[Point, ...]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.points[0])


@dataclass(frozen=True)
class Dimensions:
    """The object form: a range or a choice per name, in file order."""

    by_name: Mapping[str, Range | Choice]

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.by_name)


SearchSpace = PointList | Dimensions


def load_search_space(path: Path) -> SearchSpace:
    """Read a JSON or YAML search space and check all of it."""
    return parse_search_space(read_document(path, "search space"), f"The search space {path}")


def parse_search_space(content: Any, source: str = "The search space") -> SearchSpace:
    """Check a list of points or a mapping of ranges; the error lists every fault at once.

    >>> parse_search_space({"rate": {"min": 1e-4, "max": 1, "scaling": "log"}}).by_name["rate"]
    Range(low=0.0001, high=1.0, scaling='log')
    """
    faults: list[str] = []
    space: SearchSpace
    if isinstance(content, Mapping) and content:
        space = _dimensions(content, faults)
    elif isinstance(content, list | tuple) and content:
        space = _point_list(content, faults)
    else:
        empty = content is None or isinstance(content, Mapping | list | tuple)
        raise UsageError(
            f"{source} {'is empty' if empty else f'holds only {content!r:.60}'}. Give a list of "
            f'points, such as [{{"learning_rate": 1e-3}}], or map each name to {_ENTRY_FORMS}.'
        )
    refuse(faults, source)
    return space


def quasi_random_points(space: Dimensions, count: int) -> list[Point]:
    """Return the first points of the official sequence, which no seed changes."""
    points: list[Point] = [{} for _ in range(count)]
    bases = _PRIMES[-len(space.by_name) :]
    for (name, dimension), base in zip(space.by_name.items(), bases, strict=True):
        generator = np.random.RandomState(base)
        scrambled = [0, *(generator.permutation(base - 1) + 1).tolist()]
        shift = generator.random_sample()
        for index, point in enumerate(points, _FIRST_INDEX):
            unit, scale, rest = 0.0, base, index
            while rest:
                rest, digit = divmod(rest, base)
                unit += scrambled[digit] / scale
                scale *= base
            point[name] = dimension.at((unit + shift) % 1.0)
    return points


def deal(space: SearchSpace, *, studies: int, trials: int, seed: int) -> list[list[Point]]:
    """Return each study's points, as the written rules share them out.

    Ranges give `studies * trials` different points, dealt at random. A list is drawn from without
    replacement by each study, so a list shorter than `trials` gives shorter studies.
    """
    if studies < 1 or trials < 1:
        raise UsageError(
            f"Cannot deal {trials} trials to each of {studies} studies. Give at least 1 of each."
        )
    generator = np.random.default_rng(seed % 2**64)
    if isinstance(space, PointList):
        draws = [generator.permutation(len(space.points))[:trials] for _ in range(studies)]
        return [[dict(space.points[index]) for index in draw] for draw in draws]
    points = quasi_random_points(space, studies * trials)
    hands = generator.permutation(len(points)).reshape(studies, trials)
    return [[points[index] for index in hand] for hand in hands]


def _point_list(content: list[Any] | tuple[Any, ...], faults: list[str]) -> PointList:
    points: dict[int, Point] = {}
    for number, point in enumerate(content, 1):
        if isinstance(point, Mapping) and point:
            points[number] = dict(point)
        else:
            faults.append(f"Point {number} is {point!r:.60}. Give an object of names and values.")
    for name in dict.fromkeys(name for point in points.values() for name in point):
        check_name(name, faults)
        check_values(name, [point[name] for point in points.values() if name in point], faults)
        if lacking := [str(number) for number, point in points.items() if name not in point]:
            faults.append(
                f"{name!r} is missing from point {', '.join(lacking)}. "
                "Give every point the same keys."
            )
    return PointList(tuple(points.values()))


def _dimensions(content: Mapping[Any, Any], faults: list[str]) -> Dimensions:
    if len(content) > len(_PRIMES):
        faults.append(
            f"It has {len(content)} names, and the quasi-random sequence has room for "
            f"{len(_PRIMES)}. Give a list of points."
        )
    by_name: dict[str, Range | Choice] = {}
    for name, entry in content.items():
        check_name(name, faults)
        if not isinstance(entry, Mapping):
            faults.append(
                f"{name} is {entry!r:.60}. Write {_ENTRY_FORMS}; for one fixed point, "
                "put the whole object in a list."
            )
            continue
        for key in entry:
            if key not in ("min", "max", "scaling", "feasible_points"):
                faults.append(f"{name} has the unknown key {key!r}. Write {_ENTRY_FORMS}.")
        # A choice wins over a range, as it does in the official runner.
        read = _choice if "feasible_points" in entry else _range
        if dimension := read(name, entry, faults):
            by_name[name] = dimension
    return Dimensions(by_name)


def _choice(name: str, entry: Mapping[str, Any], faults: list[str]) -> Choice | None:
    values = entry["feasible_points"]
    if not isinstance(values, list | tuple) or not values:
        faults.append(
            f"{name} has feasible_points {values!r:.60}. Give a list of at least one value, "
            "such as [0.1]."
        )
        return None
    check_values(name, list(values), faults)
    return Choice(tuple(values))


def _range(name: str, entry: Mapping[str, Any], faults: list[str]) -> Range | None:
    before = len(faults)
    for key in ("min", "max"):
        if key not in entry:
            faults.append(f"{name} has no {key}. Write {_ENTRY_FORMS}.")
        elif not is_number(entry[key]) or not abs(entry[key]) < 1e308:
            faults.append(
                f"{name} has {key} {entry[key]!r:.60}. "
                "Give a finite number, with a decimal point and without quotes."
            )
    ends_are_numbers = len(faults) == before
    scaling = str(entry.get("scaling")).strip().lower()
    # Officially anything but "log" is linear, which a writer of "loguniform" does not mean.
    scaling = "linear" if scaling in ("uniform", "lin") else scaling
    if scaling not in ("linear", "log"):
        found = f"the unknown scaling {entry['scaling']!r}" if "scaling" in entry else "no scaling"
        faults.append(f'{name} has {found}. Give "scaling": "linear" or "log".')
    if not ends_are_numbers:
        return None
    low, high = float(entry["min"]), float(entry["max"])
    if low > high:
        faults.append(f"{name} has min {low:g} above max {high:g}. Swap them.")
    if scaling == "log" and min(low, high) <= 0:
        faults.append(
            f"{name} has a log range from {low:g} to {high:g}, which must stay above 0. "
            'Raise min, or use "linear".'
        )
    return Range(low, high, "log" if scaling == "log" else "linear")
