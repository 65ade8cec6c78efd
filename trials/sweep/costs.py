"""What a sweep is likely to cost, from the calibrations that its root holds."""

import math
from collections.abc import Sequence
from contextlib import suppress

from algoray.runner.errors import AlgorayError
from algoray.runner.records import calibration
from algoray.trials.plan import Plan
from algoray.trials.sweep.config import SweepConfig

# The share of their budgets that the published self-tuning trials used, and the share of those
# hours that pruning leaves, alone and with giving up; see `benchmarks/pruning_replay.py`.
_OF_BUDGET, _PRUNED, _GIVEN_UP = 0.84, 0.76, 0.55


def scales(config: SweepConfig, plans: Sequence[Plan]) -> dict[str, float | None]:
    """Return what a real second counts as in each workload, or None until it is calibrated."""
    firsts = {plan.config.workload: plan for plan in reversed(plans)}
    known = []
    if any(plan.config.time_scale == "auto" for plan in firsts.values()):
        with suppress(AlgorayError, OSError):  # A plan can be shown without its bucket.
            known = calibration.every(config.out)

    def scale_of(plan: Plan) -> float | None:
        if plan.config.time_scale != "auto":
            return plan.time_scale or 1.0
        wanted = plan.config.model_dump(include={"workload", *calibration.OPTIONS})
        # The hardware is not known before workers start; of several, the slowest is taken.
        alike = [found for found in known if wanted.items() <= found.setting.items()]
        alike = [found for found in alike if found.framework == plan.framework] or alike
        return min((found.scale for found in alike), default=None)

    return {workload: scale_of(plan) for workload, plan in firsts.items()}


def expected_share(config: SweepConfig) -> float:
    """Return the share of the worst case that a submission like the published ones takes."""
    if not config.stop_at_target:
        return 1.0
    return _OF_BUDGET * (_GIVEN_UP if config.give_up else _PRUNED if config.prunes else 1.0)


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
