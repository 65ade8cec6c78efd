"""What a submission keeps on the PyTorch model, besides its parameters and buffers."""

import gc
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from algoray.runner.checkpoint.snapshot import is_own, is_users
from algoray.trainers import torch_sharding

_PLAIN = (bool, int, float, str, type(None))
_TABLES = ("_parameters", "_buffers", "_modules")
_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TENSOR_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")
# What submissions set on DDP. Its other attributes describe the running process.
_SETTINGS = ("require_backward_grad_sync", "broadcast_buffers")
# What DDP adds to itself once it is running.
_DDP_MARKS = ("_authoritative_rank", "_static_graph_delay_allreduce_enqueued")
_CONTAINER = "container"
# Among a module's changes, the names of attributes that a resume would bring back.
_DELETED = "deleted attributes"
# All of its submodules, once one has been replaced or removed.
_SUBMODULES = "all submodules"
# Hooks of these packages come and go with the number of workers.
_RUNNERS_HOOKS = ("algoray.", "torch.distributed", "torch.nn.parallel")
_EVERY_MODULE_HAS = frozenset(vars(nn.Module()))


def _modules(container: nn.Module) -> dict[str, nn.Module]:
    """Return the modules by name. Compiled wrappers pass attributes on, so they need none."""
    inner = container._modules.get("_orig_mod") or container
    named = {f"module:{n}": module for n, module in torch_sharding.bare(container).named_modules()}
    return {**named, _CONTAINER: inner}


def _home_of(hook: Any) -> str:
    return getattr(getattr(hook, "func", hook), "__module__", None) or ""


def _hooks(container: nn.Module) -> Iterator[tuple[dict[int, Any], int, Any]]:
    """Yield each hook's table, its key there, and the hook."""
    owners = [(module, _HOOKS) for module in dict.fromkeys(_modules(container).values())]
    for owner, tables in (*owners, *((p, _TENSOR_HOOKS) for p in container.parameters())):
        for table in (getattr(owner, name, None) or {} for name in tables):
            for key, hook in table.items():
                if not _home_of(hook).startswith(_RUNNERS_HOOKS):
                    yield table, key, hook


def _handle(table: Any, key: int) -> RemovableHandle:
    handle = RemovableHandle(table)
    handle.id = key
    return handle


def _own_attributes(module: nn.Module) -> dict[str, Any]:
    """Return those that may be state; what a library keeps under a private name is its cache."""
    is_theirs = any(is_own(kind.__module__) for kind in type(module).__mro__)
    private = "__" if is_theirs else "_"
    return {
        key: value
        for key, value in vars(module).items()
        if key not in _EVERY_MODULE_HAS and not key.startswith(private)
    }


def _entries(module: nn.Module, table: str) -> dict[str, Any]:
    return {key: entry for key, entry in getattr(module, table).items() if entry is not None}


class ModelAttributes:
    """Knows a model as it was built, and as `init_optimizer_state` left it."""

    def __init__(self, container: nn.Module) -> None:
        # Without the tables, so that a submodule which is replaced is freed.
        self._built = {
            name: vars(module) | dict.fromkeys(_TABLES)
            for name, module in _modules(container).items()
        }
        self.note_fresh(container)

    def note_fresh(self, container: nn.Module) -> None:
        """Take note of what a resume will find in place."""
        model, modules = torch_sharding.bare(container), _modules(container)
        self._modules = weakref.WeakValueDictionary(modules)
        del self._modules[_CONTAINER]
        self._submodules = {
            name: {key: weakref.ref(one) for key, one in _entries(module, "_modules").items()}
            for name, module in self._modules.items()
        }
        self._fresh = {name: _own_attributes(module) for name, module in self._modules.items()}
        self.tensors = {n for n, _ in (*model.named_parameters(), *model.named_buffers())}
        self._entries = {
            name: {key for table in _TABLES for key in _entries(module, table)}
            for name, module in modules.items()
        }
        # What is registered on DDP itself is not among the model's tensors, so it is saved here.
        self._entries[_CONTAINER] = {"module"}
        hooks = list(_hooks(container))
        self._hooks = [hook for _, _, hook in hooks if is_users(_home_of(hook))]
        self._handles = {key: _handle(table, key) for table, key, _ in hooks}
        self._differed: dict[str, set[str]] = {}
        self._differed = {name: set(found) for name, found in self._changes(container).items()}

    def fixtures(self) -> dict[str, Any]:
        """Return what a resume finds in place, by the name that it has there."""
        handles = {f"hook:{index}": one for index, one in enumerate(self._handles.values())}
        return {**self._modules, **handles}

    def handle_like(self, handle: RemovableHandle) -> RemovableHandle | None:
        """Return the fixture that removes the same hook, unless a step has added that."""
        return self._handles.get(handle.id)

    def built_with(self) -> dict[str, Any]:
        return {
            f"{name.removeprefix('module:')}.{key}".lstrip("."): value
            for name, attributes in self._fresh.items()
            for key, value in attributes.items()
            if value is self._built.get(name, {}).get(key)
        }

    def _changes(self, container: nn.Module) -> dict[str, dict[str, Any]]:
        modules, changes = {**self._modules, _CONTAINER: _modules(container)[_CONTAINER]}, {}
        for name, module in modules.items():
            if name == _CONTAINER and module is modules["module:"]:
                continue
            built, fresh = self._built.get(name, {}), self._fresh.get(name, {})
            differed = {*self._differed.get(name, ())}
            differed.update(key for key in fresh if _is_replaced(module, key, fresh[key]))
            found = {
                key: value
                for key, value in vars(module).items()
                if key not in ("training", *_TABLES, *_HOOKS)
                and (key in differed or _differs(built, key, value, name == _CONTAINER))
            }
            for table in _TABLES:
                entries = _entries(module, table).items()
                if late := {k: v for k, v in entries if k not in self._entries[name]}:
                    found[table] = late
            now = _entries(module, "_modules")
            then = self._submodules.get(name, {}).items()
            if any(key not in now or now[key] is not one() for key, one in then):
                found[_SUBMODULES] = dict(module._modules)
            if gone := sorted(key for key in differed if key not in vars(module)):
                found[_DELETED] = gone
            if found:
                changes[name] = found
        return changes

    def state(self, container: nn.Module) -> tuple[Any, ...]:
        """Return what must be saved; nothing, if the model has been left alone.

        Hooks are among it for their closures, which may share objects with the optimizer's state.
        """
        changes = self._changes(container)
        wrapped = _modules(container)[_CONTAINER] is not torch_sharding.bare(container)
        state = changes, self._hooks, bool(changes) and wrapped
        handles = self._handles.values()
        if removed := [one for one in handles if one.id not in (one.hooks_dict_ref() or ())]:
            return *state, removed
        return state if changes or self._hooks else ()

    def lost(self, container: nn.Module) -> list[str]:
        """Name the changes that `restore` cannot make again."""
        lost = [
            f"the hook {getattr(hook, '__name__', type(hook).__name__)}"
            for _, key, hook in _hooks(container)
            if key not in self._handles and is_own(_home_of(hook))
        ]
        now = _modules(container)
        if any(now.get(name) is not module for name, module in self._modules.items()):
            gc.collect()  # A module that nothing uses any longer is no loss.
        for name, module in self._modules.items():
            way = name.replace("module:", "model.", 1).removesuffix(".")
            tensors = _entries(module, "_parameters") | _entries(module, "_buffers")
            # Tensors are restored by their names, which have changed with the module's place.
            if tensors and now.get(name) is not module:
                lost.append(f"the move of {way}")
            gone = self._entries[name] - self._submodules[name].keys() - tensors.keys()
            lost += (f"the removal of {way}.{key}" for key in sorted(gone))
        return lost

    def restore(self, container: nn.Module, state: tuple[Any, ...]) -> None:
        modules = _modules(container)
        changes, _, was_wrapped, *removed = state or ({}, (), False)
        for handle in removed[0] if removed else ():
            handle.remove()
        if not was_wrapped and "module:" in changes:
            # With one worker there was no DDP, so the submission may look for these on either.
            own = {k: v for k, v in changes["module:"].items() if k not in self._built["module:"]}
            own.pop(_SUBMODULES, None)
            changes = {**changes, _CONTAINER: own}
        for name, found in changes.items():
            for key, value in found.items():
                if key in _TABLES:
                    getattr(modules[name], key).update(value)
                elif key == _SUBMODULES:
                    modules[name]._modules.clear()
                    modules[name]._modules.update(value)
                elif key == _DELETED:
                    for deleted in value:
                        vars(modules[name]).pop(deleted, None)
                else:
                    vars(modules[name])[key] = value
            attributes = found.keys() - {*_TABLES, _DELETED, _SUBMODULES}
            self._differed.setdefault(name, set()).update(attributes)


def _is_replaced(module: nn.Module, key: str, fresh: Any) -> bool:
    if key not in vars(module):
        return True
    value = vars(module)[key]
    return value is not fresh and not (isinstance(value, _PLAIN) and isinstance(fresh, _PLAIN))


def _differs(built: Mapping[str, Any], key: str, value: Any, wrapper: bool) -> bool:
    if key not in built:
        # PyTorch's compiler and DDP leave marks of their own.
        return not (key.startswith("_") and ("dynamo" in key or key in _DDP_MARKS))
    if wrapper and key not in _SETTINGS:
        return False
    if isinstance(value, _PLAIN):
        return type(value) is not type(built[key]) or value != built[key]
    return value is not built[key] and isinstance(value, torch.Tensor)


def modes(container: nn.Module) -> dict[str, bool]:
    """Return which modules are in training mode."""
    return {name: module.training for name, module in _modules(container).items()}


def set_modes(container: nn.Module, saved: Mapping[str, bool]) -> None:
    for name, module in _modules(container).items():
        module.training = saved.get(name, module.training)
