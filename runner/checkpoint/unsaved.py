"""Noticing state that a checkpoint does not hold, so that it can be named in a warning."""

import argparse
import functools
import inspect
import itertools
import random
import sys
import types
import zlib
from collections import deque
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from algoray.runner.checkpoint.snapshot import closure_of, is_users

_FRAMEWORKS = ("torch", "jax", "jaxlib", "optax", "flax", "numpy", "algoray")
_DEPTH = 5
_ITEMS = 100
_HASHED_BYTES = 1 << 20


def _places(workload: Any, built_with: Collection[str]) -> Iterator[tuple[str, Any]]:
    modules = [module for name, module in list(sys.modules.items()) if is_users(name)]
    for module in modules:
        file = str(getattr(module, "__file__", "")).rpartition("/")[2]
        for name, value in list(vars(module).items()):
            # A function or class counts where it is defined, not wherever it is imported.
            defined = isinstance(value, type | types.FunctionType)
            if not name.startswith("__") and (not defined or value.__module__ == module.__name__):
                yield f"{name} in {file}", value
    for name, value in vars(workload).items() if modules else ():
        if name not in built_with and not hasattr(type(workload), name):
            yield f"workload.{name}", value


def _members(value: Any) -> list[Any]:
    """Return what may change inside the object."""
    if isinstance(value, dict):
        return list(itertools.islice(reversed(value.values()), _ITEMS))
    if isinstance(value, list | tuple | deque):
        return list(itertools.islice(reversed(value), _ITEMS))
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, types.GeneratorType):
        return [dict(inspect.getgeneratorlocals(value))]
    own = {k: v for k, v in getattr(value, "__dict__", {}).items() if not str(k).startswith("__")}
    if isinstance(value, type):
        return [own] if is_users(value.__module__) else []
    if isinstance(value, types.FunctionType) and is_users(value.__globals__.get("__name__")):
        return [own, value.__defaults__, *closure_of(value).values()]
    kind = type(value)
    is_namespace = isinstance(value, types.SimpleNamespace | argparse.Namespace)
    if is_users(kind.__module__) or hasattr(kind, "state_dict") or is_namespace:
        return [own, *(getattr(value, slot, None) for slot in getattr(kind, "__slots__", ()))]
    return [vars(value)["__wrapped__"]] if "__wrapped__" in getattr(value, "__dict__", ()) else []


def _inside_library_code(value: Any) -> list[Any]:
    """Return what an installed package's function or callable holds; frameworks keep caches."""
    is_function = isinstance(value, types.FunctionType)
    module = value.__globals__.get("__name__") if is_function else type(value).__module__
    package = str(module).partition(".")[0]
    if (
        not callable(value)
        or is_users(module)
        or package in {*_FRAMEWORKS, *sys.stdlib_module_names}
    ):
        return []
    return [getattr(value, "__dict__", {}), closure_of(value) if is_function else {}]


def _marks(value: Any, is_saved: Callable[[Any], bool], depth: int = 0) -> Iterator[Any]:
    """Yield values that change when the state inside does; compiled functions yield none."""
    if isinstance(value, bool | int | float | str | np.generic | itertools.count):
        yield repr(value)
    elif depth > _DEPTH or isinstance(value, types.ModuleType) or is_saved(value):
        return
    elif isinstance(value, np.ndarray):
        yield zlib.crc32(value.flat[: _HASHED_BYTES // 8].tobytes())
    elif hasattr(type(value), "__dlpack__"):
        yield id(value)
        # Only PyTorch counts changes in place, and not for tensors made in inference mode.
        with suppress(AttributeError, RuntimeError):
            yield value._version
        # A change through `.data` is not counted. Sharded tensors cannot be read by one rank.
        if type(value).__name__ in ("Tensor", "Parameter"):
            with suppress(AttributeError, RuntimeError):
                yield repr(value.detach().reshape(-1)[:_ITEMS].tolist())
    elif type(value).__name__ == "PRNGKeyArray":
        yield repr(value)
    elif (type(value).__module__, type(value).__name__) == ("torch._C", "Generator"):
        yield zlib.crc32(value.get_state().numpy())
    elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
        yield repr(getattr(value, "bit_generator", value).__reduce__()[2:])
    elif isinstance(value, set):
        yield len(value)
    else:
        marks = [mark for inner in _members(value) for mark in _marks(inner, is_saved, depth + 1)]
        yield from marks
        if marks and isinstance(value, dict | list | deque):
            yield len(value)


class Unsaved:
    """Watches the user's module globals, additions to the workload, and objects made anew."""

    def __init__(
        self,
        workload: Any,
        built_with: Collection[str],
        opaque: Collection[Callable[[], Any]],
        is_saved: Callable[[Any], bool],
    ) -> None:
        self._opaque = opaque
        self._workload, self._built_with, self._is_saved = workload, built_with, is_saved
        self._files = {name for name in sys.modules if is_users(name)}
        self._first = self._now()
        self._named: set[str] = set()

    def _now(self) -> dict[str, list[Any]]:
        places = list(_places(self._workload, self._built_with))
        for number, value in enumerate(reference() for reference in self._opaque):
            name = getattr(value, "__name__", type(value).__name__)
            inside = _inside_library_code(value) or value
            places.append((f"the inside of {name} (object {number + 1} of the state)", inside))
        return {name: list(_marks(value, self._is_saved)) for name, value in places}

    def changed(self) -> list[str]:
        """Return the names of those that are no longer what a resume would make them."""
        now = self._now()
        if self._files != (files := {name for name in sys.modules if is_users(name)}):
            self._files, self._first = files, now | self._first  # A module was imported late.
        self._named |= {
            name for name, marks in now.items() if marks and marks != self._first.get(name)
        }
        return sorted(self._named)
