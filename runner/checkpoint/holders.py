"""The kinds of object in which Python code can keep state, and how each is read and refilled."""

import functools
import inspect
import io
import pickle
import random
import types
import zlib
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from algoray.runner.checkpoint.sharing import ADDRESSES_FROM

PLAIN = (bool, int, float, complex, str, bytes, type(None), np.generic)


class Holder:
    """Shows an object as entries by key. This one has none, and only keeps its identity."""

    # Whether the order of the entries is part of the state.
    ordered = False
    # Whether a change can be put back.
    restorable = True

    def entries(self, value: Any) -> Mapping[Any, Any]:
        return {}

    def inner(self, value: Any) -> Iterator[tuple[str, Any]]:
        """Yield what the object leads to, each with the way there."""
        return ((f".{key}", entry) for key, entry in self.entries(value).items())

    def fingerprints(self, value: Any) -> Mapping[Any, Any]:
        """Return what is compared in the place of the entries."""
        return self.entries(value)

    def can_put(self, value: Any, key: Any) -> bool:
        return True

    def put(self, value: Any, key: Any, entry: Any) -> None:
        raise NotImplementedError

    def remove(self, value: Any, key: Any) -> None:
        raise NotImplementedError


class Items(Holder):
    ordered = True

    def entries(self, value: Any) -> Mapping[Any, Any]:
        return dict(value.items())

    def inner(self, value: Any) -> Iterator[tuple[str, Any]]:
        for index, (key, entry) in enumerate(value.items()):
            is_address = isinstance(key, int) and key >= ADDRESSES_FROM
            is_stable = isinstance(key, PLAIN) and not is_address
            yield f"[{key!r}]" if is_stable else f"[key {index}]", entry

    def put(self, value: Any, key: Any, entry: Any) -> None:
        value[key] = entry

    def remove(self, value: Any, key: Any) -> None:
        del value[key]


def _is_pythons(name: Any) -> bool:
    """Python keeps its own things under such names, and PyTorch's compiler its caches."""
    return not isinstance(name, str) or name.startswith(("__", "_abc_")) or "dynamo" in name


class Attributes(Holder):
    """Those of a module or an object, slots included; `wanted` chooses among their names."""

    def __init__(self, wanted: Callable[[str], bool] = lambda name: True) -> None:
        self._wanted = wanted

    def entries(self, value: Any) -> Mapping[Any, Any]:
        found = dict(getattr(value, "__dict__", {}))
        for name, slot in _slots(type(value)).items():
            with suppress(AttributeError):
                found[name] = slot.__get__(value)
        return {k: v for k, v in found.items() if not _is_pythons(k) and self._wanted(k)}

    def inner(self, value: Any) -> Iterator[tuple[str, Any]]:
        yield from super().inner(value)
        if "__wrapped__" in getattr(value, "__dict__", ()):
            yield ".__wrapped__", vars(value)["__wrapped__"]

    def put(self, value: Any, key: Any, entry: Any) -> None:
        if slot := _slots(type(value)).get(key):
            slot.__set__(value, entry)
        else:
            vars(value)[key] = entry

    def remove(self, value: Any, key: Any) -> None:
        if slot := _slots(type(value)).get(key):
            slot.__delete__(value)
        else:
            del vars(value)[key]


def _slots(kind: type) -> dict[str, Any]:
    having = (base for base in kind.__mro__ if "__slots__" in vars(base))
    members = (item for base in having for item in vars(base).items())
    return {name: slot for name, slot in members if isinstance(slot, types.MemberDescriptorType)}


class ClassAttributes(Holder):
    def entries(self, value: Any) -> Mapping[Any, Any]:
        return {name: entry for name, entry in vars(value).items() if not _is_pythons(name)}

    def inner(self, value: Any) -> Iterator[tuple[str, Any]]:
        for name, entry in vars(value).items():
            if not _is_pythons(name) or isinstance(entry, types.FunctionType):
                yield f".{name}", entry
        yield ".__bases__", value.__bases__

    def put(self, value: Any, key: Any, entry: Any) -> None:
        type.__setattr__(value, key, entry)

    def remove(self, value: Any, key: Any) -> None:
        type.__delattr__(value, key)


class FunctionAttributes(Attributes):
    """A function's attributes and default arguments; each cell of its closure is a holder too."""

    _DEFAULTS = ("__defaults__", "__kwdefaults__")

    def entries(self, value: Any) -> Mapping[Any, Any]:
        return {**super().entries(value), **{name: getattr(value, name) for name in self._DEFAULTS}}

    def inner(self, value: Any) -> Iterator[tuple[str, Any]]:
        yield from super().inner(value)
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            yield f".{name}", cell

    def put(self, value: Any, key: Any, entry: Any) -> None:
        setattr(value, key, entry)


class Cell(Holder):
    def entries(self, value: Any) -> Mapping[Any, Any]:
        try:
            return {"": value.cell_contents}
        except ValueError:
            return {}  # A variable that has no value yet.

    def inner(self, value: Any) -> Iterator[tuple[str, Any]]:
        return (("", entry) for entry in self.entries(value).values())

    def put(self, value: Any, key: Any, entry: Any) -> None:
        value.cell_contents = entry

    def remove(self, value: Any, key: Any) -> None:
        del value.cell_contents


class Members(Holder):
    """A list, a deque, a set or a bytearray, which is refilled whole."""

    def entries(self, value: Any) -> Mapping[Any, Any]:
        return {"": frozenset(value) if isinstance(value, set) else tuple(value)}

    def inner(self, value: Any) -> Iterator[tuple[str, Any]]:
        members = value if isinstance(value, list | deque) else ()
        return ((f"[{index}]", member) for index, member in enumerate(members))

    def put(self, value: Any, key: Any, entry: Any) -> None:
        value.clear()
        (value.update if isinstance(value, set) else value.extend)(entry)


class ArrayValues(Holder):
    def entries(self, value: Any) -> Mapping[Any, Any]:
        return {"": np.array(value)}

    def inner(self, value: Any) -> Iterator[tuple[str, Any]]:
        if isinstance(value.base, np.ndarray):
            yield ".base", value.base

    def fingerprints(self, value: Any) -> Mapping[Any, Any]:
        if not value.flags.writeable:
            return {}
        if value.dtype.hasobject:
            return {"": tuple(value.flat)}
        return {"": zlib.crc32(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)}

    def put(self, value: Any, key: Any, entry: Any) -> None:
        np.copyto(value, entry)


class RandomState(Holder):
    """A random generator of Python's, NumPy's or PyTorch's."""

    @staticmethod
    def holds(value: Any) -> bool:
        kind = type(value)
        if (kind.__module__, kind.__name__) == ("torch._C", "Generator"):
            return True
        is_generator = issubclass(kind, np.random.Generator | np.random.RandomState | random.Random)
        return is_generator and not issubclass(kind, random.SystemRandom)

    def entries(self, value: Any) -> Mapping[Any, Any]:
        if isinstance(value, np.random.Generator):
            return {"": value.bit_generator.state}
        return {"": value.getstate() if isinstance(value, random.Random) else value.get_state()}

    def inner(self, value: Any) -> Iterator[tuple[str, Any]]:
        return iter(())

    def fingerprints(self, value: Any) -> Mapping[Any, Any]:
        state = self.entries(value)[""]
        return {"": pickle.dumps(state.numpy() if hasattr(state, "numpy") else state)}

    def put(self, value: Any, key: Any, entry: Any) -> None:
        if isinstance(value, np.random.Generator):
            value.bit_generator.state = entry
        else:
            (value.setstate if isinstance(value, random.Random) else value.set_state)(entry)


class Position(Holder):
    """A generator, or another iterator that cannot be pickled. Once it has moved, it is lost."""

    restorable = False

    def fingerprints(self, value: Any) -> Mapping[Any, Any]:
        if isinstance(value, io.IOBase):
            with suppress(OSError, ValueError):
                return {"": value.closed or value.tell()}
        elif isinstance(value, types.GeneratorType):
            state = inspect.getgeneratorstate(value)
            if state in (inspect.GEN_CREATED, inspect.GEN_CLOSED):
                return {"": state}
        return {"": object()}  # Nothing tells whether it has moved.


def is_output(value: Any) -> bool:
    """Say whether it is a file that is written to, whose position is no state of the training."""
    return issubclass(type(value), io.IOBase) and (value.closed or value.writable())


def passed_through(value: Any) -> Iterator[tuple[str, Any]]:
    """Yield what an object that cannot change leads to."""
    kind = type(value)
    if issubclass(kind, tuple):
        yield from ((f"[{index}]", member) for index, member in enumerate(tuple.__iter__(value)))
        return
    names: tuple[str, ...] = ()
    if kind is functools.partial:
        names = "func", "args", "keywords"
    elif kind is types.MethodType:
        names = "__self__", "__func__"
    elif kind is types.BuiltinMethodType:
        names = ("__self__",)
    elif kind in (staticmethod, classmethod):
        names = ("__func__",)
    elif kind is property:
        names = ("fget",)
    yield from ((f".{name}", getattr(value, name)) for name in names)
