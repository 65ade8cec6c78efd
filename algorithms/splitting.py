"""Into how many micro-batches a trial splits each device's share of a batch."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal

from algoray.runner.errors import UsageError
from algoray.runner.facts import OFFICIAL_GPUS, Facts
from algoray.runner.submission import Submission


def micro_batch_count(
    asked: int | Literal["auto"], facts: Facts[Any], rows: int, warn: Callable[[str], None]
) -> int:
    """Return the count for so many rows a device; `auto` stays within one official GPU's share."""
    if asked == 1 or (asked == "auto" and (facts.kind == "development" or not facts.divisible)):
        return 1
    if not facts.divisible:
        warn(f"A batch of {facts.name} is one packed graph, so --micro-batches leaves it whole.")
        return 1
    even = [count for count in range(1, rows + 1) if rows % count == 0]
    if asked == "auto":
        least = math.ceil(rows * OFFICIAL_GPUS / facts.batch_size)
        return next((count for count in even if count >= least), rows)
    if rows % asked:
        nearest = min(even, key=lambda count: (abs(count - asked), -count))
        raise UsageError(
            f"A device's {rows} examples of a batch do not split into {asked} micro-batches. "
            f"Use --micro-batches {nearest}."
        )
    return asked


def cannot_split(name: str) -> UsageError:
    return UsageError(
        f"{name} does not support --micro-batches: a submission opts in by taking its gradients "
        "from algoray.micro_batches (docs/algorithms.md), without pmap. Leave the flag out."
    )


def made_to_split(submission: Submission, workload: Any, rows: int, name: str) -> Submission:
    """Return the submission, which is refused as soon as it trains only on whole batches."""
    has_shown = False

    @functools.wraps(submission.update_params)
    def update_params(**arguments: Any) -> Any:
        nonlocal has_shown
        if has_shown:
            return submission.update_params(**arguments)
        workload.rows_in_passes = []
        returned = submission.update_params(**arguments)
        seen, workload.rows_in_passes = workload.rows_in_passes, None
        if seen and min(seen) > rows // workload.micro_batches:
            raise cannot_split(name)
        has_shown = bool(seen)
        return returned

    return dataclasses.replace(submission, update_params=update_params)
