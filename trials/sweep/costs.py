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
    workloads = dict.fromkeys(plan.config.workload for plan in plans)
    if config.time_scale != "auto":
        return dict.fromkeys(workloads, config.time_scale or 1.0)
    wanted = config.model_dump(include=calibration.OPTIONS)
    alike = []
    with suppress(AlgorayError, OSError):  # A plan can be shown without its bucket.
        alike = [c for c in calibration.every(config.out) if wanted.items() <= c.setting.items()]
    # The hardware is not known before workers start; of several, the slowest is taken.
    return {
        w: min((c.scale for c in alike if c.setting["workload"] == w), default=None)
        for w in workloads
    }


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
