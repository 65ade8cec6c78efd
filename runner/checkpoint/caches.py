"""The results that `functools.cache` and `lru_cache` hold, where those can be state.

Python has no interface to a cache's content, but shows it to the garbage collector.
"""

import functools
import gc
import types
import zlib
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from algoray.runner.checkpoint import holders
from algoray.runner.checkpoint.snapshot import closure_of, is_own, weakly

WRAPPER = type(functools.cache(id))
# How far into a result is looked.
_DEPTH = 4


class Cache(holders.Attributes):
    """A cached function's attributes, and each result that can change, under `(its key,)`."""

    def __init__(self) -> None:
        super().__init__()
        # Each result that cannot be put back, and what it held at the first checkpoint to see it.
        self._seen: dict[Any, tuple[Any, Any]] = {}

    def is_state(self, key: Any, result: Any) -> bool:
        """Say whether a result is known to be more than what a second call would give."""
        content = _content(result)
        if key not in self._seen or self._seen[key][0]() is not result:
            self._seen[key] = weakly(result), content
        return _moves_on(result) or self._seen[key][1] != content

    def entries(self, value: Any) -> Mapping[Any, Any]:
        results = {(key,): result for key, result in _results(value) if _can_change(result)}
        return {**super().entries(value), **results}

    def inner(self, value: Any) -> Iterator[tuple[str, Any]]:
        yield from holders.Attributes().inner(value)
        yield from ((f"(call {n})", result) for n, (_, result) in enumerate(_results(value)))

    def can_put(self, value: Any, key: Any) -> bool:
        if not isinstance(key, tuple):
            return True
        # Keywords follow a marker that is another object in each process.
        has_keywords = isinstance(key[0], tuple) and any(type(part) is object for part in key[0])
        return _is_unbounded(value) and not has_keywords

    def put(self, value: Any, key: Any, entry: Any) -> None:
        if isinstance(key, tuple):
            _table(value)[key[0]] = entry
        else:
            super().put(value, key, entry)

    def remove(self, value: Any, key: Any) -> None:
        if not isinstance(key, tuple):
            super().remove(value, key)
        elif _is_unbounded(value):
            _table(value).pop(key[0], None)


def _is_unbounded(cached: Any) -> bool:
    return cached.cache_info().maxsize is None


def _table(cached: Any) -> dict[Any, Any]:
    tables = [one for one in gc.get_referents(cached) if type(one) is dict]
    return next(table for table in reversed(tables) if table is not vars(cached))


def _results(cached: Any) -> list[tuple[Any, Any]]:
    if _is_unbounded(cached):
        return list(_table(cached).items())
    # A bounded table holds links, and the collector is shown each key and then its result.
    keys, shown = set(map(id, _table(cached))), iter(gc.get_referents(cached))
    return [(one, next(shown)) for one in shown if id(one) in keys]


def _can_change(result: Any) -> bool:
    kind = type(result)
    if issubclass(kind, tuple):
        return any(map(_can_change, result))
    is_container = issubclass(kind, dict | list | set | deque | types.SimpleNamespace | np.ndarray)
    is_tensor = hasattr(kind, "data_ptr")
    is_object = is_own(kind.__module__) or hasattr(kind, "state_dict")
    is_closure = kind is types.FunctionType and is_own(result.__globals__.get("__name__"))
    return is_container or is_tensor or is_object or is_closure or _moves_on(result)


def _content(value: Any, depth: int = 0) -> Any:
    """Return a plain value that changes when this one is changed in place."""
    if isinstance(value, holders.PLAIN):
        return repr(value)
    if isinstance(value, np.ndarray):
        return zlib.crc32(value.tobytes())
    if hasattr(type(value), "data_ptr"):
        return None if value.is_inference() else value._version
    return [_content(part, depth + 1) for part in _parts(value)] if depth < _DEPTH else None


def _moves_on(value: Any, depth: int = 0) -> bool:
    """Say whether it holds a random generator or an iterator, which no second call gives back."""
    if holders.RandomState.holds(value):
        return True
    if hasattr(type(value), "__next__"):
        return not holders.is_output(value)
    return depth < _DEPTH and any(_moves_on(part, depth + 1) for part in _parts(value))


def _parts(value: Any) -> list[Any]:
    kind = type(value)
    parts = [part for _, part in holders.passed_through(value)]
    if issubclass(kind, dict | list | set | deque):
        parts += value.values() if isinstance(value, dict) else value
    elif kind is types.FunctionType and is_own(value.__globals__.get("__name__")):
        parts += closure_of(value).values()
    elif is_own(kind.__module__) or kind is types.SimpleNamespace:
        parts += holders.Attributes().entries(value).values()
    return parts
