"""Finding workloads by name: each folder's `facts.py` lists its own in `WORKLOADS`."""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from algoray.runner.errors import UsageError, require_modules, unknown
from algoray.runner.facts import Facts, Faults, Framework, Setup
from algoray.runner.frameworks import family, require_framework
from algoray.workloads.common.workload import BaseWorkload


def base_names() -> list[str]:
    """Return the workloads that are not variants."""
    return sorted(path.parent.name for path in Path(__file__).parent.glob("*/facts.py"))


def base_name(name: str) -> str:
    """Return the workload of which this is a variant, else the name itself."""
    return max((base for base in base_names() if name.startswith(base)), key=len, default=name)


def _listed(base: str) -> Sequence[Facts[Any]]:
    listed: Sequence[Facts[Any]] = importlib.import_module(
        f"algoray.workloads.{base}.facts"
    ).WORKLOADS
    return listed


def all_facts() -> list[Facts[Any]]:
    """Return every workload and variant at full size."""
    return [facts for base in base_names() for facts in _listed(base)]


def find_facts(
    name: str,
    size: Literal["full", "tiny"] = "full",
    official_faults: Faults = "keep",
    framework: Framework | None = None,
) -> Facts[Any]:
    """Return the facts of a workload or variant."""
    if size not in ("full", "tiny"):
        raise UsageError(f"Unknown size {size!r}. Choose from: full, tiny.")
    if (base := base_name(name)) in base_names():
        for facts in _listed(base):
            if facts.name == name:
                sized = facts.shrink(facts) if size == "tiny" else facts
                return replace(sized, official_faults=official_faults).in_framework(framework)
    raise unknown("workload", name, (facts.name for facts in all_facts()))


def build_workload(
    facts: Facts[Any], framework: Framework, setup: Setup | None = None
) -> BaseWorkload[Any]:
    """Return the object that submissions see."""
    require_framework(framework)
    require_modules(facts.needs, f"The workload {facts.name}")
    facts = facts.in_framework(framework)
    module = f"algoray.workloads.{base_name(facts.name)}.{family(framework)}_model"
    workload: BaseWorkload[Any] = importlib.import_module(module).Workload(facts, setup or Setup())
    return workload
