"""What a sweep ranks its trials by, and what guides its searchers and schedulers."""

from collections.abc import Sequence
from dataclasses import dataclass

from algoray.runner.progress import Row
from algoray.runner.records.conditions import Target
from algoray.runner.records.result import Result
from algoray.scoring import objective
from algoray.trials.plan import Plan
from algoray.trials.sweep.config import SweepConfig


@dataclass(frozen=True)
class Objective(objective.Objective):
    """A sweep's objective; without `--objective`, that of the workload's target."""

    # Whether the time to target comes first, as in the benchmark.
    by_time: bool = False

    @property
    def stored(self) -> objective.Objective | None:
        """What the tables and figures of the sweep's folder are to rank by, if not by time."""
        return None if self.by_time else objective.Objective(self.column, self.mode, self.at)

    @classmethod
    def of(cls, config: SweepConfig, plan: Plan) -> "Objective":
        goal = plan.facts.target
        target = Target(goal.metric, goal.validation, goal.higher_is_better)
        mode, at = config.objective_mode, config.objective_at
        found = objective.named_objective(config.objective, target, mode, at)
        return cls(found.column, found.mode, at, by_time=config.ranks_by_time)

    def value(self, rows: Sequence[Row]) -> float | None:
        """Return a trial's best or last value, unless that is not a number."""
        return self.pick(row[self.column] for row in rows if self.column in row)

    def cost(self, result: Result, rows: Sequence[Row]) -> float:
        """Return what a searcher minimises.

        By time, that is the share of the budget that the target took, or 1 plus how far off it is.
        """
        if not self.by_time:
            return self.badness(self.value(rows))
        if result.time_to_target_s is not None:
            return result.time_to_target_s / result.budget_s
        value, goal = result.metrics.get(self.column), result.target["value"]
        return float(2 if value is None else 1 + abs(value - goal) / (abs(value) + abs(goal)))
