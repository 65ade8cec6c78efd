"""The options of a sweep."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from algoray.runner.options.config import Count, Options, Seconds
from algoray.runner.options.hyperparameters import Point

_UNITS_S = {"d": 86_400, "h": 3_600, "m": 60, "min": 60, "s": 1}
_PIECE = r"(\d+(?:\.\d+)?)\s*(min|[dhms])\s*"


def duration_s(value: Any) -> Any:
    """Return the seconds in a duration; a bare number is seconds already.

    >>> duration_s("1h30m"), duration_s("2:00:00"), duration_s("45")
    (5400.0, 7200.0, 45.0)
    """
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    if re.fullmatch(f"(?:{_PIECE})+", text):
        return sum(float(number) * _UNITS_S[unit] for number, unit in re.findall(_PIECE, text))
    if clock := re.fullmatch(r"(\d+):([0-5]\d):([0-5]\d)", text):
        return float(int(clock[1]) * 3_600 + int(clock[2]) * 60 + int(clock[3]))
    try:
        return float(text)
    except ValueError:
        raise ValueError("give a duration such as 90s, 45m, 1h30m, 2d or 12:00:00") from None


def _listed(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


class SweepConfig(Options, frozen=True):
    """Everything that defines a sweep."""

    workloads: Annotated[tuple[str, ...], BeforeValidator(_listed)]
    hparams: Point | None = None
    search_space: Any = None
    """A JSON or YAML file. Default: the submission's `tuning_search_space.json`."""
    studies: Count | None = None
    """Studies of each workload. Default: the official count, 3."""
    trials: Count | None = None
    """Trials in each study. Default: 5 under external tuning, else 1."""
    max_concurrent: Count | None = None
    """Trials at once. Default: as many as the cluster holds."""
    time_limit: Annotated[Seconds, BeforeValidator(duration_s)] | None = None
    """Checkpoint and stop the whole sweep after this long, such as `90m` or `2d`."""
    prune: bool = True
    """Stop or skip the trials that cannot change a workload's time."""
    scheduler: Literal["asha"] | None = None
    """Also stop trials that lag behind their siblings; outside the rules."""
    search: Literal["optuna"] | None = None
    """Choose each point from the results so far; outside the rules."""
    dry_run: bool = False
    """Show the plan and its worst-case GPU hours, and run nothing."""
