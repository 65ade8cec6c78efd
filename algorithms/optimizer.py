"""Finding the class or function that `--optimizer` names."""

import difflib
import importlib
import inspect
import re
from dataclasses import dataclass
from typing import Any

from algoray.runner.errors import UsageError

_FILE = re.compile(r"(.+\.py):([^\W\d]\w*)")
_INSTALLED = re.compile(r"([^\W\d][\w.]*)[.:](?!py$)([^\W\d]\w*)")


@dataclass(frozen=True)
class Reference:
    """Where an optimizer is defined: in a file, or in an installed module."""

    home: str
    attribute: str
    in_file: bool


def parse_reference(text: str) -> Reference | None:
    """Return what the text names, if it has the form of an optimizer.

    >>> parse_reference("mine.py:Adam").home, parse_reference("optax.lion").home
    ('mine.py', 'optax')
    >>> parse_reference("mine.py"), parse_reference("adamw")
    (None, None)
    """
    for pattern in (_FILE, _INSTALLED):
        if match := pattern.fullmatch(text):
            return Reference(match[1], match[2], pattern is _FILE)
    return None


def member(module: Any, attribute: str, home: object) -> Any:
    """Return the optimizer's class or function in its module."""
    if callable(found := getattr(module, attribute, None)) and not inspect.ismodule(found):
        return found
    names = {name.lower(): name for name, value in vars(module).items() if callable(value)}
    close = [names[name] for name in difflib.get_close_matches(attribute.lower(), names, 1)]
    hint = f"Did you mean {close[0]}?" if close else "Name a class or function in it."
    raise UsageError(f"{home} has no optimizer {attribute!r}. {hint}")


def installed_optimizer(name: str) -> Any:
    """Return the class or function of this dotted name."""
    home, _, attribute = name.rpartition(".")
    try:
        return member(importlib.import_module(home), attribute, home)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"The optimizer {name} needs the module {error.name!r}. Install it on every node, or "
            f"name a file of your own, as in --optimizer my_file.py:{attribute}."
        ) from None
