"""The functions of the public API."""

import importlib
import os
from dataclasses import replace
from typing import Any, Literal

from algoray.runner import frameworks, spec
from algoray.runner.config import RunConfig, build_config
from algoray.runner.errors import unknown
from algoray.runner.facts import Framework
from algoray.runner.result import Result
from algoray.workloads.registry import build_workload, find_facts

PathLike = str | os.PathLike[str]


def run(
    workload: str | None = None,
    framework: Framework | None = None,
    submission: PathLike | None = None,
    *,
    config: PathLike | None = None,
    quiet: bool = False,
    **options: Any,
) -> Result:
    """Train one trial and return its result; a missed target is a result, not an error.

    The options are the flags of `algoray run`, with underscores. `hparams` is a file or a dict.
    """
    from algoray.cluster.running import plan_trial, run_plan

    given = _given(options, workload=workload, framework=framework, submission=submission)
    return run_plan(plan_trial(build_config(RunConfig, given, config)), quiet=quiet)


def _given(options: dict[str, Any], **named: Any) -> dict[str, Any]:
    """Return what was really given, with each `no_x` turned into `x`."""
    given = {name: value for name, value in {**options, **named}.items() if value is not None}
    for name in [name for name in given if name.startswith("no_")]:
        given[name.removeprefix("no_")] = not given.pop(name)
    return given


def load_workload(
    name: str, framework: Framework, *, size: Literal["full", "tiny"] = "full", **switches: Any
) -> spec.Workload:
    """Return the object that submissions see; it needs neither Ray nor data.

    `switches` replace the workload's own attributes, as `use_specaug=False` does for speech.
    """
    facts = find_facts(name, size)
    for switch in switches.keys() - facts.attributes.keys():
        raise unknown(f"attribute of {name}", switch, facts.attributes)
    return build_workload(replace(facts, attributes={**facts.attributes, **switches}), framework)


def mesh() -> Any:
    """Return this process's global mesh: a JAX `Mesh` or a PyTorch `DeviceMesh`, axis `batch`."""
    family = frameworks.family(frameworks.active())
    return importlib.import_module(f"algoray.trainers.{family}_mesh").mesh()
