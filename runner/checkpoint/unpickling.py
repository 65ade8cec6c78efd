"""Putting a pickled state back, into the objects of a fresh one."""

import importlib
import io
import pickle
import types
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from algoray.runner.checkpoint.sharing import ADDRESS_OF, array_view
from algoray.runner.checkpoint.snapshot import Codec, Origin, closure_of, is_record
from algoray.runner.errors import UsageError
from algoray.runner.system.credentials import FROM_ENVIRONMENT, restored


def _function(code: types.CodeType, module: str, closure: Any) -> types.FunctionType:
    return types.FunctionType(code, vars(importlib.import_module(module)), closure=closure)


def _set_each(owner: Any, attributes: Mapping[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(owner, name, value)


def array_ops(array: Callable[..., Any], others: Mapping[str, Any]) -> dict[str, Any]:
    """Return the steps that restore NumPy arrays and cells; `others` are the framework's."""

    def view(base: Any, *form: Any) -> np.ndarray:
        memory = base if isinstance(base, np.ndarray) else others["host_bytes"](base)
        return array_view(memory, *form)

    return {
        "numpy": array,
        "transposed": lambda *stored: array(*stored).T,
        "view": view,
        "cell": types.CellType,
        "set_cell": lambda cell, held: setattr(cell, "cell_contents", held[0]),
        **others,
    }


def _set_cells(function: Any, cells: Mapping[int, Any]) -> None:
    for index, content in cells.items():
        function.__closure__[index].cell_contents = content


def _set_attributes(record: Any, attributes: Mapping[str, Any]) -> None:
    vars(record).clear()
    vars(record).update(attributes)


def _is_hashed_by_identity(value: Any) -> bool:
    kind: Any = type(value)
    return kind.__hash__ in (None, object.__hash__)


def _release(value: Any) -> None:
    """Drop the arrays and containers of an object whose content is about to be replaced."""

    def is_heavy(item: Any) -> bool:
        return isinstance(item, dict | list | tuple) or hasattr(type(item), "__dlpack__")

    if isinstance(value, types.FunctionType):
        _set_cells(
            value, {index: None for index, item in closure_of(value).items() if is_heavy(item)}
        )
    elif is_record(value) and _is_hashed_by_identity(value):
        vars(value).update({name: None for name, item in vars(value).items() if is_heavy(item)})


class Reader:
    """Unpickles a state into the objects of a fresh one."""

    def __init__(
        self,
        origin: Origin,
        codec: Codec,
        fixtures: Mapping[str, Any],
        homes: Mapping[str, Any],
        blob: Callable[[str], Any],
        used: Collection[int] | None,
        refilled: Collection[int],
        find: Callable[[str], Any],
    ) -> None:
        """Hold on to no more of the fresh state than is `used`, so that it can be freed."""
        self.blob, self._find = blob, find
        numbered = dict(enumerate(origin.objects()))
        kept = numbered if used is None else {number: numbered.get(number) for number in used}
        self._places: dict[Any, Any] = {**kept, **homes}
        for number in refilled:
            _release(numbered.get(number))
        ops = {
            "fresh": self.fresh,
            "new": object.__new__,
            "set_attributes": _set_attributes,
            "set_cells": _set_cells,
            "function": _function,
            "set_each": _set_each,
            **array_ops(self.array, codec.ops(self)),
        }
        self._named = {**fixtures, **{f"op:{name}": op for name, op in ops.items()}}

    def array(self, digest: str, dtype: Any, shape: tuple[int, ...]) -> Any:
        return self.blob(digest).view(dtype).reshape(shape)

    def fresh(self, home: tuple[str | int, str]) -> Any:
        place, kind = home
        if type(found := self._places.get(place)).__name__ != kind:
            raise UsageError(
                f"The checkpoint expects a {kind} where init_optimizer_state now gives a "
                f"{type(found).__name__}. Resume with the library versions of the first attempt."
            )
        return found

    def loads(self, pickled: bytes) -> list[Any]:
        """Return the values that `Writer.dumps` was given."""
        named, find, stream = self._named, self._find, io.BytesIO(pickled)

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: str | tuple[str, Any]) -> Any:
                if isinstance(name, str):
                    return named[name]
                if name[0] == FROM_ENVIRONMENT:
                    return restored(name[1])
                return ADDRESS_OF[name[0]](name[1]) if name[0] in ADDRESS_OF else find(name[0])

        unpickler, values = Unpickler(stream), []
        while stream.tell() < len(pickled):
            values.append(unpickler.load())
        return values
