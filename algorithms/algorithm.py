"""A built-in algorithm: an optimizer for the one step, and hyperparameters for both."""

import difflib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from algoray.algorithms.step.arguments import merged_point
from algoray.algorithms.step.recipe import RECIPE_DEFAULTS, check_hyperparameter
from algoray.algorithms.step.refusal import RefusalError
from algoray.runner.facts import Framework

# The official baselines' warm-up begins here, as a share of the peak rate.
_WARMUP_START = {"jax": 0.0, "pytorch": 1e-10}


@dataclass(frozen=True)
class Algorithm:
    summary: str
    default: Mapping[str, Any]
    search_space: Any
    # Where the default point and the search space come from: "published" or "ours".
    default_origin: str
    space_origin: str
    # Its function in `jax_optimizer.py` and `torch_optimizer.py`, as "folder.function".
    optimizer: str
    # The leaderboard's entry that it reproduces in each framework.
    entries: Mapping[Framework, str] = field(default_factory=dict)
    # From the given hyperparameters, the further defaults on the benchmark's own workloads.
    on_benchmark: Callable[[Mapping[str, Any], Framework], Mapping[str, Any]] = lambda *_: {}
    # The values of the hyperparameters that are words.
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # Where they differ from the workloads' defaults.
    batch_sizes: Mapping[str, int] = field(default_factory=dict)

    def point(
        self, hyperparameters: Any, framework: Framework, on_benchmark: bool
    ) -> dict[str, Any]:
        """Return the default point, overlaid with the hyperparameters."""
        given = merged_point({}, hyperparameters)
        default = {"warmup_start": _WARMUP_START[framework], **self.default}
        if on_benchmark:
            default |= self.on_benchmark(given, framework)
        if given.get("schedule", default.get("schedule")) != default.get("schedule"):
            # These shape its own schedule, and would deform another.
            default.pop("decay_steps_factor", None)
            default.pop("end_factor", None)
        point = merged_point(default, given)
        for name, value in given.items():
            self._check(name, value)
        return point

    def _check(self, name: str, value: Any) -> None:
        """Refuse what the optimizer would, without the framework that it takes to ask it."""
        known = {*self.default, *RECIPE_DEFAULTS, "beta1"}
        if "beta2" in self.default:
            known.add("betas")
        if name not in known:
            near = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {near[0]}?" if near else "Leave it out."
            raise RefusalError(
                f"Nothing takes the hyperparameter {name}. {hint} This algorithm takes "
                f"{', '.join(self.default)}; the step takes {', '.join(RECIPE_DEFAULTS)}."
            )
        if isinstance(self.default.get(name), bool) or name in self.choices:
            allowed = self.choices.get(name, (True, False))
            if not any(value is one or (isinstance(one, str) and value == one) for one in allowed):
                listed = " or ".join(str(one).lower() for one in allowed)
                raise RefusalError(f"The hyperparameter {name} cannot be {value!r}. Give {listed}.")
        elif name == "learning_rate" and value is None:
            raise RefusalError("The hyperparameter learning_rate cannot be None. Give a number.")
        elif name != "betas":
            check_hyperparameter(name, value)


def log_range(low: float, high: float) -> dict[str, Any]:
    return {"min": low, "max": high, "scaling": "log"}


def choice(*values: Any) -> dict[str, Any]:
    return {"feasible_points": list(values)}
