"""What a submission keeps on the PyTorch model, besides its parameters and buffers."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from algoray.runner.checkpoint.snapshot import is_users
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


def _modules(container: nn.Module) -> dict[str, nn.Module]:
    """Return the modules by name. Compiled wrappers pass attributes on, so they need none."""
    inner = container._modules.get("_orig_mod") or container
    named = {f"module:{n}": module for n, module in torch_sharding.bare(container).named_modules()}
    return {**named, _CONTAINER: inner}


def _users_hooks(container: nn.Module) -> Iterator[Any]:
    owners = [(module, _HOOKS) for module in dict.fromkeys(_modules(container).values())]
    for owner, tables in (*owners, *((p, _TENSOR_HOOKS) for p in container.parameters())):
        for hook in (h for name in tables for h in (getattr(owner, name, None) or {}).values()):
            if is_users(getattr(getattr(hook, "func", hook), "__module__", None)):
                yield hook


class ModelAttributes:
    """Knows a model as it was built, and as `init_optimizer_state` left it."""

    def __init__(self, container: nn.Module) -> None:
        self._built = {name: dict(vars(module)) for name, module in _modules(container).items()}
        self.note_fresh(container)

    def note_fresh(self, container: nn.Module) -> None:
        """Take note of what a resume will find in place."""
        model, modules = torch_sharding.bare(container), _modules(container)
        self.modules = set(modules)
        self.tensors = {n for n, _ in (*model.named_parameters(), *model.named_buffers())}
        self._entries = {
            name: {key for t in _TABLES for key, v in getattr(module, t).items() if v is not None}
            for name, module in modules.items()
        }
        # What is registered on DDP itself is not among the model's tensors, so it is saved here.
        self._entries[_CONTAINER] = {"module"}
        self._hooks = list(_users_hooks(container))
        self._differed: dict[str, set[str]] = {}
        self._differed = {name: set(found) for name, found in self._changes(container).items()}

    def _changes(self, container: nn.Module) -> dict[str, dict[str, Any]]:
        modules, changes = _modules(container), {}
        for name, module in modules.items():
            if name not in self.modules or (name == _CONTAINER and module is modules["module:"]):
                continue
            built, differed = self._built.get(name, {}), self._differed.get(name, ())
            found = {
                key: value
                for key, value in vars(module).items()
                if key not in ("training", *_TABLES, *_HOOKS)
                and (key in differed or _differs(built, key, value, name == _CONTAINER))
            }
            for table in _TABLES:
                entries = getattr(module, table).items()
                if late := {
                    k: v for k, v in entries if k not in self._entries[name] and v is not None
                }:
                    found[table] = late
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
        return (changes, self._hooks, bool(changes) and wrapped) if changes or self._hooks else ()

    def late_hooks(self, container: nn.Module) -> list[str]:
        late = (hook for hook in _users_hooks(container) if hook not in self._hooks)
        return [f"the hook {getattr(hook, '__name__', type(hook).__name__)}" for hook in late]

    def restore(self, container: nn.Module, state: tuple[Any, ...]) -> None:
        modules = _modules(container)
        changes, _, was_wrapped = state or ({}, (), False)
        if not was_wrapped and "module:" in changes:
            # With one worker there was no DDP, so the submission may look for these on either.
            own = {k: v for k, v in changes["module:"].items() if k not in self._built["module:"]}
            changes = {**changes, _CONTAINER: own}
        for name, found in changes.items():
            for key, value in found.items():
                if key in _TABLES:
                    getattr(modules[name], key).update(value)
                elif key == _DELETED:
                    for deleted in value:
                        vars(modules[name]).pop(deleted, None)
                else:
                    vars(modules[name])[key] = value
            self._differed.setdefault(name, set()).update(found.keys() - {*_TABLES, _DELETED})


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
