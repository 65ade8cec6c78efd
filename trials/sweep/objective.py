"""What a sweep ranks its trials by, and what guides its searchers and schedulers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from algoray.runner.errors import UsageError
from algoray.runner.progress import Row
from algoray.runner.records.result import Result
from algoray.scoring import objective
from algoray.trials.plan import Plan
from algoray.trials.sweep.config import SweepConfig

_ENDINGS: dict[Literal["min", "max"], tuple[str, ...]] = {
    "min": ("loss", "wer", "ppl", "error"),
    "max": ("accuracy", "ssim", "bleu", "precision"),
}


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
        target, name = plan.facts.target, (config.objective or plan.facts.target.metric).strip()
        column = name if "/" in name else f"validation/{name}"
        split, _, metric = column.partition("/")
        if split not in ("train", "validation", "test"):
            raise UsageError(
                f"--objective cannot be {name!r}. Name a metric, such as validation/loss."
            )
        mode: str | None = config.objective_mode or next(
            (m for m, ends in _ENDINGS.items() if metric.rpartition("_")[2] in ends), None
        )
        if metric == target.metric and not config.objective_mode:
            mode = "max" if target.higher_is_better else "min"
        if mode is None:
            raise UsageError(
                f"It is unclear whether {name!r} is better high or low. Check its spelling, or "
                "give --objective-mode max or min."
            )
        return cls(column, mode, config.objective_at, by_time=not config.objective)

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
