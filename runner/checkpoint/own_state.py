"""State that the user's code keeps beside `optimizer_state`: in globals, classes and functions.

A resume imports the code and calls `init_optimizer_state` again, so most of that exists anew. Each
object that is then found gets a name, which is the way to it. A checkpoint stores only the entries
that have changed since, and a resume puts them into the object of the same name. So a constant,
such as the rank, is never stored, and whatever refers to an object still does.
"""

import argparse
import dataclasses
import importlib
import pickle
import sys
import types
import weakref
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from algoray.runner.checkpoint import caches, holders
from algoray.runner.checkpoint.holders import PLAIN, Holder
from algoray.runner.checkpoint.snapshot import (
    Codec,
    Origin,
    is_importable,
    is_opaque,
    is_own,
    is_users,
    weakly,
)
from algoray.runner.errors import UsageError

# What these keep inside their callables is caches, and no state of the training.
_FRAMEWORKS = {"torch", "jax", "jaxlib", "optax", "flax", "numpy"}
_watching: "weakref.WeakSet[OwnState]" = weakref.WeakSet()


def note_import(module: types.ModuleType) -> None:
    """Take note of a module of the user's as it is before any step has used it."""
    for state in _watching:
        state.add_late(module)


@dataclass(eq=False)
class _Node:
    name: str
    # For messages.
    label: str
    value: Any
    holder: Holder
    marks: Mapping[Any, Any] = dataclasses.field(default_factory=dict)


class Change(NamedTuple):
    """What has become of one object; a checkpoint holds it as a plain tuple."""

    name: str
    entries: dict[Any, Any]
    removed: list[Any]
    # All keys, if their order is not what the other two would leave.
    order: list[Any] | None


class Changes(NamedTuple):
    changes: list[Change]
    # Tensors and objects that the writer restores in place by itself, once it has seen them.
    in_place: list[Any]
    lost: list[str]


class _Tensor(Holder):
    """Memory of the framework's, which the codec stores."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def fingerprints(self, value: Any) -> Mapping[Any, Any]:
        return {"": self._codec.fingerprint(value)}


class OwnState:
    def __init__(
        self,
        packages: Collection[str],
        origin: Origin,
        codec: Codec,
        named: Iterable[Any],
        workload: Any,
        built_with: Collection[str],
    ) -> None:
        """Survey the modules of these packages, and what the state's `origin` cannot store.

        The `named` objects are the runner's. `built_with` has the workload's own attributes.
        """
        self._packages, self._origin, self._codec = packages, origin, codec
        self._runners = {id(value): weakly(value) for value in named}
        self._nodes: dict[int, _Node] = {}
        self._by_name: dict[str, _Node] = {}
        self._of_the_state: list[Callable[[], Any]] = []
        self._opaque = {id(reference()) for reference in origin.opaque}
        self.late_modules: list[str] = []
        modules = [m for name, m in sorted(sys.modules.copy().items()) if self._is_watched(name)]
        roots = [*map(_root_of, modules)]
        for number, value in enumerate(reference() for reference in origin.opaque):
            name = getattr(value, "__name__", type(value).__name__)
            roots.append((f"state:{number}", f"{name}{{}} in optimizer_state", value))
        for kind in origin.classes:
            roots.append((f"class:{kind.__qualname__}", f"{kind.__name__}{{}}", kind))
        self._survey(roots, first=_workloads(workload, built_with) if modules else None)
        _watching.add(self)

    def _is_watched(self, module: str) -> bool:
        return module.partition(".")[0] in self._packages

    def add_late(self, module: types.ModuleType) -> None:
        if self._is_watched(module.__name__):
            self.late_modules.append(module.__name__)
            self._survey([_root_of(module)])

    def add_models(self, attributes: Mapping[str, Any]) -> None:
        """Watch the model's attributes too; last, so that all else keeps its name."""
        self._survey(
            (f"model:{way}", f"model.{_literal(way)}{{}}", v) for way, v in attributes.items()
        )

    def _survey(self, roots: Iterable[tuple[str, str, Any]], first: _Node | None = None) -> None:
        """Name all that the roots lead to, each by the shortest way."""
        waiting = deque((name, label, "", value) for name, label, value in roots)
        found = []
        if first:
            found.append(first)
            self._nodes[id(first.value)] = self._by_name[first.name] = first
            waiting += (("workload", first.label, *to) for to in first.holder.inner(first.value))
        while waiting:
            root, label, way, value = waiting.popleft()
            if issubclass(type(value), PLAIN) or id(value) in self._nodes:
                continue
            if id(value) in self._runners and self._runners[id(value)]() is value:
                continue
            inner = holders.passed_through(value)
            if holder := self._holder_of(value):
                name = root + way
                while name in self._by_name:
                    name += "'"  # A cell and what it holds have one way.
                node = _Node(name, label.format(way + "{}"), value, holder)
                found.append(node)
                self._nodes[id(value)] = self._by_name[name] = node
                inner = holder.inner(value)
                if is_own(type(value).__module__):
                    waiting.append((root, label, f"{way}.__class__", type(value)))
                    if isinstance(value, dict | list | set | deque) and hasattr(value, "__dict__"):
                        waiting.append((root, label, f"{way}.__dict__", vars(value)))
            waiting += ((root, label, way + _literal(step), to) for step, to in inner)
        for node in found:
            entries = node.holder.fingerprints(node.value)
            node.marks = {key: self._mark(entry) for key, entry in entries.items()}

    def _holder_of(self, value: Any) -> Holder | None:
        kind = type(value)
        if self._origin.number(value) is not None:
            is_closure = kind is types.FunctionType and is_users(value.__globals__.get("__name__"))
            if is_closure or id(value) not in self._opaque:
                self._of_the_state.append(weakly(value))
                return _ClosureOfTheState() if is_closure else None
        if issubclass(kind, types.ModuleType):
            return holders.Attributes() if self._is_own_module(value) else None
        if issubclass(kind, type):
            return holders.ClassAttributes() if is_own(value.__module__) else None
        if kind is caches.WRAPPER and _wraps_own_code(value):
            return caches.Cache()
        if kind is types.CellType:
            return holders.Cell()
        if issubclass(kind, dict):
            return holders.Items()
        if issubclass(kind, list | deque | set | bytearray):
            return holders.Members()
        if kind is np.ndarray:
            return holders.ArrayValues()
        if holders.RandomState.holds(value):
            return holders.RandomState()
        if self._codec.homes_in("", value):
            return _Tensor(self._codec)
        if issubclass(kind, tuple) or any(holders.passed_through(value)):
            return None
        return self._holder_of_object(value)

    def _is_own_module(self, module: types.ModuleType) -> bool:
        # Code that is loaded by its path has a name of its own choice, and is in no table.
        name = vars(module).get("__name__", "")
        by_path = "__file__" in vars(module) and sys.modules.get(name) is not module
        return self._is_watched(name) or by_path

    def _holder_of_object(self, value: Any) -> Holder | None:
        kind = type(value)
        is_function = kind is types.FunctionType
        home = value.__globals__.get("__name__") if is_function else kind.__module__
        package = str(home).partition(".")[0]
        if package == "algoray" and not hasattr(kind, "state_dict"):
            return None  # Of our own objects, only a copy of the model is the user's state.
        is_foreign = package in _FRAMEWORKS or package in sys.stdlib_module_names
        # A library's callable counts where the state holds it, as a schedule or a rule.
        looks_inside = is_own(home) or package not in sys.modules
        looks_inside |= id(value) in self._opaque and callable(value) and not is_foreign
        if is_function and looks_inside:
            return holders.FunctionAttributes()
        is_record = issubclass(kind, types.SimpleNamespace | argparse.Namespace)
        is_record |= hasattr(kind, "state_dict") or dataclasses.is_dataclass(kind)
        if looks_inside or is_record or (callable(value) and _wraps_own_code(value)):
            return holders.Attributes()
        if hasattr(kind, "__dlpack__") or hasattr(kind, "__jax_array__"):
            return None
        if hasattr(kind, "__next__") and not holders.is_output(value):
            return holders.Position() if _pickled(value) is None else None
        return Holder() if is_opaque(value) else None

    def _mark(self, entry: Any) -> Any:
        """Return what tells later whether an entry is the same, without keeping arrays alive."""
        kind = type(entry)
        if issubclass(kind, PLAIN) or kind is frozenset:
            return _Value(entry)
        if issubclass(kind, tuple):
            return tuple(map(self._mark, tuple.__iter__(entry)))
        if node := self._nodes.get(id(entry)):
            return node
        if hasattr(kind, "__next__") and (pickled := _pickled(entry)):
            return _Pickled(pickled)  # Such as a counter, which is replaced once it has moved.
        return weakly(entry)

    def _is_same(self, mark: Any, entry: Any) -> bool:
        if isinstance(mark, _Value):
            then = mark.value
            return then is entry or (type(then) is type(entry) and bool(then == entry))
        if isinstance(mark, _Pickled):
            return hasattr(type(entry), "__next__") and mark.pickled == _pickled(entry)
        if isinstance(mark, tuple):
            if not issubclass(type(entry), tuple) or len(entry) != len(mark):
                return False
            return all(map(self._is_same, mark, tuple.__iter__(entry)))
        if isinstance(mark, _Node):
            return self._nodes.get(id(entry)) is mark
        return entry is not None and mark() is entry

    def _forget_garbage(self) -> None:
        """Let go of what nothing else refers to, such as arrays that a step has replaced."""
        for key, node in list(self._nodes.items()):
            if sys.getrefcount(node.value) <= 2:  # The node's reference, and the call's own.
                del self._nodes[key], self._by_name[node.name]
                node.value, node.marks = None, {}

    def changes(self, can_store: Callable[[Any], bool]) -> Changes:
        """Return all that is no longer as a resume would make it."""
        self._forget_garbage()
        held = (reference() for reference in self._of_the_state)
        found = Changes([], [value for value in held if value is not None], [])
        for node in list(self._nodes.values()):
            now, marks = node.holder.fingerprints(node.value), node.marks
            changed = [k for k in now if k not in marks or not self._is_same(marks[k], now[k])]
            removed = [key for key in marks if key not in now]
            left = [key for key in marks if key in now] + [key for key in now if key not in marks]
            reordered = node.holder.ordered and any(map(_differ, left, now))
            if not (changed or removed or reordered):
                continue
            if isinstance(node.holder, _Tensor):
                found.in_place.append(node.value)
            elif not node.holder.restorable:
                found.lost.append(f"the position of {_shown(node.label, '')}")
            else:
                entries, kept = node.holder.entries(node.value), {}
                for key in changed:
                    if node.holder.can_put(node.value, key) and can_store((key, entries[key])):
                        kept[key] = entries[key]
                    elif isinstance(node.holder, caches.Cache) and isinstance(key, tuple):
                        if node.holder.is_state(key, entries[key]):
                            found.lost.append(f"the cached result of {_shown(node.label, '')}")
                    elif not _is_tool(entries[key]):
                        found.lost.append(_shown(node.label, _step_to(node.holder, key)))
                order = list(now) if reordered else None
                found.changes.append(Change(node.name, kept, removed, order))
        return found

    def homes(self) -> dict[str, Any]:
        """Return the framework's objects by the names under which they are restored in place."""
        tensors = (node for node in self._nodes.values() if isinstance(node.holder, _Tensor))
        pairs = (self._codec.homes_in(f"own:{node.name}", node.value) for node in tensors)
        return {name: value for homes in pairs for name, value in homes.items()}

    def arrays(self) -> list[np.ndarray]:
        return [node.value for node in self._nodes.values() if type(node.value) is np.ndarray]

    def name_of(self, value: Any) -> str | None:
        """Return the name by which a pickle refers to the object, unless it has a better one."""
        node = self._nodes.get(id(value))
        if node is None or isinstance(node.holder, _Tensor):
            return None
        if issubclass(type(value), types.FunctionType | type) and is_importable(value):
            return None
        return node.name if self._origin.number(value) is None else None

    def find(self, name: str) -> Any:
        return self._node(name).value

    def _node(self, name: str) -> _Node:
        if name not in self._by_name:
            raise UsageError(
                f"Cannot resume: the checkpoint holds {name.partition(':')[2] or name}, which the "
                "code does not make now. Use the workers and library versions of the first attempt."
            )
        return self._by_name[name]

    def import_again(self, modules: Iterable[str]) -> None:
        """Import what an earlier attempt imported only as it trained."""
        for name in modules:
            importlib.import_module(name)

    def apply(self, changes: Iterable[Change]) -> None:
        for change in changes:
            node = self._node(change.name)
            holder, value = node.holder, node.value
            for key in change.removed:
                holder.remove(value, key)
            for key, entry in change.entries.items():
                holder.put(value, key, entry)
            for key in change.order or ():
                if key in value:
                    value[key] = value.pop(key)


class _ClosureOfTheState(holders.FunctionAttributes):
    """The state's own pickle refills its cells, so they are not looked into here."""

    def inner(self, value: Any) -> Iterator[tuple[str, Any]]:
        return holders.Attributes.inner(self, value)


@dataclass(frozen=True, slots=True)
class _Value:
    value: Any


@dataclass(frozen=True, slots=True)
class _Pickled:
    pickled: bytes


def _differ(one: Any, other: Any) -> bool:
    return one is not other and not (isinstance(one, (*PLAIN, tuple)) and one == other)


def _pickled(value: Any) -> bytes | None:
    try:
        return pickle.dumps(value)
    except Exception:
        return None


def _wraps_own_code(value: Any) -> bool:
    wrapped = getattr(value, "__dict__", {}).get("__wrapped__")
    return is_own(getattr(wrapped, "__module__", None))


def _root_of(module: types.ModuleType) -> tuple[str, str, Any]:
    file = Path(vars(module).get("__file__") or "").name
    return f"{module.__name__}:", f"{{}} in {_literal(file)}", module


def _workloads(workload: Any, built_with: Collection[str]) -> _Node:
    """Return the node of the attributes that a submission has added to the workload, or may set."""
    plain = {name for name in built_with if isinstance(vars(workload).get(name, ()), PLAIN[:5])}
    settable = {name for name in plain if not name.startswith("_")}

    def wanted(name: str) -> bool:
        return name in settable or not (name in built_with or hasattr(type(workload), name))

    return _Node("workload", "workload{}", workload, holders.Attributes(wanted))


def _literal(text: str) -> str:
    """Labels are filled in with `format`, and a key may hold braces."""
    return text.replace("{", "(").replace("}", ")")


def _step_to(holder: Holder, key: Any) -> str:
    if isinstance(holder, holders.Items):
        return f"[{key!r:.40}]"
    return f".{key}" if key else ""


def _shown(label: str, step: str) -> str:
    return label.format(step).removeprefix(".")


def _is_tool(value: Any, depth: int = 0) -> bool:
    """Say whether something that cannot be stored is only a means, which the code makes again.

    A compiled function, a log file and a library's handle are; numbers beside them are not.
    """
    kind = type(value)
    if issubclass(kind, dict | list | tuple | set | deque):
        members = value.values() if isinstance(value, dict) else value
        return depth < 8 and all(_is_tool(member, depth + 1) for member in members)
    if holders.is_output(value):
        return True
    holds_values = issubclass(kind, (*PLAIN, np.ndarray)) or hasattr(kind, "__dlpack__")
    has_state = hasattr(kind, "__next__") or hasattr(kind, "state_dict") or is_own(kind.__module__)
    is_closure = kind is types.FunctionType and is_own(value.__globals__.get("__name__"))
    return not (holds_values or has_state or is_closure)
