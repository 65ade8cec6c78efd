"""What a sweep's searchers and schedulers go by."""

from algoray.trials.messages import Plan
from algoray.trials.sweep.config import SweepConfig
from algoray.trials.sweep.trial import SweepTrial


def watched_metric(config: SweepConfig, plan: Plan) -> tuple[str, str]:
    """Return the column by which evaluations are compared, and "max" or "min"."""
    target = plan.facts.target
    return f"validation/{target.metric}", "max" if target.higher_is_better else "min"


def cost(config: SweepConfig, trial: SweepTrial) -> float:
    """Return the share of the budget that the target took; for a miss, 1 plus how far off it is."""
    result = trial.result
    assert result, "asked of ended trials only"
    if result.time_to_target_s is not None:
        return result.time_to_target_s / result.budget_s
    value, goal = result.metrics.get(result.target["metric"]), result.target["value"]
    gap = 1.0 if value is None else abs(value - goal) / (abs(value) + abs(goal))
    return float(1 + gap)
