"""The options of a sweep."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from algoray.runner.options.config import Count, Duration, Hours, Margin, Options
from algoray.runner.options.hyperparameters import Point
from algoray.trials.sweep.giving_up import DEFAULT_MARGIN


def _listed(value: Any) -> Any:
    return value.replace(",", " ").split() if isinstance(value, str) else value


def _margin(value: Any) -> Any:
    return DEFAULT_MARGIN if value is True or value == "true" else None if value is False else value


def _named(name: str) -> BeforeValidator:
    """Accept this name, or from Python any object, which is checked where Tune is imported."""

    def check(value: Any) -> Any:
        if isinstance(value, str) and value.strip().lower() != name:
            raise ValueError(f"it must be {name!r}")
        return name if isinstance(value, str) else value

    return BeforeValidator(check)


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
    # What --set holds fixed in every point.
    set: Point = Field(default_factory=dict)
    grid: bool = False
    """Run every combination of the search space's choices, or every point of its list."""
    seeds: Count | None = None
    """Run each point with this many seeds, a study for each."""
    objective: str | None = None
    """Rank trials, and guide searchers and schedulers, by this metric: `validation/loss`."""
    objective_at: Literal["best", "last"] = "best"
    """Which of a trial's values counts."""
    objective_mode: Literal["min", "max"] | None = None
    """Whether low or high is better. Default: known from the metric's name."""
    max_concurrent: Count | None = None
    """Trials at once. Default: as many as the cluster holds."""
    time_limit: Duration | None = None
    """Checkpoint and stop the whole sweep after this long, such as `90m` or `2d`."""
    prune: bool = True
    """Stop or skip the trials that cannot change a workload's time."""
    max_gpu_hours: Hours | None = None
    """A limit over all its commands; `sweep` spends the hours where they tell most."""
    give_up: Annotated[Margin | None, BeforeValidator(_margin)] = None
    """Stop a trial that is far behind every published hit; a margin other than 2 may follow."""
    scheduler: Annotated[Any, _named("asha")] = None
    """`asha` also stops trials that lag behind their siblings; outside the rules."""
    search: Annotated[Any, _named("optuna")] = None
    """`optuna` chooses each point from the results so far; outside the rules."""
    dry_run: bool = False
    """Show the plan and its cost, and run nothing."""

    @property
    def prunes(self) -> bool:
        # Trials that go on past their target, or are to be compared, are wanted for their own sake.
        return self.prune and self.stop_at_target and not (self.repeats or self.objective)

    @property
    def ranks_by_time(self) -> bool:
        return not self.objective

    @property
    def repeats(self) -> bool:
        """Whether every study runs the same points."""
        return self.grid or self.seeds is not None

    @property
    def ways(self) -> dict[str, str | None]:
        """The names of the scheduler and the searcher."""
        given = {"scheduler": self.scheduler, "search": self.search}
        return {
            kind: way if isinstance(way, str | None) else type(way).__name__
            for kind, way in given.items()
        }
