"""What can be told of an optimizer without importing it, and so before any GPU is taken."""

import ast
from dataclasses import dataclass
from pathlib import Path

from algoray.algorithms.optimizer import Reference
from algoray.compat.code.bundle import Bundle, gather, gather_module
from algoray.runner.errors import UsageError
from algoray.runner.facts import Framework

_LIBRARIES: dict[str, Framework] = {"torch": "pytorch", "optax": "jax", "jax": "jax"}


@dataclass(frozen=True)
class OptimizerSource:
    # Dotted, which tells it from a built-in algorithm; it names the results' folder.
    name: str
    # None for an installed one.
    bundle: Bundle | None
    # None where only the user can say.
    framework: Framework | None


def name_of_optimizer(reference: Reference) -> str:
    home = Path(reference.home).stem if reference.in_file else reference.home
    return f"{home}.{reference.attribute}"


def read_source(reference: Reference, stored: Bundle | None = None) -> OptimizerSource:
    """Return the optimizer's name, code and framework; `stored` is a trial's copy of the code."""
    name, path = name_of_optimizer(reference), Path(reference.home).expanduser()
    if reference.in_file and not (stored or path.is_file()):
        raise UsageError(f"The optimizer's file {reference.home} does not exist. Check the path.")
    bundle = stored or (gather(path) if reference.in_file else gather_module(reference.home))
    if bundle is None:
        return OptimizerSource(name, None, _LIBRARIES.get(reference.home.partition(".")[0]))
    found = {_LIBRARIES.get(name) for tree in bundle.trees().values() for name in _imports(tree)}
    found.discard(None)
    framework = found.pop() if len(found) == 1 else None
    return OptimizerSource(name, bundle, framework)


def _imports(tree: ast.Module) -> set[str]:
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom) and not node.level:
            names.add(node.module or "")
    return {name.partition(".")[0] for name in names}
