"""Reading a checkpoint as plain values, without the submission that wrote it."""

import io
import pickle
import re
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from pathlib import Path
from typing import Any

from algoray.runner.checkpoint.blobs import read_blob
from algoray.runner.checkpoint.sharing import ADDRESS_OF
from algoray.runner.checkpoint.snapshot import is_own
from algoray.runner.checkpoint.unpickling import array_ops
from algoray.runner.system.credentials import FROM_ENVIRONMENT, with_placeholders

_loading = ContextVar("loading", default=False)


class SavedObject:
    """Stands for an object whose code is not at hand; it has that object's attributes.

    One that was made from values, as a named tuple is, has them as `args`.
    """

    def __new__(cls, *args: Any, **_: Any) -> "SavedObject":
        made = super().__new__(cls)
        vars(made).update({"args": args} if args else {})
        return made

    def __setstate__(self, state: Any) -> None:
        for part in state if isinstance(state, tuple) else [state]:
            vars(self).update(part if isinstance(part, dict) else {"state": part} if part else {})

    def __setitem__(self, key: Any, value: Any) -> None:
        vars(self).setdefault("items", {})[key] = value

    def extend(self, items: list[Any]) -> None:
        vars(self).setdefault("items", []).extend(items)

    def __call__(self, *args: Any, **_: Any) -> Any:
        if _loading.get():
            return SavedObject(*args)  # It stands for a class, of which the pickle makes an object.
        raise TypeError(f"A checkpoint does not hold the code of {type(self).__name__}.")

    def __repr__(self) -> str:
        return f"<saved {type(self).__name__}: {', '.join(vars(self))}>"


def _stand_in(name: str) -> type[SavedObject]:
    return type(name.rpartition(".")[2], (SavedObject,), {})


class PlainReader:
    def __init__(self, folder: Path, contents: Mapping[str, Any]) -> None:
        self.folder, self.ranks = folder, contents["ranks"]
        self.blob = partial(read_blob, folder, contents["index"])

    def array(self, digest: str, dtype: Any, shape: tuple[int, ...]) -> Any:
        return self.blob(digest).view(dtype).reshape(shape)

    def load(self, digest: str, framework_ops: Mapping[str, Callable[..., Any]]) -> Any:
        """Return what a rank pickled; objects of `init_optimizer_state` become `SavedObject`s."""
        ops: dict[str, Any] = {
            "fresh": lambda home: _stand_in(home[1])(),
            "new": object.__new__,
            "set_attributes": lambda record, attributes: record.__dict__.update(attributes),
            "set_cells": lambda function, cells: setattr(function, "closure", cells),
            "function": lambda *_: _stand_in("function")(),
            "set_each": lambda function, attributes: None,
            **array_ops(self.array, framework_ops),
        }
        # Objects that the user's code also holds by a name of its own.
        copies: dict[str, Any] = {}

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, name: str | tuple[str, Any]) -> Any:
                if isinstance(name, tuple) and name[0] in ADDRESS_OF:
                    return ADDRESS_OF[name[0]](name[1])
                if isinstance(name, tuple) and name[0] == FROM_ENVIRONMENT:
                    return with_placeholders(name[1])
                if isinstance(name, tuple):
                    if name[1] is not None:
                        copies[name[0]] = name[1]
                    return copies.get(name[0], _stand_in("object")())
                return ops[name[3:]] if name.startswith("op:") else _stand_in(name)()

            def find_class(self, module: str, name: str) -> Any:
                if (module, name) == ("builtins", "getattr"):
                    return lambda owner, member: getattr(owner, member, _stand_in(member)())
                if module.startswith("cloudpickle") and name != "_builtin_type":
                    # Functions and classes that were stored with their code.
                    if name.startswith("_make_skeleton"):
                        return lambda *_: _stand_in("object")
                    return lambda *_: _stand_in("function")()
                if module.startswith("jax") and re.search("sharding|mesh", name, re.IGNORECASE):
                    return _stand_in(name)  # It would need the trial's devices.
                try:
                    return _stand_in(name) if is_own(module) else super().find_class(module, name)
                except (ImportError, AttributeError):
                    return _stand_in(name)

        token = _loading.set(True)
        try:
            return Unpickler(io.BytesIO(self.blob(digest).tobytes())).load()
        finally:
            _loading.reset(token)
