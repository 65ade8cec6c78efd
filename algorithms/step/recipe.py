"""The hyperparameters that the step itself takes, and the schedule of the learning rate."""

import math
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from algoray.algorithms.step.refusal import RefusalError
from algoray.algorithms.step.roles import WEIGHT_ROLES

RECIPE_DEFAULTS: dict[str, Any] = {
    # cosine, linear, wsd or constant.
    "schedule": "cosine",
    # The share of the step hint over which the rate rises.
    "warmup_factor": 0.05,
    # The share of the peak rate at step 0; by default that of step 1.
    "warmup_start": None,
    # The share of the steps after the warm-up over which the rate falls: 1, or 0.2 under wsd.
    "decay_steps_factor": None,
    # The share of the peak rate to which it falls.
    "end_factor": 0.0,
    "grad_clip": None,
    "label_smoothing": 0.0,
    # By default the workload's own.
    "dropout_rate": None,
    # The roles that get no weight decay.
    "no_decay": (),
    # Above 0, a moving average of the weights is evaluated.
    "weight_ema_decay": 0.0,
    # How many recent batches give averaged weights their own batch statistics.
    "refresh_batches": 4,
    # Above 0, batch statistics come only from an extra forward pass in every such step.
    "refresh_every": 0,
    # Whether PyTorch's gradients can be differentiated again; by default, if the optimizer does.
    "create_graph": None,
    "stop_at_step_hint": False,
    "log_every": 100,
}
SCHEDULE_NAMES = ("schedule", "warmup_factor", "warmup_start", "decay_steps_factor", "end_factor")
_SCHEDULES = ("cosine", "linear", "wsd", "constant")
_MAY_BE_NONE = ("learning_rate", "dropout_rate", "grad_clip", "warmup_start", "decay_steps_factor")
_BELOW_ONE = ("beta1", "beta2", "momentum", "dropout_rate", "weight_ema_decay")
_UP_TO_ONE = ("label_smoothing", "warmup_factor", "warmup_start", "decay_steps_factor")
_LEAST_COUNTS = {"refresh_batches": 0, "refresh_every": 0, "log_every": 1}


def check_hyperparameter(name: str, value: Any) -> None:
    """Refuse a value that no step could use; any name without a rule must not be negative."""
    number = value if type(value) in (int, float) else math.nan
    if value is None and name in (*_MAY_BE_NONE, "create_graph"):
        return
    if name == "schedule":
        fits, rule = value in _SCHEDULES, f"one of {', '.join(_SCHEDULES)}"
    elif name == "no_decay":
        fits = all(role in WEIGHT_ROLES for role in _listed_roles(value))
        rule = f"some of {', '.join(WEIGHT_ROLES)}, as in [bias, norm]"
    elif name in ("create_graph", "stop_at_step_hint"):
        fits, rule = isinstance(value, bool), "true or false"
    elif name in _LEAST_COUNTS:
        least = _LEAST_COUNTS[name]
        fits, rule = type(value) is int and value >= least, f"a whole number from {least}"
    elif name in _BELOW_ONE:
        fits, rule = 0 <= number < 1, "a number from 0 to below 1"
    elif name == "one_minus_beta1":
        fits, rule = 0 < number <= 1, "a number above 0, up to 1"
    elif name in _UP_TO_ONE:
        fits, rule = 0 <= number <= 1, "a number from 0 to 1"
    elif name == "grad_clip":
        fits, rule = number > 0, "a number above 0, or null for no clipping"
    else:
        fits, rule = number >= 0, "a number that is not negative"
    if not fits:
        raise RefusalError(f"The hyperparameter {name} cannot be {value!r}. Give {rule}.")


def _listed_roles(value: Any) -> list[Any]:
    if isinstance(value, str):
        return value.replace(",", " ").split()
    return list(value) if isinstance(value, list | tuple) else [value] if value else []


def read_recipe(given: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
    """Return every one of the step's hyperparameters, from those that were given."""
    for name, value in given.items():
        check_hyperparameter(name, value)
    recipe = {**RECIPE_DEFAULTS, **defaults, **given}
    recipe["no_decay"] = _listed_roles(recipe["no_decay"])
    if recipe["schedule"] == "constant":
        for name in ("decay_steps_factor", "end_factor"):
            if given.get(name) is not None:
                raise RefusalError(
                    f"Nothing takes the hyperparameter {name}, since the schedule is constant. "
                    "Leave it out, or set schedule to cosine, linear or wsd."
                )
    elif recipe["decay_steps_factor"] is None:
        recipe["decay_steps_factor"] = 0.2 if recipe["schedule"] == "wsd" else 1.0
    return recipe


def without_schedule(recipe: dict[str, Any], given: Mapping[str, Any], reason: str) -> None:
    """Turn the step's schedule off, unless the hyperparameters ask for one."""
    is_off = {"schedule": "constant", "warmup_factor": 0}
    for name in SCHEDULE_NAMES:
        if name in given and given[name] != is_off.get(name):
            raise RefusalError(
                f"Nothing takes the hyperparameter {name}, since {reason}. Leave it out."
            )
    for name in SCHEDULE_NAMES:
        recipe[name] = None


# NumPy would take longer over these single numbers than the rest of the step's bookkeeping.
_PLAIN = SimpleNamespace(
    minimum=min, maximum=max, cos=math.cos, where=lambda holds, one, other: one if holds else other
)


def share_of_peak(recipe: Mapping[str, Any], step: Any, step_hint: int, xp: Any = _PLAIN) -> Any:
    """Return the share of the peak rate at a step; with `jax.numpy` the step may be traced.

    >>> recipe = read_recipe({"warmup_factor": 0.2})
    >>> [round(float(share_of_peak(recipe, step, 10)), 2) for step in (0, 1, 2, 6, 10, 15)]
    [0.5, 0.5, 1.0, 0.5, 0.0, 0.0]
    """
    if recipe["schedule"] is None:
        return 1.0
    warmup = int(recipe["warmup_factor"] * step_hint)
    share = 1.0
    if recipe["schedule"] != "constant":
        falling = max(int((step_hint - warmup) * recipe["decay_steps_factor"]), 1)
        first_falling = step_hint - falling if recipe["schedule"] == "wsd" else warmup
        fallen = xp.minimum(xp.maximum(step - first_falling, 0) / falling, 1.0)
        is_cosine = recipe["schedule"] == "cosine"
        left = (1 + xp.cos(math.pi * fallen)) / 2 if is_cosine else 1 - fallen
        share = recipe["end_factor"] + (1 - recipe["end_factor"]) * left
    if warmup == 0:
        return share
    if (start := recipe["warmup_start"]) is None:
        # At a rate of 0, Prodigy divides 0 by 0, and Rprop takes that for its step size.
        rising = xp.maximum(step, 1) / warmup
    else:
        rising = start + (1 - start) * step / warmup
    return xp.where(step < warmup, rising, share)


def share_of_newest(recipe: Mapping[str, Any], step: int) -> float:
    """Return how far the average moves to the weights of a step; it owes the first ones nothing."""
    decay = recipe["weight_ema_decay"]
    return float((1 - decay) / (1 - decay ** (step + 1)))
