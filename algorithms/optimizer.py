"""Any optimizer of PyTorch's or Optax's kind as an algorithm: what `--optimizer` runs."""

import difflib
import importlib
import inspect
import re
from dataclasses import dataclass
from typing import Any

from algoray.algorithms.algorithm import Algorithm, Coefficients, Settings, choice, log_range
from algoray.algorithms.schedules import cosine
from algoray.runner.errors import UsageError

_FILE = re.compile(r"(.+\.py):([^\W\d]\w*)")
_INSTALLED = re.compile(r"([^\W\d][\w.]*)[.:](?!py$)([^\W\d]\w*)")


@dataclass(frozen=True)
class Reference:
    """Where an optimizer is defined: in a file, or in an installed module."""

    home: str
    attribute: str
    in_file: bool


def parse_reference(text: str) -> Reference | None:
    """Return what the text names, if it has the form of an optimizer.

    >>> parse_reference("mine.py:Adam").home, parse_reference("optax.lion").home
    ('mine.py', 'optax')
    >>> parse_reference("mine.py"), parse_reference("adamw")
    (None, None)
    """
    for pattern in (_FILE, _INSTALLED):
        if match := pattern.fullmatch(text):
            return Reference(match[1], match[2], pattern is _FILE)
    return None


def member(module: Any, attribute: str, home: object) -> Any:
    """Return the optimizer's class or function in its module."""
    if callable(found := getattr(module, attribute, None)) and not inspect.ismodule(found):
        return found
    names = {name.lower(): name for name, value in vars(module).items() if callable(value)}
    close = [names[name] for name in difflib.get_close_matches(attribute.lower(), names, 1)]
    hint = f"Did you mean {close[0]}?" if close else "Name a class or function in it."
    raise UsageError(f"{home} has no optimizer {attribute!r}. {hint}")


def installed_optimizer(name: str) -> Any:
    """Return the class or function of this dotted name."""
    home, _, attribute = name.rpartition(".")
    try:
        return member(importlib.import_module(home), attribute, home)
    except ModuleNotFoundError as error:
        raise UsageError(
            f"The optimizer {name} needs the module {error.name!r}. Install it on every node, or "
            f"name a file of your own, as in --optimizer my_file.py:{attribute}."
        ) from None


def optimizer_arguments(make: Any, hyperparameters: Any) -> tuple[str, float, dict[str, Any]]:
    """Return the name of the optimizer's learning rate, its peak, and the other arguments."""
    parameters = inspect.signature(make).parameters
    takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters.values())
    names = getattr(hyperparameters, "_fields", None) or getattr(hyperparameters, "__dict__", ())
    of_step = ("warmup_factor", "label_smoothing", "dropout_rate", "grad_clip")
    aliases = ("learning_rate", "lr", "beta1", "one_minus_beta1", "beta2")
    arguments = {
        name: getattr(hyperparameters, name)
        for name in names
        if name in parameters or (takes_any and name not in (*of_step, *aliases))
    }

    def default(name: str) -> Any:
        value = parameters[name].default if name in parameters else None
        return None if value is inspect.Parameter.empty else value

    def first_beta(otherwise: Any) -> Any:
        if "one_minus_beta1" in names:
            return 1 - hyperparameters.one_minus_beta1
        return getattr(hyperparameters, "beta1", otherwise)

    # The benchmark's names for the betas, under PyTorch's and under Optax's.
    if "betas" in parameters:
        first, second, *rest = arguments.get("betas") or default("betas") or (0.9, 0.999)
        arguments["betas"] = first_beta(first), getattr(hyperparameters, "beta2", second), *rest
    for name in ("b1", "beta1"):
        if name in parameters and first_beta(None) is not None:
            arguments[name] = first_beta(None)
    if "b2" in parameters and "beta2" in names:
        arguments["b2"] = hyperparameters.beta2
    rate_name = "learning_rate" if "learning_rate" in parameters else "lr"
    own = default(rate_name) if isinstance(default(rate_name), int | float) else 1e-3
    peak = getattr(hyperparameters, "learning_rate", getattr(hyperparameters, "lr", own))
    arguments.pop(rate_name, None)
    return rate_name, peak, arguments


def checked_arguments(
    make: Any, hyperparameters: Any, *leading: Any
) -> tuple[str, float, dict[str, Any]]:
    """Return `optimizer_arguments`, once the optimizer is known to take them after `leading`."""
    if hasattr(hyperparameters, "lr") and hasattr(hyperparameters, "learning_rate"):
        raise UsageError(
            "The hyperparameters have both lr and learning_rate, which mean the same. Give one; "
            "a sweep's default search space has learning_rate."
        )
    if not isinstance(betas := getattr(hyperparameters, "betas", (0, 0)), list | tuple) or (
        len(betas) < 2
    ):
        raise UsageError(f"The hyperparameter betas cannot be {betas!r}. Give [0.9, 0.999].")
    rate_name, peak, arguments = optimizer_arguments(make, hyperparameters)
    try:
        inspect.signature(make).bind(*leading, **arguments, **{rate_name: peak})
    except TypeError as error:
        first = "the parameters, " * len(leading)
        raise UsageError(
            f"The optimizer {getattr(make, '__name__', make)} cannot be called: {error}. It must "
            f"take {first}lr or learning_rate, and the rest from the hyperparameters (--set "
            "NAME=VALUE) or its defaults. Check --framework too."
        ) from None
    return rate_name, peak, arguments


def rate_in_state(name: str) -> UsageError:
    return UsageError(
        f"The optimizer {name} keeps its learning rate in its state, as optax.inject_hyperparams "
        "does, so the schedule could not change it. Use the rate directly."
    )


def _coefficients(settings: Settings, step: int, step_hint: int) -> Coefficients:
    return {"share": cosine(settings, step, step_hint)}


ALGORITHM = Algorithm(
    summary="An optimizer of your own, with a warm-up and a cosine",
    # The two rates are here to be checked; without either, the optimizer's own default holds.
    default={"learning_rate": 1e-3, "lr": 1e-3, "warmup_factor": 0.05},
    search_space={"learning_rate": log_range(1e-4, 1e-2), "warmup_factor": choice(0.02, 0.05)},
    default_origin="ours",
    space_origin="ours",
    coefficients=_coefficients,
    rule="",
)
