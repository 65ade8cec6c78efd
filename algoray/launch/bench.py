"""Timing steps on whatever the options point to."""

import functools
import importlib.util
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from algoray.cluster.connection import connected
from algoray.launch.run import check_here, known_nodes, launcher_for, plan_trial, trains_here
from algoray.runner.errors import UsageError
from algoray.runner.frameworks import default_framework, family
from algoray.runner.options.config import Options, RunConfig, build_config
from algoray.runner.system.children import call_in_child
from algoray.trials.bench import steps
from algoray.trials.driver.monitor import Monitor, View
from algoray.trials.driver.plan import read_entry
from algoray.trials.messages import Plan
from algoray.trials.run import lay_out
from algoray.trials.worker.step_timing import Length


def plan_timings(workloads: Sequence[str], options: Mapping[str, Any], *, both: bool) -> list[Plan]:
    """Return a plan for each workload and framework; `both` refuses to go on with only one."""
    given = build_config(Options, options)
    wanted = (
        [given.framework] if given.framework else read_entry(given.submission).traits.frameworks
    )
    if both and len(wanted) < 2:
        raise UsageError("--check compares two frameworks. Leave out --framework and --submission.")
    if not both and trains_here(given):
        wanted = [name for name in wanted if importlib.util.find_spec(family(name))] or wanted
    # The seed is fixed, so that two measurements see the same batches.
    configs = (
        build_config(RunConfig, {**options, "workload": workload, "framework": name, "seed": 0})
        for workload in dict.fromkeys(workloads)
        for name in wanted or [default_framework()]
    )
    return [plan_trial(config) for config in configs]


def time_plans(plans: Sequence[Plan], length: Length, view: View) -> Iterator[dict[str, Any]]:
    """Yield each plan's figures, measured one after another, each in fresh processes."""
    for plan in plans:
        check_here(plan)
    with nullcontext() if plans[0].config.in_process else connected(plans[0].config.address):
        for plan in plans:
            view.say(f"Timing {plan.config.workload} in {plan.framework}.")
            yield (
                _alone(plan, length, view)
                if plan.config.in_process
                else _on_ray(plan, length, view)
            )


def _alone(plan: Plan, length: Length, view: View) -> dict[str, Any]:
    # In a child, since JAX would keep the GPU's memory from whatever is timed next.
    layout = lay_out(plan, known_nodes(plan.config) or [])
    figures = call_in_child(functools.partial(steps.measure_alone, plan, length, layout))
    for warning in figures["warnings"]:
        view.say(f"Warning: {warning}")
    return figures


def _on_ray(plan: Plan, length: Length, view: View) -> dict[str, Any]:
    with launcher_for(plan.config, plan.entry, None) as launcher:
        monitor = Monitor(
            launcher.board, secrets.token_hex(6), lay_out(plan, launcher.nodes()), view
        )
        try:
            launcher.run(functools.partial(steps.measure, plan, length), plan.config, monitor)
        finally:
            launcher.board.clear(monitor.attempt)
    return dict(monitor.reports[0].answer)
