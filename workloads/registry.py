"""Finding workloads by name: each folder's `facts.py` lists its own in `WORKLOADS`."""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from algoray.runner.errors import UsageError, require_modules, unknown
from algoray.runner.facts import Facts, Faults, Framework, Setup, Size
from algoray.runner.frameworks import family, require_framework
from algoray.workloads.common.workload import BaseWorkload
from algoray.workloads.custom import loading
from algoray.workloads.custom.describing import facts_of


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
    size: Size = "full",
    official_faults: Faults = "keep",
    framework: Framework | None = None,
) -> Facts[Any]:
    """Return the facts of a workload or variant, or of a user's own by its path or name."""
    if size not in get_args(Size):
        raise unknown("size", size, get_args(Size))
    if (base := base_name(name)) in base_names() and not name.lower().endswith(".py"):
        for facts in _listed(base):
            if facts.name == name:
                sized = _of_size(facts, size)
                return replace(sized, official_faults=official_faults).in_framework(framework)
    elif origin := loading.find_origin(name):
        own = facts_of(origin)
        if (base := base_name(own.name)) in base_names():
            raise UsageError(
                f"The name {own.name!r} would be taken for {base} or a variant of it. Begin it "
                f"otherwise, as in my_{own.name}."
            )
        return replace(
            own if size == "tiny" else _of_size(own, size), official_faults=official_faults
        )
    raise unknown("workload", name, [*(facts.name for facts in all_facts()), *loading.installed()])


def _of_size(facts: Facts[Any], size: Size) -> Facts[Any]:
    if size == "full":
        return facts
    if (change := facts.shrink if size == "tiny" else facts.small) is None:
        having = ", ".join(other.name for other in all_facts() if other.small)
        raise UsageError(f"{facts.name} has no --size small; {having} has. Use full or tiny.")
    return change(facts)


def distinct_names(given: Sequence[str]) -> list[str]:
    """Return the names of these workloads, or refuse two of the user's own that share one."""
    found: dict[str, loading.Origin | None] = {}
    for each in given:
        facts = find_facts(each)
        origin = origin_of(facts)
        other = found.setdefault(facts.name, origin)
        if origin and other and origin.sha256 != other.sha256:
            raise UsageError(
                f"{other.place} and {origin.place} both define a workload named {facts.name!r}, "
                "and their results would share a folder. Give each its own name."
            )
    return list(found)


def origin_of(facts: Facts[Any]) -> loading.Origin | None:
    """Return what another process needs to know a workload of the user's own."""
    return facts.model if isinstance(facts.model, loading.Origin) else None


def build_workload(
    facts: Facts[Any], framework: Framework, setup: Setup | None = None
) -> BaseWorkload[Any]:
    """Return the object that submissions see."""
    require_framework(framework)
    require_modules(facts.needs, f"The workload {facts.name}")
    facts = facts.in_framework(framework)
    folder = "custom" if origin_of(facts) else base_name(facts.name)
    module = f"algoray.workloads.{folder}.{family(framework)}_model"
    workload: BaseWorkload[Any] = importlib.import_module(module).Workload(facts, setup or Setup())
    return workload
