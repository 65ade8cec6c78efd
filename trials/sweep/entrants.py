"""The options of `algoray compare`, and each entrant's search from its search space."""

import itertools
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from algoray.runner.errors import UsageError, unknown
from algoray.runner.options import search_space
from algoray.runner.options.config import Count, Location
from algoray.runner.options.hyperparameters import Point
from algoray.runner.options.search_space import Choice, Dimensions, PointList, SearchSpace
from algoray.scoring.rank.tuned import point_key
from algoray.trials.sweep.config import SweepConfig
from algoray.trials.sweep.coordinate_search import Axis, CoordinateSearch, axis_of, rate_axis
from algoray.trials.sweep.planning import SweepPlan, own_space

RATE = "learning_rate"
MOST_TRIALS = 30
# The sweep's options that would make the trials unequal, or that the procedure itself sets.
NOT_FOR_COMPARE = (
    *("ruleset", "studies", "grid", "prune", "give_up", "scheduler", "search", "hparams"),
    *("max_steps", "eval_period", "stop_at_target", "time_scale", "name", "profile"),
)


class CompareConfig(SweepConfig, frozen=True):
    """Everything that defines one entrant's part in a comparison."""

    baseline: Location = "adamw"
    """The submission or optimizer to beat."""
    group_by: str | None = None
    """A hyperparameter, each of whose values gets a row of its own."""
    seeds: Annotated[Count, Field(ge=2, le=100)] = 5
    """Fresh seeds, on which the tuned entrants are judged."""
    trials: Count | None = None
    """The most tuning trials for each entrant. Default: 30, or more for long lists of values."""
    objective: str | None = None
    """The metric to compare, such as `validation/loss`. Default: that of the workload's target."""
    objective_at: Literal["best", "last"] = "last"
    """Which of a trial's values counts."""

    @property
    def ranks_by_time(self) -> bool:
        return False


def _under_one_name(point: Mapping[str, Any]) -> dict[str, Any]:
    return {RATE if name == "lr" and RATE not in point else name: v for name, v in point.items()}


def _parsed(given: Any) -> SearchSpace:
    if isinstance(given, str | os.PathLike):
        return search_space.load_search_space(Path(given))
    return search_space.parse_search_space(given)


def spaces_of(given: Any, sweeps: Sequence[SweepPlan]) -> dict[str, SearchSpace | None]:
    """Return each entrant's space: its own by name, else the one for all, else one beside it."""
    names = [sweep.name for sweep in sweeps]
    is_paths = isinstance(given, list | tuple) and all(isinstance(g, str | Path) for g in given)
    by_name: dict[str | None, Any] = {}
    if isinstance(given, Mapping) and given.keys() & set(names):
        by_name |= given
    elif given is not None:
        for each in given if is_paths else [given]:
            name, space = None, each
            if isinstance(each, str) and "=" in each and not Path(each).exists():
                name, _, space = each.partition("=")
            if by_name.setdefault(name, space) != space:
                raise UsageError(
                    "--search-space is given twice for the same entrants. Write ENTRANT=FILE, "
                    f"where ENTRANT is one of {', '.join(names)}."
                )
    for name in by_name.keys() - {None, *names}:
        raise unknown("entrant", str(name), names)

    def space_of(sweep: SweepPlan) -> SearchSpace | None:
        if (found := by_name.get(sweep.name, by_name.get(None))) is not None:
            return _parsed(found)
        # A built-in algorithm's own space would give it more to tune than an optimizer has.
        return own_space(sweep.submission) if sweep.submission.bundle else None

    return {sweep.name: space_of(sweep) for sweep in sweeps}


def _values(space: SearchSpace | None, name: str) -> list[Any]:
    if space is None or name not in space.names:
        return []
    if isinstance(space, PointList):
        return list(dict.fromkeys(point[name] for point in space.points))
    if not isinstance(dimension := space.by_name[name], Choice):
        raise UsageError(
            f"Each value of {name} gets a comparison or a row of its own, so it cannot be a range. "
            'Write {"feasible_points": [...]} for it.'
        )
    return list(dimension.values)


def condition_points(
    spaces: Collection[SearchSpace | None], names: Sequence[str], fixed: Point
) -> list[Point]:
    """Return the conditions to compare under; every entrant meets all that any space has."""
    values = {
        name: list(dict.fromkeys(v for space in spaces for v in _values(space, name)))
        for name in names
    }
    values = {name: own for name, own in values.items() if own}
    values |= {name: [fixed[name]] for name in names if name in fixed}
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


@dataclass(frozen=True)
class Entry:
    """What one lane tunes. The rate's axis is added once the entrant's own rate is known."""

    identity: Point
    axes: tuple[Axis, ...]
    fixed: Point

    @property
    def needs_own_rate(self) -> bool:
        return RATE not in self.start

    @property
    def start(self) -> Point:
        return CoordinateSearch(self.axes, self.fixed).best([])

    def search(self, own_rate: float | None) -> CoordinateSearch:
        first = (rate_axis(own_rate),) if own_rate and self.needs_own_rate else ()
        return CoordinateSearch((*first, *self.axes), self.fixed)


def entries_of(
    space: SearchSpace | None, conditions: Point, group_by: str | None, given: Point
) -> list[Entry]:
    """Return an entry for each value of `group_by` in the space, or else the only one."""
    given = _under_one_name(given)
    if isinstance(space, Dimensions):
        space = Dimensions(_under_one_name(space.by_name))
    elif space:
        space = PointList(tuple(map(_under_one_name, space.points)))
    name = RATE if group_by == "lr" else group_by
    groups = [{name: value} for value in _values(space, name)] if name and name not in given else []
    entries = []
    for group in groups or [{}]:
        identity = conditions | group
        fixed = given | identity
        entries.append(Entry(identity, _axes(space, fixed, identity), fixed))
    return entries


def _axes(space: SearchSpace | None, fixed: Point, identity: Point) -> tuple[Axis, ...]:
    if space is None:
        return ()
    if isinstance(space, Dimensions):
        free = sorted((name for name in space.names if name not in fixed), key=lambda n: n != RATE)
        return tuple(axis_of(name, space.by_name[name]) for name in free)
    own = [p for p in space.points if all(p.get(n, v) == v for n, v in identity.items())]
    parts = [{n: v for n, v in point.items() if n not in fixed} for point in own or space.points]
    return (Axis(tuple({point_key(part): part for part in parts}.values()), 0, is_listed=True),)


def most_trials(asked: int | None, entries: Sequence[Entry]) -> int:
    listed = (sum(len(a.values) for a in entry.axes if a.is_listed) for entry in entries)
    return asked or max(MOST_TRIALS, 2 * max(listed))
