"""Making `algoperf` and `algorithmic_efficiency` importable for a while, without installing."""

import importlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

PACKAGES = ("algoperf", "algorithmic_efficiency")
_OURS = {
    "spec": "algoray.runner.spec",
    "pytorch_utils": "algoray.compat.torch_setup",
    "jax_sharding_utils": "algoray.compat.jax_layouts",
    "jax_utils": "algoray.workloads.common.jax_layers",
    "random_utils": "algoray.compat.random_keys",
    "param_utils": "algoray.compat.parameters",
}


class _Importer:
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        package, _, member = name.partition(".")
        if package not in PACKAGES or (member and member not in _OURS):
            return None
        return ModuleSpec(name, self, is_package=not member)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if member := module.__name__.partition(".")[2]:
            # Both names must give the very same module, so the empty one is swapped for it.
            sys.modules[module.__name__] = importlib.import_module(_OURS[member])


def take_modules(packages: Sequence[str]) -> dict[str, ModuleType]:
    """Remove these packages and their members from the imported modules, and return them."""
    names = [name for name in sys.modules if name.partition(".")[0] in packages]
    return {name: sys.modules.pop(name) for name in names}


@contextmanager
def official_names() -> Iterator[None]:
    """Serve our modules under the official names, even where the official runner is installed."""
    hidden, importer = take_modules(PACKAGES), _Importer()
    sys.meta_path.insert(0, importer)
    try:
        yield
    finally:
        sys.meta_path.remove(importer)
        take_modules(PACKAGES)
        sys.modules.update(hidden)
