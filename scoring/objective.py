"""What trials are judged by, besides their time to the target."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from algoray.runner.errors import UsageError
from algoray.runner.records.conditions import Target


@dataclass(frozen=True)
class Objective:
    """A column of the evaluations, whether it is better at its `min` or `max`, and where.

    `at` is `best` or `last`.
    """

    column: str
    mode: str
    at: str = "best"

    @staticmethod
    def of_target(target: Target) -> "Objective":
        return Objective(f"validation/{target.metric}", "max" if target.higher_is_better else "min")

    def pick(self, values: Iterable[float]) -> float | None:
        """Return the value that counts of those in the column, unless that is not a number.

        >>> [Objective("validation/loss", "min", at).pick([5, 2, 3]) for at in ("best", "last")]
        [2, 3]
        """
        listed = list(values)
        finite = filter(math.isfinite, listed if self.at == "best" else listed[-1:])
        return (min if self.mode == "min" else max)(finite, default=None)

    def badness(self, value: float | None) -> float:
        """Return a figure that is lower for a better value, and infinite without one."""
        if value is None:
            return math.inf
        return value if self.mode == "min" else -value

    def __str__(self) -> str:
        return f"{self.at} {self.column.removeprefix('validation/')}"


_ENDINGS = {
    "min": ("loss", "wer", "ppl", "error"),
    "max": ("accuracy", "ssim", "bleu", "precision"),
}


def named_objective(name: str | None, target: Target, mode: str | None, at: str) -> Objective:
    """Return the objective that the user has named, or else that of the target's metric."""
    name = (name or target.metric).strip()
    column = name if "/" in name else f"validation/{name}"
    split, _, metric = column.partition("/")
    if split not in ("train", "validation", "test"):
        raise UsageError(f"--objective cannot be {name!r}. Name a metric, such as validation/loss.")
    if metric == target.metric:
        mode = mode or Objective.of_target(target).mode
    ending = metric.rpartition("_")[2]
    mode = mode or next((each for each, endings in _ENDINGS.items() if ending in endings), None)
    if mode is None:
        raise UsageError(
            f"It is unclear whether {name!r} is better high or low. Check its spelling, or "
            "give --objective-mode max or min."
        )
    return Objective(column, mode, at)
