"""Timing steps on whatever the options point to."""

import functools
import importlib.util
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from algoray.launch.run import check_here, launcher_for, plan_trial, trains_here
from algoray.runner.errors import UsageError
from algoray.runner.frameworks import default_framework, family
from algoray.runner.options.config import Options, RunConfig, build_config
from algoray.runner.records.calibration import Calibration
from algoray.runner.system import storage
from algoray.runner.system.children import call_in_child
from algoray.runner.system.files import require_writable
from algoray.trials.bench import steps
from algoray.trials.driver.layout import lay_out
from algoray.trials.driver.monitor import View
from algoray.trials.driver.planning import read_submission
from algoray.trials.in_process import InProcess
from algoray.trials.messages import Layout
from algoray.trials.plan import Plan
from algoray.trials.run import run_job
from algoray.trials.sweep.planning import expand_workloads
from algoray.trials.worker.context import Answer, Job
from algoray.trials.worker.step_timing import Length
from algoray.workloads.registry import distinct_names


def plan_timings(workloads: Sequence[str], options: Mapping[str, Any], *, both: bool) -> list[Plan]:
    """Return a plan for each workload and framework; `both` refuses to go on with only one."""
    given = build_config(Options, {k: v for k, v in options.items() if k != "set"})
    wanted = (
        [given.framework]
        if given.framework
        else read_submission(given.submission).traits.frameworks
    )
    if both and len(wanted) < 2:
        raise UsageError("--check compares two frameworks. Leave out --framework and --submission.")
    if not both and trains_here(given):
        wanted = [name for name in wanted if importlib.util.find_spec(family(name))] or wanted
    # The seed is fixed, so that two measurements see the same batches.
    configs = (
        build_config(RunConfig, {**options, "workload": workload, "framework": name, "seed": 0})
        for workload in distinct_names(workloads)
        for name in wanted or [default_framework()]
    )
    return [plan_trial(config) for config in configs]


def time_plans(plans: Sequence[Plan], length: Length, view: View) -> Iterator[dict[str, Any]]:
    """Yield each plan's figures."""
    return _answers(plans, lambda plan: functools.partial(steps.measure, plan, length), view)


def calibrate_all(
    names: Sequence[str], options: Mapping[str, Any], view: View
) -> list[Calibration]:
    """Calibrate each workload, and keep the figures in the results' root."""
    given = ({**options, "workload": name, "seed": 0} for name in expand_workloads(names))
    plans = [plan_trial(build_config(RunConfig, values)) for values in given]
    if not storage.is_remote(out := plans[0].config.out):
        require_writable(Path(out), "--out")
    return list(_answers(plans, lambda plan: functools.partial(steps.calibrate, plan), view))


def _answers(
    plans: Sequence[Plan], job_of: Callable[[Plan], Job[Answer]], view: View
) -> Iterator[Answer]:
    """Yield each plan's answer, from jobs that run one after another, each in fresh processes."""
    for plan in plans:
        check_here(plan)
    with launcher_for(plans[0].config, [], None) as launcher:
        for plan in plans:
            view.say(f"Timing {plan.config.workload} in {plan.framework}.")
            layout = lay_out(plan, launcher.nodes(plan.config))
            if plan.config.in_process:
                # In a child, since JAX would keep the GPU's memory from whatever is timed next.
                yield call_in_child(functools.partial(_alone, job_of(plan), layout, plan, view))
            else:
                yield run_job(job_of(plan), launcher, layout, plan.config, view)


def _alone(job: Job[Answer], layout: Layout, plan: Plan, view: View) -> Answer:
    return run_job(job, InProcess(), layout, plan.config, view)
