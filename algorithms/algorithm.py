"""The part of a built-in algorithm that is the same in both frameworks."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from algoray.runner.errors import UsageError

Settings: TypeAlias = Mapping[str, Any]
# The numbers that one step's update needs, worked out on the host in float64.
Coefficients: TypeAlias = Mapping[str, Any]

LOG_EVERY = 100
_OPTIONAL = {"label_smoothing": 0.0, "dropout_rate": None, "grad_clip": None}
_BELOW_ONE = ("beta1", "beta2", "momentum", "dropout_rate")
_UP_TO_ONE = ("one_minus_beta1", "label_smoothing", "warmup_factor")


@dataclass(frozen=True)
class Algorithm:
    summary: str
    default: Settings
    search_space: Any
    # Where the default point and the search space come from: "published" or "ours".
    default_origin: str
    space_origin: str
    # From the settings, the step and the workload's step hint.
    coefficients: Callable[[Settings, int, int], Coefficients]
    # The folder whose `jax_rule.py` and `torch_rule.py` do the update.
    rule: str
    # Where they differ from the workloads' defaults.
    batch_sizes: Mapping[str, int] = field(default_factory=dict)

    def settings(self, hyperparameters: Any) -> Settings:
        """Return the default point, overlaid with what the hyperparameters have."""
        known = {**_OPTIONAL, **self.default}
        settings = {name: getattr(hyperparameters, name, value) for name, value in known.items()}
        for name, value in settings.items():
            if isinstance(known[name], bool):
                fits, rule = isinstance(value, bool), "true or false"
            elif value is None:
                fits, rule = name in ("dropout_rate", "grad_clip"), "a number"
            else:
                fits, rule = _in_range(name, value)
            if not fits:
                raise UsageError(f"The hyperparameter {name} cannot be {value!r}. Give {rule}.")
        return settings


def _in_range(name: str, value: Any) -> tuple[bool, str]:
    number = value if type(value) in (int, float) else math.nan
    if name in _BELOW_ONE:
        return 0 <= number < 1, "a number from 0 to below 1"
    if name == "one_minus_beta1":
        return 0 < number <= 1, "a number above 0, up to 1"
    if name in _UP_TO_ONE:
        return 0 <= number <= 1, "a number from 0 to 1"
    return number >= 0, "a number that is not negative"


def log_range(low: float, high: float) -> dict[str, Any]:
    return {"min": low, "max": high, "scaling": "log"}


def choice(*values: Any) -> dict[str, Any]:
    return {"feasible_points": list(values)}
