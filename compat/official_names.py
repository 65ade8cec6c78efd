"""Making `algoperf` and `algorithmic_efficiency` importable for a while, without installing."""

import importlib
import importlib.abc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from algoray.compat import official_workloads

PACKAGES = ("algoperf", "algorithmic_efficiency")
OURS = {
    "spec": "algoray.runner.spec",
    "pytorch_utils": "algoray.compat.torch_setup",
    "jax_sharding_utils": "algoray.compat.jax_layouts",
    "jax_utils": "algoray.workloads.common.jax_layers",
    "random_utils": "algoray.compat.random_keys",
    "param_utils": "algoray.compat.parameters",
}


class MissingOfficialModuleError(ModuleNotFoundError):
    """It has no `name`, or `from algoperf import x` would swallow its message."""


class Alias(importlib.abc.Loader):
    """Loads a name as the very module that another name gives."""

    def __init__(self, original: Callable[[], ModuleType]) -> None:
        self._original = original

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._original()


def may_come_from_a_fork(member: Sequence[str]) -> bool:
    """Say whether a project's own `algoperf` may supply this module.

    Not its models: they are not the ones being trained, so `isinstance` would quietly say no.
    """
    name = ".".join(member)
    if not member or member[0] in OURS or official_workloads.members_of(name) is not None:
        return False
    return member[0] != "workloads" or not member[-1].endswith(("model", "models"))


class _Importer(importlib.abc.Loader):
    def __init__(self, from_fork: Callable[[str], Alias | None]) -> None:
        self._from_fork = from_fork

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        package, _, member = name.partition(".")
        if package not in PACKAGES:
            return None
        if member in OURS:
            return ModuleSpec(name, Alias(lambda: importlib.import_module(OURS[member])))
        if not member or official_workloads.members_of(member) is not None:
            return ModuleSpec(name, self, is_package=True)
        if alias := self._from_fork(name):
            return ModuleSpec(name, alias)
        raise MissingOfficialModuleError(
            f"algoray does not have the official runner's {name}. It has {', '.join(OURS)} and the "
            "workloads' classes. Copy what you need into your project, under another name."
        )

    def exec_module(self, module: ModuleType) -> None:
        vars(module).update(official_workloads.members_of(module.__name__.partition(".")[2]) or {})


def take_modules(packages: Sequence[str]) -> dict[str, ModuleType]:
    """Remove these packages and their members from the imported modules, and return them."""
    names = [name for name in list(sys.modules) if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def official_names(from_fork: Callable[[str], Alias | None] = lambda _: None) -> Iterator[None]:
    """Serve our modules under the official names, even where the official runner is installed."""
    hidden, importer = take_modules(PACKAGES), _Importer(from_fork)
    sys.meta_path.insert(0, importer)
    try:
        yield
    finally:
        sys.meta_path.remove(importer)
        take_modules(PACKAGES)
        sys.modules.update(hidden)
