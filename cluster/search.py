"""Tune's searchers and schedulers, with one of each for every study."""

import copy
import secrets
import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any, Generic, TypeVar

from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining, TrialScheduler
from ray.tune.search import Searcher

from algoray.runner.errors import UsageError
from algoray.runner.options.hyperparameters import Point
from algoray.runner.options.search_space import PointList, Range, SearchSpace
from algoray.runner.progress import Ending
from algoray.trials.sweep.config import SweepConfig
from algoray.trials.sweep.objective import Objective
from algoray.trials.sweep.trial import SweepTrial

Made = TypeVar("Made")
# A list of points is searched by their numbers; no hyperparameter's name starts like this.
_POINT = "_point"


class PerStudy(Generic[Made]):
    """Studies must be independent. A given object serves the first; copies, the rest."""

    def __init__(
        self,
        given: Any,
        named: Callable[[SweepTrial], Made],
        adapt: Callable[[Made, SweepTrial], object],
    ) -> None:
        self._given, self._named, self._adapt = given, named, adapt
        self._unused = copy.deepcopy(given)
        self.made: dict[Hashable, Made] = {}

    def __call__(self, trial: SweepTrial) -> Made:
        if (study := (trial.planned.workload, trial.planned.study)) not in self.made:
            own = copy.deepcopy(self._unused) if self.made else self._given
            self.made[study] = self._named(trial) if isinstance(own, str) else own
            self._adapt(self.made[study], trial)
        return self.made[study]


def check(search: Any, scheduler: Any) -> None:
    """Refuse what is given as a Tune object and cannot serve as one."""
    for name, given, kind in (
        ("search", search, Searcher),
        ("scheduler", scheduler, TrialScheduler),
    ):
        if not isinstance(given, str | None | kind):
            raise UsageError(
                f"{name} cannot be {given!r}. Give an instance of Tune's {kind.__name__}."
            )
    if isinstance(scheduler, PopulationBasedTraining):
        raise UsageError(
            f"{type(scheduler).__name__} copies weights and changes hyperparameters within a "
            "trial, so no trial would have a time of its own. Choose another scheduler."
        )


def schedulers(config: SweepConfig) -> PerStudy[TrialScheduler]:
    def asha(trial: SweepTrial) -> TrialScheduler:
        schedule = trial.plan.schedule
        clock: str = "score"
        end: Any = schedule.budget_s
        first: Any = schedule.eval_period_s
        if schedule.max_steps and (schedule.eval_every_steps or config.objective):
            # One more, or ASHA would take a trial's last evaluation for a reason to stop it.
            clock, end, first = (
                "global_step",
                schedule.max_steps + 1,
                schedule.eval_every_steps or 1,
            )
        grace = min(max(first, end / 9), end)
        return ASHAScheduler(time_attr=clock, max_t=end, grace_period=grace, reduction_factor=3)

    def adapt(scheduler: TrialScheduler, trial: SweepTrial) -> None:
        if not scheduler.metric:
            objective = Objective.of(config, trial.plan)
            # Tune refuses both if the scheduler has a mode of its own.
            if not scheduler.set_search_properties(objective.column, objective.mode):
                scheduler.set_search_properties(objective.column, None)
        else:
            own = config.changed(objective=scheduler.metric, objective_mode=None)
            with suppress(UsageError):  # Tune asks for the mode, if the scheduler has none.
                scheduler.set_search_properties(None, Objective.of(own, trial.plan).mode)

    return PerStudy(config.scheduler, asha, adapt)


class Searchers:
    """A sweep's `Search`. Unless a searcher names a metric of its own, it minimises `cost`."""

    def __init__(self, config: SweepConfig) -> None:
        self._config = config
        self._of = PerStudy(config.search, self._optuna, self._adapt)
        self._suggested: set[SweepTrial] = set()

    def _optuna(self, trial: SweepTrial) -> Searcher:
        import optuna
        from ray.tune.search.optuna import OptunaSearch

        optuna.logging.set_verbosity(optuna.logging.WARNING)
        random_trials = min(max((self._config.trials or 5) // 3, 2), 10)
        seed = secrets.randbits(31) if trial.begun else trial.plan.seed  # No first points twice.
        return OptunaSearch(
            sampler=optuna.samplers.TPESampler(seed=seed, n_startup_trials=random_trials)
        )

    def _adapt(self, searcher: Searcher, trial: SweepTrial) -> None:
        metric, mode = (None, None) if searcher.metric else ("cost", "min")
        searcher.set_search_properties(metric, mode, _domains(trial.space))

    def suggest(self, trial: SweepTrial) -> Point | Ending | None:
        with warnings.catch_warnings(action="ignore"):  # Optuna's, of choices that are lists.
            chosen: Any = self._of(trial).suggest(trial.key)
        if chosen is None or chosen == Searcher.FINISHED:
            return chosen and "scheduler"
        self._suggested.add(trial)
        space = trial.space
        if isinstance(space, PointList) and _POINT in chosen:
            return dict(space.points[chosen[_POINT]])
        plain = {name: v.item() if hasattr(v, "item") else v for name, v in chosen.items()}
        return plain

    def metric(self, trial: SweepTrial) -> str | None:
        """Return the column that the trial's searcher goes by, unless that is the cost."""
        return None if (metric := self._of(trial).metric) == "cost" else metric

    def pass_on(self, event: str, trial: SweepTrial) -> None:
        """Tell a searcher that wants to know, as BOHB's does, of a pause or its end."""
        if trial in self._suggested and hasattr(searcher := self._of(trial), event):
            getattr(searcher, event)(trial.key)

    def observe(self, trial: SweepTrial, row: dict[str, Any]) -> None:
        if trial in self._suggested and not trial.result and self._of(trial).metric in row:
            self._of(trial).on_trial_result(trial.key, row)

    def tell(self, trial: SweepTrial) -> None:
        result, space = trial.result, trial.space
        assert result, "told of results only"
        rows = trial.read_evaluations() if self._config.objective else []
        cost = Objective.of(self._config, trial.plan).cost(result, rows)
        figures: dict[str, Any] = {**result.metrics, "cost": cost}
        if trial in self._suggested:
            self._of(trial).on_trial_complete(
                trial.key, figures if result.steps else None, not result.steps
            )
        elif result.steps:
            # From an earlier command; a searcher that cannot take such points goes without.
            point, searcher = result.config["hparams"], self._of(trial)
            with suppress(NotImplementedError, KeyError, ValueError):
                if isinstance(space, PointList):
                    point = {_POINT: space.points.index(point)}
                searcher.add_evaluated_point(
                    {k: point[k] for k in _domains(space)}, figures[searcher.metric]
                )


def _domains(space: SearchSpace | None) -> dict[str, Any]:
    assert space, "a search needs external tuning"
    if isinstance(space, PointList):
        return {_POINT: tune.choice(list(range(len(space.points))))}
    domains: dict[str, Any] = {}
    for name, each in space.by_name.items():
        if isinstance(each, Range) and each.low < each.high:
            domains[name] = (tune.loguniform if each.scaling == "log" else tune.uniform)(
                each.low, each.high
            )
        else:
            domains[name] = tune.choice(
                [each.low] if isinstance(each, Range) else list(each.values)
            )
    return domains
