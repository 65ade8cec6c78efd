"""The point that a submission receives as `hyperparameters`."""

import collections
import keyword
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, TypeAlias

from algoray.runner.errors import UsageError
from algoray.runner.options.user_files import parse_yaml

Point: TypeAlias = dict[str, bool | int | float | str | list[Any] | None]
_OTHER_NAME = {"lr": "learning_rate", "learning_rate": "lr"}
_NUMBER_AS_TEXT = re.compile(r"\s*[-+\u2212]?(\d+[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?\s*%?\s*")


def check_point(document: Any, origin: str) -> Point:
    """Return the document if it is one flat object of plain values."""
    if not isinstance(document, Mapping):
        raise UsageError(
            f'{origin} must hold one flat object, such as {{"learning_rate": 0.001}}. '
            "For a list of points, use `algoray sweep --search-space`."
        )
    faults: list[str] = []
    for name, value in document.items():
        check_name(name, faults)
        check_values(name, [value], faults)
    refuse(faults, origin)
    return dict(document)


def read_assignments(given: Any) -> Point:
    """Return the values of `--set`, which Python programs and files may also give as a mapping.

    >>> read_assignments(["rate=3e-3", "betas=[0.9, 0.99]", "nesterov=False"])
    {'rate': 0.003, 'betas': [0.9, 0.99], 'nesterov': False}
    """
    if given is None or isinstance(given, Mapping):
        return check_point(given or {}, "--set")
    point = {}
    for assignment in given if isinstance(given, list | tuple) else [given]:
        name, _, text = map(str.strip, str(assignment).partition("="))
        try:
            if not text:
                raise ValueError("it has no value")
            # Python's own spellings of a pair and of nothing are meant as such, not as text.
            text = f"[{text[1:-1]}]" if text[0] + text[-1] == "()" else text
            point[name] = None if text == "None" else parse_yaml(text)
        except ValueError as error:
            raise UsageError(
                f"--set cannot be {assignment!r}: {error}. Write NAME=VALUE, as in "
                "learning_rate=3e-3."
            ) from None
    return check_point(point, "--set")


def spelt_like(names: Collection[str], point: Point) -> Point:
    """Return the point with its rate under the name that the others use for it.

    >>> spelt_like(["learning_rate"], {"lr": 0.1, "decay": 0})
    {'learning_rate': 0.1, 'decay': 0}
    """

    def spelt(name: str) -> str:
        other = _OTHER_NAME.get(name, name)
        return other if other in names and name not in names and other not in point else name

    return {spelt(name): value for name, value in point.items()}


def overlaid(point: Point, over: Point) -> Point:
    return point | spelt_like(point, over)


def refuse(faults: list[str], source: str) -> None:
    """Raise an error that lists every fault, if there is one."""
    if faults:
        lines = "".join(f"\n  - {fault}" for fault in dict.fromkeys(faults))
        raise UsageError(f"{source} cannot be used:{lines}")


def is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def check_name(name: Any, faults: list[str]) -> None:
    if (
        not isinstance(name, str)
        or not name.isidentifier()
        or name.startswith("_")
        or keyword.iskeyword(name)
    ):
        faults.append(
            f"{name!r} cannot name a hyperparameter. Use a Python identifier that is no keyword "
            "and does not start with an underscore."
        )


def check_values(name: Any, values: list[Any], faults: list[str]) -> None:
    # The text "false" is true to Python. "none" can name a mode, but not among numbers.
    lookalikes = {"true", "false"}
    if any(map(is_number, values)):
        lookalikes |= {"", "n/a", "na", "nan", "none", "null"}
    for value in values:
        if isinstance(value, list | tuple):
            check_values(name, list(value), faults)
        elif isinstance(value, float) and not math.isfinite(value):
            faults.append(f"{name} has the value {value}. Give a finite number.")
        elif isinstance(value, str) and _NUMBER_AS_TEXT.fullmatch(value):
            faults.append(
                f"{name} has the text {value!r}, which a submission cannot compute with. "
                "Write the number with a decimal point and without quotes."
            )
        elif isinstance(value, str) and value.strip().lower() in lookalikes:
            faults.append(
                f"{name} has the text {value!r}. Write a number, true, false or null, "
                "without quotes."
            )
        elif not isinstance(value, int | float | str | None):
            faults.append(
                f"{name} has the value {value!r:.60}. Give a number, true, false or text; "
                "ranges belong in the object form of a search space, not in a point."
            )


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
    fields |= {b: fields[a] for a, b in _OTHER_NAME.items() if a in point and b not in point}
    kind = type("Hyperparameters", (base,), {"__slots__": (), "__iter__": iterate, **fields})
    return kind(*point.values()), unread
