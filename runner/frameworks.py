"""Choosing a framework by name, without importing it."""

import importlib.util
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from algoray.runner.errors import UsageError, require_modules, unknown
from algoray.runner.facts import Framework

_MODULES: dict[Framework, tuple[str, ...]] = {
    "jax": ("jax", "flax", "optax"),
    "pytorch": ("torch",),
}
_active: Framework | None = None


def family(framework: Framework) -> str:
    """Return the prefix of the files that may import the framework, which is also its extra."""
    return _MODULES[framework][0]


def require_framework(framework: Framework) -> None:
    """Refuse a framework that is unknown or not installed."""
    if framework not in _MODULES:
        raise unknown("framework", framework, _MODULES)
    needs = dict.fromkeys(_MODULES[framework], family(framework))
    require_modules(needs, f"--framework {framework}")


def default_framework() -> Framework:
    """Return JAX where it is installed, else PyTorch."""
    for framework, modules in _MODULES.items():
        if all(importlib.util.find_spec(module) for module in modules):
            return framework
    raise UsageError(
        "Neither JAX nor PyTorch is installed. Install algoray's [jax] or [torch] extra: "
        "in a checkout, pip install '.[jax]'"
    )


@contextmanager
def activated(framework: Framework) -> Iterator[None]:
    """Record the framework in which this process trains, until the block ends."""
    global _active
    before, _active = _active, framework
    try:
        yield
    finally:
        _active = before


def active() -> Framework:
    """Return the framework of the running trial; outside one, the one that is in use."""
    if _active:
        return _active
    return "pytorch" if "torch" in sys.modules and "jax" not in sys.modules else default_framework()
