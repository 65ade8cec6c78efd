"""Which point each trial of a sweep gets."""

import itertools
import math
from collections.abc import Mapping

from algoray.runner.errors import UsageError
from algoray.runner.options import search_space
from algoray.runner.options.hyperparameters import Point, overlaid, spelt_like
from algoray.runner.options.search_space import Choice, Dimensions, PointList, SearchSpace

# A study's number and a trial's.
Place = tuple[int, int]


def with_fixed(space: SearchSpace, fixed: Point) -> SearchSpace:
    """Return the space with those of its names that `--set` gives held at one value."""
    if isinstance(space, PointList):
        return PointList(tuple(overlaid(point, fixed) for point in space.points))
    fixed = spelt_like(space.by_name, fixed)
    return Dimensions(
        {k: Choice((fixed[k],)) if k in fixed else v for k, v in space.by_name.items()}
    )


def grid(space: SearchSpace, most: int) -> PointList:
    """Return every combination of the space's choices."""
    if isinstance(space, PointList):
        return space
    choices = {k: v.values for k, v in space.by_name.items() if isinstance(v, Choice)}
    if ranges := [name for name in space.names if name not in choices]:
        raise UsageError(
            f"--grid needs choices, and {', '.join(ranges)} has a range. Write "
            '{"feasible_points": [...]} for it, or leave --grid out.'
        )
    if (count := math.prod(map(len, choices.values()))) > most:
        raise UsageError(f"The grid has {count:,} points, and the limit is {most:,}. Give fewer.")
    return PointList(
        tuple(
            dict(zip(choices, each, strict=True)) for each in itertools.product(*choices.values())
        )
    )


def repeated(space: SearchSpace, studies: int, trials: int) -> dict[Place, Point]:
    """Give every study the space's first points, in order."""
    listed = isinstance(space, PointList)
    points = space.points[:trials] if listed else search_space.quasi_random_points(space, trials)  # type: ignore[union-attr,arg-type]
    return {
        (study, trial): dict(point)
        for study in range(studies)
        for trial, point in enumerate(points, 1)
    }


def dealt(
    space: SearchSpace, studies: int, trials: int, seed: int, begun: Mapping[Place, Point]
) -> dict[Place, Point]:
    """Deal the points as the rules say. Trials that have begun keep theirs, in a sweep that grew.

    >>> space = PointList(tuple({"a": value} for value in range(3)))
    >>> sorted(point["a"] for point in dealt(space, 1, 3, 0, {(0, 1): {"a": 1}}).values())
    [0, 1, 2]
    """
    hands = search_space.deal(space, studies=studies, trials=trials, seed=seed)
    points = {
        (study, trial): point
        for study, hand in enumerate(hands)
        for trial, point in enumerate(hand, 1)
    }
    moved = [place for place in points if place in begun and not _same(points[place], begun[place])]
    # A list's points may not repeat within a study, and those of ranges not at all.
    for study in range(studies) if isinstance(space, PointList) else [None]:
        within = [place for place in moved if study in (place[0], None)]
        for place in within:
            free = (p for p in points if study in (p[0], None) and (p not in begun or p in within))
            if other := next((p for p in free if _same(points[p], begun[place])), None):
                points[other] = points[place]
            points[place] = begun[place]
    return points


def _same(dealt: Point, stored: Point) -> bool:
    return dealt.items() <= stored.items()  # What is stored also has the names that --set added.
