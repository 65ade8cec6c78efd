"""The jobs of `algoray bench step` and `algoray calibrate`, which time a workload's step."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from algoray.runner.data import Source
from algoray.runner.records.calibration import Calibration
from algoray.trials.plan import Plan
from algoray.trials.sources import open_source
from algoray.trials.worker import calibrating, preflight
from algoray.trials.worker.context import WorkerContext
from algoray.trials.worker.feed import choose_feed
from algoray.trials.worker.step_timing import Length, time_steps


def _opened(plan: Plan, context: WorkerContext) -> Source:
    context.enter("opening the data")
    return preflight.everywhere(context, lambda: open_source(plan.facts, plan.config))


def calibrate(plan: Plan, context: WorkerContext) -> Calibration:
    """Return a new calibration, which takes the place of any earlier one."""
    return calibrating.calibrate(plan, context, _opened(plan, context))


def measure(plan: Plan, length: Length, context: WorkerContext) -> dict[str, Any]:
    """Return one workload's figures in one framework; it is the job of every worker."""
    source = _opened(plan, context)
    feed, facts = choose_feed(plan, context, source), plan.facts
    timed = time_steps(plan, context, source, feed, length, with_parts=True)
    full_size = plan.config.size == "full"
    return {
        "workload": facts.name,
        "framework": plan.framework,
        **dataclasses.asdict(timed),
        "update_s": timed.step_s - timed.data_wait_s,
        "loader_workers": feed.loaders,
        "reference_step_s": facts.reference_step_s.get(plan.framework) if full_size else None,
        "official_batch_size": facts.batch_size,
        "step_hint": facts.step_hint,
        "projected_hours": timed.step_s * facts.step_hint / 3600,
        "budget_hours": facts.budget_s / 3600,
        "warnings": list(context.warnings),
    }


def framework_ratios(rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Return PyTorch's step time over JAX's, for each workload that has both."""
    times = {(row["workload"], row["framework"]): row["step_s"] for row in rows}
    return {
        workload: step_s / times[workload, "jax"]
        for (workload, framework), step_s in times.items()
        if framework == "pytorch" and (workload, "jax") in times
    }


def beyond(ratios: Mapping[str, float], tolerance: float) -> dict[str, float]:
    """Return the ratios that fail the official test, which allows 0.75 to 1.25.

    >>> beyond({"a": 0.74, "b": 0.75, "c": 1.25, "d": 1.26}, tolerance=0.25)
    {'a': 0.74, 'd': 1.26}
    """
    return {name: ratio for name, ratio in ratios.items() if abs(ratio - 1) > tolerance}
