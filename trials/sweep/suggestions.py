"""`--search optuna`: each point is chosen from its study's results so far."""

from collections.abc import Sequence
from typing import Any

from algoray.runner.options.hyperparameters import Point
from algoray.runner.options.search_space import PointList, Range, SearchSpace
from algoray.runner.records.result import Result


def cost(result: Result) -> float:
    """Return the share of the budget that the target took; for a miss, 1 plus how far off it is."""
    if result.time_to_target_s is not None:
        return result.time_to_target_s / result.budget_s
    value, goal = result.metrics.get(result.target["metric"]), result.target["value"]
    gap = 1.0 if value is None else abs(value - goal) / (abs(value) + abs(goal))
    return float(1 + gap)


def suggest(space: SearchSpace, finished: Sequence[Result], trials: int, seed: int) -> Point:
    """Return the next point. The study is made anew from the results, so a resume needs no more."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    kinds = optuna.distributions
    shapes: dict[str, Any] = {}
    options: dict[str, Sequence[Any]] = {}
    if isinstance(space, PointList):
        options[""] = space.points
    else:
        for name, dimension in space.by_name.items():
            if isinstance(dimension, Range):
                log = dimension.scaling == "log"
                shapes[name] = kinds.FloatDistribution(dimension.low, dimension.high, log=log)
            else:
                options[name] = dimension.values
    shapes |= {k: kinds.CategoricalDistribution(range(len(v))) for k, v in options.items()}
    sampler = optuna.samplers.TPESampler(seed=seed, n_startup_trials=min(max(trials // 3, 2), 10))
    study = optuna.create_study(sampler=sampler)
    for result in finished:
        point = {**result.config["hparams"], "": result.config["hparams"]}
        params = {k: options[k].index(point[k]) if k in options else point[k] for k in shapes}
        study.add_trial(
            optuna.trial.create_trial(params=params, distributions=shapes, value=cost(result))
        )
    chosen = {k: options[k][v] if k in options else v for k, v in study.ask(shapes).params.items()}
    return dict(chosen[""]) if "" in chosen else {name: chosen[name] for name in space.names}
