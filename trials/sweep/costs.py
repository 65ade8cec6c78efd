"""What a sweep is likely to cost, from the calibrations that its root holds."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from algoray.runner.errors import AlgorayError
from algoray.runner.facts import OFFICIAL_GPUS
from algoray.runner.records import calibration
from algoray.trials.plan import Plan
from algoray.trials.sweep.config import SweepConfig

# The share of their budgets that the published self-tuning trials used, and the share of those
# hours that pruning leaves, alone and with giving up; see `benchmarks/pruning_replay.py`.
_OF_BUDGET, _PRUNED, _GIVEN_UP = 0.84, 0.76, 0.55


class Rate(NamedTuple):
    """The device time that a second on a trial's clock takes, and whether that is only assumed."""

    device_s: float
    assumed: bool = False


def rates(config: SweepConfig, plans: Sequence[Plan], devices: float) -> dict[str, Rate]:
    """Return each workload's rate, for trials on so many devices.

    Until a workload is calibrated, each card is taken to have the pace of an official one.
    """
    firsts = {plan.config.workload: plan for plan in reversed(plans)}
    known = []
    if any(plan.config.time_scale == "auto" for plan in firsts.values()):
        with suppress(AlgorayError, OSError):  # A plan can be shown without its bucket.
            known = calibration.every(config.out)

    def devices_of(found: calibration.Calibration) -> float:
        whole = sum(found.setting.get("devices_per_node", ()))
        return float(whole * (config.gpus_per_trial or 1) or devices)

    def rate_of(plan: Plan) -> Rate:
        if plan.config.time_scale != "auto":
            return Rate(devices / (plan.time_scale or 1.0))
        wanted = plan.config.model_dump(include={"workload", *calibration.OPTIONS})
        # The hardware is not known before workers start; of several, the slowest is taken.
        alike = [found for found in known if wanted.items() <= found.setting.items()]
        alike = [found for found in alike if devices_of(found) == devices] or alike
        alike = [found for found in alike if found.framework == plan.framework] or alike
        measured = (Rate(devices_of(found) / found.scale) for found in alike)
        return max(measured, default=Rate(OFFICIAL_GPUS, assumed=True))

    return {workload: rate_of(plan) for workload, plan in firsts.items()}


def expected_share(config: SweepConfig, plans: Sequence[Plan]) -> float:
    """Return the share of the worst case that a submission like the published ones takes."""
    if not config.stop_at_target:
        return 1.0
    # Only a rival in its study, or a median that two other studies set, can stop a trial.
    has_rivals = any(plan.config.study > 1 or (plan.config.trial or 1) > 1 for plan in plans)
    pruned = _PRUNED if config.prunes and has_rivals else 1.0
    return _OF_BUDGET * pruned * (_GIVEN_UP / _PRUNED if config.give_up else 1.0)


def longest_s(plan: Plan) -> float:
    """Return the clock at which a trial at the baseline's pace ends, by its budget or its steps."""
    schedule = plan.schedule
    steps_s = (schedule.max_steps or math.inf) * plan.official_facts.official_step_s
    return min(schedule.budget_s, steps_s)


def examples_s(plan: Plan) -> float:
    """Return how long the examples of the trial's schedule take at the official pace."""
    facts = plan.official_facts
    examples = plan.facts.step_hint * (plan.config.batch_size or facts.batch_size)
    return examples / facts.batch_size * facts.official_step_s
