"""The functions of the public API."""

import importlib
from typing import Any, Literal

from algoray.runner import frameworks, spec
from algoray.runner.facts import Framework
from algoray.workloads.registry import build_workload, find_facts


def load_workload(
    name: str, framework: Framework, *, size: Literal["full", "tiny"] = "full"
) -> spec.Workload:
    """Return the object that submissions see; it needs neither Ray nor data."""
    return build_workload(find_facts(name, size), framework)


def mesh() -> Any:
    """Return this process's global mesh: a JAX `Mesh` or a PyTorch `DeviceMesh`, axis `batch`."""
    family = frameworks.family(frameworks.active())
    return importlib.import_module(f"algoray.trainers.{family}_mesh").mesh()
