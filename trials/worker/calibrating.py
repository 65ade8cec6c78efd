"""Measuring this hardware's pace against the official one, and noticing when it is far off."""

import math
from collections.abc import Callable
from typing import Any

from algoray.runner.data import Source
from algoray.runner.errors import TrialError
from algoray.runner.loop import WARM_UP_STEPS
from algoray.runner.records import calibration
from algoray.runner.records.calibration import Calibration
from algoray.runner.system.machine import local_gpus, processor
from algoray.trials.folder.trial_folder import TrialFolder
from algoray.trials.plan import Plan, has_official_pace
from algoray.trials.worker import pace, preflight
from algoray.trials.worker.context import WorkerContext
from algoray.trials.worker.feed import choose_feed
from algoray.trials.worker.step_timing import stepping


def setting_of(plan: Plan, context: WorkerContext, source: Source) -> dict[str, Any]:
    """Return all that a calibration holds for; every rank must call it."""
    layout = context.layout
    kinds = context.peers.gather((processor(), local_gpus() if layout.gpu else []))
    return {
        **plan.config.model_dump(include={"workload", "framework", "in_process"}),
        **plan.config.model_dump(include=calibration.OPTIONS),
        # For a workload of the user's own, this covers its code too.
        "data": source.fingerprint,
        "threads": layout.threads,
        "processors": sorted({name for name, _ in kinds}),
        "gpus": sorted({name for _, names in kinds for name in names}),
        "devices_per_node": [workers * layout.devices_per_worker for workers in layout.per_node],
    }


def for_trial(plan: Plan, context: WorkerContext) -> Calibration:
    """The job that comes before each attempt on a calibrated clock.

    It returns the trial's own calibration, else that of its results' root, if the baseline still
    has that pace; and otherwise a new one.
    """
    with TrialFolder.opened(plan.folder, context.attempt) as folder:
        source = preflight.check_nodes(plan, context, folder)
    setting, known = setting_of(plan, context, source), plan.calibration
    if not (known and known.holds_for(setting)):
        known = context.peers.broadcast(lambda: calibration.find(plan.config.out, setting))
    try:
        return calibrate(plan, context, source, known)
    except (RuntimeError, MemoryError) as error:
        raise TrialError(
            f"The clock could not be calibrated, which runs NAdamW at the official batch size of "
            f"{plan.facts.batch_size:,}: {type(error).__name__}: {error}\nIf memory is short, add "
            "--micro-batches auto. --time-scale off trains in raw seconds, without a calibration."
        ) from error


def calibrate(
    plan: Plan, context: WorkerContext, source: Source, known: Calibration | None = None
) -> Calibration:
    """Time the baseline on the plan's batches, and keep the figure; every rank must call it.

    A few steps that agree with the `known` calibration confirm it.
    """
    baseline, setting = plan.baseline(), setting_of(plan, context, source)
    with stepping(baseline, context, source, choose_feed(baseline, context, source)) as stepper:
        found = pace.measure(
            lambda steps: stepper.mean_s(steps, drain=False),
            expected=pace.Pace(known.step_s, known.noise, known.steps) if known else None,
            trial_steps=plan.schedule.max_steps or math.inf,
        )
    current = Calibration(
        setting=setting,
        framework=plan.framework,
        official_step_s=plan.official_facts.official_step_s,
        step_s=found.step_s,
        steps=found.steps,
        noise=found.noise,
    )
    if current != known:
        context.peers.broadcast(lambda: calibration.keep(plan.config.out, current))
    return current


class PaceCheck:
    """Warns once if a trial on the raw clock is over twice, or under half, the official pace."""

    def __init__(self, plan: Plan, first_step: int, warn: Callable[[str], None]) -> None:
        self._official_s = plan.official_facts.official_step_s
        self._warn = warn
        self._warm_from = first_step + WARM_UP_STEPS
        # A schedule that is fitted into fixed steps does not depend on the pace.
        budgeted = has_official_pace(plan.config, plan.facts) and not plan.config.step_hint
        self._open = budgeted and plan.config.time_scale == "off"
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
