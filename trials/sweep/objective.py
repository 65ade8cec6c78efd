"""What a sweep ranks its trials by, and what guides its searchers and schedulers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from algoray.runner.errors import UsageError
from algoray.runner.progress import Row
from algoray.runner.records.result import Result
from algoray.trials.plan import Plan
from algoray.trials.sweep.config import SweepConfig

_ENDINGS: dict[Literal["min", "max"], tuple[str, ...]] = {
    "min": ("loss", "wer", "ppl", "error"),
    "max": ("accuracy", "ssim", "bleu", "precision"),
}


@dataclass(frozen=True)
class Objective:
    """A column of the evaluations; without `--objective`, that of the workload's target."""

    column: str
    mode: str
    at: str
    # Whether the time to target comes first, as in the benchmark.
    by_time: bool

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
        """Return a trial's best or last value, unless that is not a number.

        >>> rows = [{"validation/loss": loss} for loss in (0.5, 0.2, 0.3)]
        >>> [Objective("validation/loss", "min", at, False).value(rows) for at in ("best", "last")]
        [0.2, 0.3]
        """
        values = [row[self.column] for row in rows if self.column in row]
        finite = filter(math.isfinite, values if self.at == "best" else values[-1:])
        return min(finite, key=self.badness, default=None)

    def badness(self, value: float | None) -> float:
        return math.inf if value is None else value if self.mode == "min" else -value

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
