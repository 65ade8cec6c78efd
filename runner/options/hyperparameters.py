"""The point that a submission receives as `hyperparameters`."""

import collections
import keyword
import math
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from algoray.runner.errors import UsageError

Point: TypeAlias = dict[str, bool | int | float | str | list[Any] | None]


def check_point(document: Any, origin: str) -> Point:
    """Return the document if it is one flat object of plain values."""
    if not isinstance(document, Mapping):
        raise UsageError(
            f'{origin} must hold one flat object, such as {{"learning_rate": 0.001}}. '
            "For a list of points, use `algoray sweep --search-space`."
        )
    for name, value in document.items():
        if not (isinstance(name, str) and name.isidentifier()) or (
            name.startswith("_") or keyword.iskeyword(name)
        ):
            raise UsageError(
                f"{origin} has the name {name!r}. Use Python identifiers that do not start with _."
            )
        if not isinstance(value, bool | int | float | str | None):
            raise UsageError(
                f"{origin} gives {name} the value {value!r}. Give one number, boolean or string; "
                "for ranges, use `algoray sweep --search-space`."
            )
        if isinstance(value, float) and not math.isfinite(value):
            raise UsageError(f"{origin} gives {name} the value {value}. Give a finite number.")
    return dict(document)


def watched(point: Point) -> tuple[Any, set[str]]:
    """Return the point as a named tuple, and a set from which each name goes once it is read.

    >>> hyperparameters, unread = watched({"rate": 0.1, "decay": 0})
    >>> hyperparameters.rate, unread
    (0.1, {'decay'})
    """
    unread = set(point)
    base: Any = collections.namedtuple("Hyperparameters", list(point))  # type: ignore[misc]

    def field(name: str, index: int) -> property:
        def read(self: tuple[Any, ...]) -> Any:
            unread.discard(name)
            return tuple.__getitem__(self, index)

        return property(read)

    def iterate(self: tuple[Any, ...]) -> Iterator[Any]:
        unread.clear()  # As `_asdict` does; what is used from then on cannot be seen.
        return tuple.__iter__(self)

    fields = {name: field(name, index) for index, name in enumerate(point)}
    kind = type("Hyperparameters", (base,), {"__slots__": (), "__iter__": iterate, **fields})
    return kind(*point.values()), unread
