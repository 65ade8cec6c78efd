"""Pickling any optimizer state; `unpickling.py` puts it back.

A resume calls `init_optimizer_state` again, so everything that it made exists anew: closures,
optimizers, compiled functions, process groups. A snapshot therefore refers to those objects by
their place in that fresh state, and stores only what may have changed inside them. Objects made
later are pickled as usual. Arrays go to the framework's `Codec`.
"""

import contextlib
import functools
import hashlib
import io
import os
import pickle
import sys
import types
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import cloudpickle
import numpy as np

from algoray.runner.checkpoint.blobs import Fetch
from algoray.runner.checkpoint.sharing import (
    ADDRESSES_FROM,
    Region,
    Sharing,
    Span,
    span_of_array,
    views_among,
)
from algoray.runner.errors import TrialError
from algoray.runner.system.credentials import FROM_ENVIRONMENT, Credentials

if TYPE_CHECKING:
    from algoray.runner.checkpoint.unpickling import Reader

# Submissions are loaded below this name; see `compat/code/importing.py`.
SUBMISSION_PACKAGE = "algoray_submission"
# A workload of the user's own is loaded below this name and a hash.
WORKLOAD_PACKAGE = "algoray_workload_"
PROTOCOL = 5
_COPIED = (dict, list, set, np.ndarray)


class Op:
    """A step of restoring. It is stored by name, so that our code may move between releases."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self) -> None:
        """Pickle insists on something callable."""


class Codec(Protocol):
    """A framework's part in a checkpoint; it serves one save or one restore."""

    def contents(self, state: Any) -> tuple[Any, Any]:
        """Return what must be equal on all ranks for another worker count, and the rest."""

    def fixtures(self, state: Any) -> Mapping[str, Any]:
        """Return the objects that are referred to by name and never stored."""

    def homes(self, state: Any) -> Mapping[str, Any]:
        """Return the objects that are stored, and restored in place under their name."""

    def reduce(self, value: Any, writer: "Writer") -> Any:
        """Return pickle's recipe for an object of the framework, or None for any other."""

    def homes_in(self, name: str, value: Any) -> Mapping[str, Any]:
        """Return `homes` for a tensor that can change in place, and nothing for any other."""

    def fingerprint(self, value: Any) -> Any:
        """Return a plain value that changes with such a tensor."""

    def pointer_of(self, value: Any) -> int:
        """Return a tensor's `data_ptr`, and 0 for anything else."""

    def span_of(self, value: Any) -> Span | None:
        """Return where an object of the framework lies, if it is memory on the host."""

    def ops(self, reader: "Reader") -> Mapping[str, Callable[..., Any]]: ...

    def save_sharded(self, folder: Path) -> None: ...

    def load_sharded(self, folder: Path) -> None: ...

    def note_fresh(self, state: Any) -> None:
        """Take note of the state that `init_optimizer_state` has just returned."""

    def kept_on_model(self, state: Any) -> Mapping[str, Any]:
        """Return the attributes that the model was built with, which may change in place."""

    def unsaved(self, state: Any) -> list[str]:
        """Name what the state has gained since then that no checkpoint can hold."""

    def emptied(self, fresh: Any) -> Any:
        """Return as much of a fresh state as `adopt` needs."""

    def adopt(self, fresh: Any, shared: Any, own: Any) -> Any:
        """Return the state to train on, from the two parts that `contents` gave."""


def is_users(module: str | None) -> bool:
    return (module or "").startswith(SUBMISSION_PACKAGE)


def is_own(module: str | None) -> bool:
    """Say whether the module is the user's, a workload's included."""
    return (module or "").startswith((SUBMISSION_PACKAGE, WORKLOAD_PACKAGE))


def is_importable(value: Any) -> bool:
    found: Any = sys.modules.get(getattr(value, "__module__", None) or "")
    for part in str(getattr(value, "__qualname__", "?")).split("."):
        found = getattr(found, part, None)
    return found is value


def is_record(value: Any) -> bool:
    """Say whether the object is its attributes, and matters enough to be restored in place."""
    kind: Any = type(value)
    return (
        (is_users(kind.__module__) or hasattr(kind, "state_dict"))
        and hasattr(value, "__dict__")
        and not isinstance(value, dict | list | set | tuple | type)
        and kind.__reduce_ex__ is object.__reduce_ex__
        and kind.__reduce__ is object.__reduce__
        and not any(vars(base).get("__slots__") for base in kind.__mro__)
    )


def is_opaque(value: Any) -> bool:
    """Say whether the object holds code or a resource rather than values."""
    if isinstance(value, types.MethodType | types.ModuleType | functools.partial):
        return False
    if callable(value):
        return not is_importable(value)
    try:
        value.__reduce_ex__(PROTOCOL)
    except Exception:
        return True
    return False


def weakly(value: Any) -> Callable[[], Any]:
    try:
        # Weakly, or state that the submission has replaced would stay in memory.
        return weakref.ref(value)
    except TypeError:
        return lambda: value


class Origin:
    """The objects of the state that `init_optimizer_state` returned, numbered in a fixed order."""

    def __init__(self) -> None:
        self._numbers: dict[int, int] = {}
        self._objects: list[Callable[[], Any]] = []
        # A digest of the fresh state without its arrays' values.
        self.outline = ""
        # What it holds that checkpoints before version 3 lost without a note, if anything.
        self.once_lost: str | None = None
        # The objects that come back as new, whatever has happened inside them.
        self.opaque: list[Callable[[], Any]] = []
        # Those of the user's objects; one that is defined in a function is found nowhere else.
        self.classes: dict[type, None] = {}

    @classmethod
    def survey(cls, state: Any, codec: Codec, fixtures: Mapping[str, Any]) -> "Origin":
        origin = cls()
        writer = Writer(origin, codec, fixtures, codec.homes(state), None)
        origin.outline = hashlib.sha256(writer.dumps(codec.contents(state)[0])).hexdigest()
        if views_among(writer.spans.values()):
            origin.once_lost = "NumPy arrays that share memory"
        return origin

    def add(self, value: Any) -> None:
        self._numbers[id(value)] = len(self._objects)
        self._objects.append(weakly(value))

    def number(self, value: Any) -> int | None:
        number = self._numbers.get(id(value))
        return number if number is not None and self._objects[number]() is value else None

    def objects(self) -> list[Any]:
        return [reference() for reference in self._objects]


class Writer:
    """Pickles a state. Without `add_blob` it only surveys a fresh one."""

    def __init__(
        self,
        origin: Origin,
        codec: Codec,
        fixtures: Mapping[str, Any],
        homes: Mapping[str, Any],
        add_blob: Callable[[Fetch], str] | None,
        name_of: Callable[[Any], str | None] = lambda value: None,
        sharing: Sharing | None = None,
    ) -> None:
        """`name_of` names the user's objects beside the state, and `sharing` is what an
        earlier writer has found out about the same values.
        """
        self._origin = origin
        self._codec = codec
        self._named = fixtures, homes  # Keeps the ids below in use.
        self._fixtures = {id(value): name for name, value in fixtures.items()}
        self._homes = {id(value): name for name, value in homes.items()}
        self._add_blob = add_blob
        self.surveying = add_blob is None
        # The numbers of the fresh objects that are referred to, and of those that are refilled.
        self.used: set[int] = set()
        self.refilled: set[int] = set()
        self._name_of, self.sharing = name_of, sharing or Sharing()
        # A reader without the user's code finds a pickle's first value whole, through copies of
        # the containers that have a name.
        self._copied: set[str] | None = None
        self._met: dict[int, Any] = {}
        self._large_numbers: set[int] = set()
        self._credentials = Credentials()
        # The memory on the host that has been met, by its owners' ids.
        self.spans: dict[int, Span] = {}

    def blob(self, fetch: Fetch) -> str:
        return self._add_blob(fetch) if self._add_blob else ""

    def home(self, value: Any) -> tuple[str | int, str] | None:
        """Return where the object's counterpart lies in a fresh state, if it has one."""
        place: str | int | None = self._homes.get(id(value))
        if place is None:
            if self.surveying and self._origin.number(value) is None:
                self._origin.add(value)
            if (place := self._origin.number(value)) is not None:
                self.used.add(place)
        return None if place is None else (place, type(value).__name__)

    def dumps(self, value: Any, *more: Any) -> bytes:
        """Return a pickle of the value, and after it those of `more`, which may refer into it."""
        stream = io.BytesIO()
        pickler = _Pickler(stream, self)
        self._copied = set()
        try:
            pickler.dump(value)
            self._copied = None
            for further in more:
                pickler.dump(further)
        except (TypeError, AttributeError, pickle.PicklingError, RecursionError) as error:
            raise TrialError(
                f"The optimizer state cannot be checkpointed: {error}. Create that object in "
                "init_optimizer_state, always return the model that you were given, or run with "
                "--keep-checkpoints 0."
            ) from None
        return stream.getvalue()

    def persistent_id(self, value: Any) -> Any:
        """Return what stands for the value in a pickle, unless it is stored itself."""
        if isinstance(value, Op):
            return f"op:{value.name}"
        if type(value) is int:
            return self._address(value)
        if type(value) in (str, bytes) and (pieces := self._credentials.pieces_of(value)):
            return FROM_ENVIRONMENT, pieces
        self._met[id(value)] = value
        if fixture := self._fixtures.get(id(value)):
            return fixture
        if (name := self._name_of(value)) is None:
            return None
        if self._copied is None or name in self._copied or type(value) not in _COPIED:
            return name, None
        self._copied.add(name)
        return name, value.copy()

    def _address(self, number: int) -> tuple[str, Any] | None:
        if number < ADDRESSES_FROM:
            return None
        self._large_numbers.add(number)
        return self.sharing.addresses.get(number)

    def addresses(self) -> dict[int, tuple[str, Any]]:
        """Return the numbers written so far that are an object's `id` or a tensor's `data_ptr`.

        Code keys its state by these, and a resume must give it those of the restored objects.
        """
        if not self._large_numbers:
            return {}
        found = {}
        for value in (*self._met.values(), *self._named[0].values(), *self._named[1].values()):
            if id(value) in self._large_numbers and not isinstance(value, tuple | str | bytes):
                found[id(value)] = "#id", value
            if (pointer := self._codec.pointer_of(value)) in self._large_numbers:
                found[pointer] = "#data_ptr", value
        return found

    def reduce(self, value: Any) -> Any:
        if span := self._codec.span_of(value):
            self.spans[id(value)] = span
        if recipe := self._codec.reduce(value, self):
            return recipe
        if value is os.environ:
            return getattr, (os, "environ")  # A copy would hold every variable.
        if isinstance(value, Region):
            size = value.end - value.start
            return Op("numpy"), (self.blob(value.as_bytes), np.dtype(np.uint8), (size,))
        if type(value) is np.ndarray and not value.dtype.hasobject:
            return self._reduce_array(value)
        if is_record(value):
            return self._reduce_record(value)
        if isinstance(value, types.FunctionType) and is_users(value.__globals__.get("__name__")):
            if is_importable(value):
                return None
            if home := self.home(value):
                self._refills(home)
                if self.surveying:
                    self._origin.opaque.append(weakly(value))
                return Op("fresh"), (home,), closure_of(value), None, None, Op("set_cells")
        known = self._origin.number(value) is not None
        if known or (self.surveying and is_opaque(value)):
            if isinstance(value, types.GeneratorType):
                self._origin.once_lost = "a generator"
            if not known:
                self._origin.opaque.append(weakly(value))
            return Op("fresh"), (self.home(value),)
        if isinstance(value, types.FunctionType | types.CellType):
            return _reduce_late_closure(value)
        if isinstance(value, weakref.ref):
            return weakref.ref, (value(),)
        return None

    def _reduce_array(self, array: np.ndarray) -> Any:
        self.spans[id(array)] = span_of_array(array)
        if view := self.sharing.views.get(id(array)):
            form = array.dtype, array.shape, array.strides, array.flags.writeable
            return Op("view"), (view.base, view.offset, *form)
        if array.flags.f_contiguous and not array.flags.c_contiguous and not self.surveying:
            # Products of matrices round differently in another order.
            return Op("transposed"), (self.blob(lambda: array.T), array.dtype, array.shape[::-1])
        return Op("numpy"), (self.blob(lambda: array), array.dtype, array.shape)

    def _refills(self, home: tuple[str | int, str]) -> None:
        if isinstance(home[0], int):
            self.refilled.add(home[0])

    def _reduce_record(self, value: Any) -> Any:
        attributes = dict(vars(value))
        if self.surveying and is_users(type(value).__module__):
            self._origin.classes[type(value)] = None
        if home := self.home(value):
            self._refills(home)
            return Op("fresh"), (home,), attributes, None, None, Op("set_attributes")
        if not hasattr(value, "state_dict"):
            return None
        # An optimizer's own pickling drops the attributes that a subclass adds.
        return Op("new"), (type(value),), attributes, None, None, Op("set_attributes")


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, stream: io.BytesIO, writer: Writer) -> None:
        self._writer = writer
        super().__init__(stream, PROTOCOL)

    def persistent_id(self, value: Any) -> Any:
        return self._writer.persistent_id(value)

    def reducer_override(self, value: Any) -> Any:
        return self._writer.reduce(value) or super().reducer_override(value)


def closure_of(function: types.FunctionType) -> dict[int, Any]:
    cells = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # A variable that has no value yet.
            cells[index] = cell.cell_contents
    return cells


def _reduce_late_closure(value: types.FunctionType | types.CellType) -> Any:
    """Keep a function that a step has made in its module, and its variables shared with others.

    cloudpickle would give it copies of both.
    """
    if isinstance(value, types.CellType):
        try:
            return Op("cell"), (), (value.cell_contents,), None, None, Op("set_cell")
        except ValueError:
            return Op("cell"), ()
    if "_torchdynamo_orig_callable" in vars(value) and not is_importable(value):
        raise TypeError(f"{value.__name__} was compiled in a step")
    module = value.__globals__.get("__name__")
    if not is_own(module) or is_importable(value):
        return None
    names = ("__name__", "__qualname__", "__defaults__", "__kwdefaults__")
    attributes = {name: getattr(value, name) for name in names} | vars(value)
    made = value.__code__, module, value.__closure__
    return Op("function"), made, attributes, None, None, Op("set_each")
