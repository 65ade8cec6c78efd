"""Measuring this hardware's pace against the official one, and noticing when it is far off."""

from collections.abc import Callable
from typing import Any

from algoray.runner.data import Source
from algoray.runner.loop import WARM_UP_STEPS
from algoray.runner.records import calibration
from algoray.runner.records.calibration import Calibration
from algoray.runner.system.machine import local_gpus, processor
from algoray.trials.folder.trial_folder import TrialFolder
from algoray.trials.plan import Plan
from algoray.trials.worker import preflight
from algoray.trials.worker.context import WorkerContext
from algoray.trials.worker.feed import choose_feed
from algoray.trials.worker.step_timing import Length, time_steps

_LENGTH = Length(warm_up=11, steps=90, within_s=60.0, at_least_s=3.0)


def setting_of(plan: Plan, context: WorkerContext) -> dict[str, Any]:
    """Return all that a calibration holds for; every rank must call it."""
    layout = context.layout
    kinds = context.peers.gather((processor(), local_gpus() if layout.gpu else []))
    return {
        **plan.config.model_dump(include={"workload", *calibration.OPTIONS}),
        "processors": sorted({name for name, _ in kinds}),
        "gpus": sorted({name for _, names in kinds for name in names}),
        "devices_per_node": [workers * layout.devices_per_worker for workers in layout.per_node],
    }


def for_trial(plan: Plan, context: WorkerContext) -> Calibration:
    """The job that comes before each attempt on a calibrated clock.

    It returns the calibration with which the trial began on such hardware, else that of its
    results' root, else a new one.
    """
    with TrialFolder.opened(plan.folder, context.attempt) as folder:
        source = preflight.check_nodes(plan, context, folder)
    setting = setting_of(plan, context)
    if plan.calibration and plan.calibration.setting == setting:
        return plan.calibration
    known = context.peers.broadcast(lambda: calibration.find(plan.config.out, setting))
    return known or calibrate(plan, context, source, replace=False)


def calibrate(plan: Plan, context: WorkerContext, source: Source, *, replace: bool) -> Calibration:
    """Time the baseline on the plan's batches, and keep the figure; every rank must call it."""
    baseline, setting = plan.baseline(), setting_of(plan, context)
    timed = time_steps(baseline, context, source, choose_feed(baseline, context, source), _LENGTH)
    measured = Calibration(
        setting=setting,
        framework=plan.framework,
        official_step_s=plan.official_facts.official_step_s,
        step_s=timed.step_s,
        steps=timed.steps,
    )
    return context.peers.broadcast(
        lambda: calibration.keep(plan.config.out, measured, replace=replace)
    )


class PaceCheck:
    """Warns once if a trial on the raw clock is over twice, or under half, the official pace."""

    def __init__(self, plan: Plan, first_step: int, warn: Callable[[str], None]) -> None:
        self._official_s = plan.official_facts.official_step_s
        self._warn = warn
        self._warm_from = first_step + WARM_UP_STEPS
        self._open = plan.config.size == "full" and not plan.config.time_scale
        self._first: tuple[int, float] | None = None
        self._step = 0

    def observe(self, step: int, clock_s: float) -> None:
        stepped, self._step = step != self._step, step
        if not (self._open and stepped and step >= self._warm_from):
            return
        self._first = self._first or (step, clock_s)
        steps, spent_s = step - self._first[0], clock_s - self._first[1]
        if (steps >= 10 and spent_s >= 0.5) or spent_s >= 60:
            self._open = False
            self._judge(spent_s / steps)

    def _judge(self, step_s: float) -> None:
        if (ratio := step_s / self._official_s) > 2:
            effect = f"{ratio:.1f} times fewer steps, and may miss a target that it would reach"
        elif ratio < 0.5:
            effect = f"{1 / ratio:.1f} times more steps, with fewer evaluations before the target"
        else:
            return
        self._warn(
            f"A step takes {step_s:.3g} s, and the official pace is {self._official_s:.3g} s. So "
            f"this trial's budget holds {effect}. For seconds that compare with the benchmark's, "
            "use --time-scale auto."
        )
