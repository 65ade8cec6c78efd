"""Resuming a trial that began before release 0.3, when there were several steps."""

import importlib
import inspect
from collections.abc import Callable
from typing import Any

from algoray.algorithms.algorithm import Algorithm
from algoray.algorithms.step.arguments import OptimizerCall
from algoray.algorithms.step.recipe import RECIPE_DEFAULTS
from algoray.runner.facts import Framework
from algoray.runner.frameworks import family
from algoray.runner.submission import Migration

_READ_BY_EVERY_STEP = ("warmup_factor", "label_smoothing", "dropout_rate", "grad_clip")
_MUON_AS_IT_WAS = {"rule": "natural", "embeddings_by_name": True}


def _given(hyperparameters: Any) -> dict[str, Any]:
    return {} if hyperparameters is None else dict(hyperparameters._asdict())


def _point_of_built_in(algorithm: Algorithm, hyperparameters: Any) -> dict[str, Any]:
    """Return the hyperparameters that were in effect; any other name used to be ignored."""
    read = {*algorithm.default, *_READ_BY_EVERY_STEP} - {"schedule", "refresh_every"}
    point = {name: value for name, value in _given(hyperparameters).items() if name in read}
    point.setdefault("dropout_rate", algorithm.default.get("dropout_rate"))
    return point | (_MUON_AS_IT_WAS if "rule" in algorithm.default else {})


def _point_of_optimizer(make: Any, framework: Framework, hyperparameters: Any) -> dict[str, Any]:
    given = _given(hyperparameters)
    rate = given.pop("learning_rate", given.pop("lr", None))
    parameters = inspect.signature(make).parameters
    takes_any = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    read = {*parameters, *_READ_BY_EVERY_STEP}
    if {"betas", "b1", "beta1"} & parameters.keys():
        read |= {"beta1", "one_minus_beta1"}
    if {"betas", "b2"} & parameters.keys():
        read.add("beta2")
    if takes_any:
        read |= given.keys() - {"beta1", "one_minus_beta1", "beta2", *RECIPE_DEFAULTS}
    point = {name: value for name, value in given.items() if name in read}
    call = OptimizerCall(make, point, framework == "pytorch")
    # They were not offered then.
    point |= {n: v for n in call.offered if (v := call.defaults[n]) is not inspect.Parameter.empty}
    own = call.peak
    point["learning_rate"] = next(r for r in (rate, own, 1e-3) if r is not None)
    return {"schedule": "cosine", "refresh_batches": 0} | point


def migration(
    make: Any, algorithm: Algorithm | None, framework: Framework, init: Callable[..., Any]
) -> Migration:
    """`init` is the present `init_optimizer_state`; `algorithm` is None for an `--optimizer`."""
    layouts = importlib.import_module(f"algoray.algorithms.{family(framework)}_migration")

    def point_of(hyperparameters: Any) -> dict[str, Any]:
        if algorithm:
            return _point_of_built_in(algorithm, hyperparameters)
        return _point_of_optimizer(make, framework, hyperparameters)

    def init_as_begun(workload: Any, params: Any, state: Any, given: Any, rng: Any) -> Any:
        return init(workload, params, state, point_of(given), rng)

    def init_as_stored(workload: Any, params: Any, state: Any, given: Any, rng: Any) -> Any:
        if algorithm is None and framework == "pytorch":
            call = OptimizerCall(make, point_of(given), takes_parameters=True)
            return layouts.optimizer_as_stored(make, params, call.keywords(call.peak, {}, {}, 0))
        fresh = init_as_begun(workload, params, state, given, rng)
        return layouts.as_stored(fresh, params, is_built_in=algorithm is not None)

    def carry_over(fresh: Any, stored: Any, params: Any, steps: int) -> Any:
        return layouts.carry_over(fresh, stored, params, steps, is_built_in=algorithm is not None)

    return Migration(init_as_stored, init_as_begun, carry_over)
