"""The options of a sweep."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from algoray.runner.options.config import Count, Duration, Options
from algoray.runner.options.hyperparameters import Point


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
    time_limit: Duration | None = None
    """Checkpoint and stop the whole sweep after this long, such as `90m` or `2d`."""
    prune: bool = True
    """Stop or skip the trials that cannot change a workload's time."""
    scheduler: Literal["asha"] | None = None
    """Also stop trials that lag behind their siblings; outside the rules."""
    search: Literal["optuna"] | None = None
    """Choose each point from the results so far; outside the rules."""
    dry_run: bool = False
    """Show the plan and its worst-case GPU hours, and run nothing."""
