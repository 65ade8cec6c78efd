"""The public description of a workload of the user's own."""

import inspect
import math
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np

from algoray.runner.errors import UsageError
from algoray.runner.spec import LossType

# From a batch's outputs and targets to one value for each example.
PerExample = Callable[[Any, Any], Any]
LOSS_TYPES = {
    "cross_entropy": LossType.SOFTMAX_CROSS_ENTROPY,
    "squared_error": LossType.MEAN_SQUARED_ERROR,
}


@dataclass(frozen=True, kw_only=True, eq=False)
class CustomWorkload:
    """A workload of your own: data, a model and a target."""

    name: str
    data: Callable[[Path], Mapping[str, tuple[Any, Any]]]
    torch_model: Callable[[], Any] | None = None
    jax_model: Callable[[], Any] | None = None
    loss: Literal["cross_entropy", "squared_error"] | PerExample = "cross_entropy"
    metrics: Mapping[str, PerExample] = field(default_factory=dict)
    target_metric: str = "loss"
    target: float
    higher_is_better: bool | None = None
    budget_s: int
    eval_period_s: int
    step_hint: int
    batch_size: int

    def __post_init__(self) -> None:
        def require(name: str, holds: object, wanted: str) -> None:
            if not holds:
                value = getattr(self, name)
                raise UsageError(f"A workload's {name} cannot be {value!r}. Give {wanted}.")

        def is_word(text: object) -> bool:
            return isinstance(text, str) and bool(re.fullmatch(r"[a-z][a-z0-9_]*", text))

        require("name", is_word(self.name), "lower-case letters, digits and underscores")
        require("data", callable(self.data), "a function of the data folder")
        require("torch_model", self.torch_model or self.jax_model, "it, jax_model or both")
        for name in ("torch_model", "jax_model"):
            make = getattr(self, name)
            built = hasattr(make, "parameters") or hasattr(make, "apply")
            fits = make is None or (callable(make) and (isinstance(make, type) or not built))
            require(name, fits, "a function or class that makes a new model")
        losses = f"{' or '.join(LOSS_TYPES)}, or a function of outputs and targets"
        require("loss", callable(self.loss) or self.loss in LOSS_TYPES, losses)
        named = all(
            is_word(name) and name != "loss" and callable(f) for name, f in self.metrics.items()
        )
        require("metrics", named, "functions by lower-case names other than loss")
        known = ["loss", *["accuracy"] * (self.loss == "cross_entropy"), *self.metrics]
        require("target_metric", self.target_metric in known, f"one of {', '.join(known)}")
        plain = self.target_metric in ("loss", "accuracy") or self.higher_is_better is not None
        require("higher_is_better", plain, "True or False for a metric of your own")
        finite = isinstance(self.target, numbers.Real) and math.isfinite(self.target)
        require("target", finite, "a number")
        for name in ("budget_s", "eval_period_s", "step_hint", "batch_size"):
            value = getattr(self, name)
            require(name, type(value) is int and value > 0, "a positive integer")

    def figures(self, outputs: Any, targets: Any, losses: Any) -> dict[str, Any]:
        """Return each metric's value for each example, in either framework."""
        found = {"loss": losses}
        if self.loss == "cross_entropy":
            found["accuracy"] = outputs.argmax(-1) == targets
        found |= {name: _called(name, f, outputs, targets) for name, f in self.metrics.items()}
        return {name: for_each_example(name, v, len(outputs)) for name, v in found.items()}

    def own_losses(self, outputs: Any, targets: Any) -> Any:
        """Return the losses other than cross-entropy, which need no framework's functions."""
        if callable(self.loss):
            return for_each_example(
                "loss", _called("loss", self.loss, outputs, targets), len(outputs)
            )
        if outputs.shape != targets.shape:
            raise UsageError(
                f"The outputs have the shape {tuple(outputs.shape)} and the targets "
                f"{tuple(targets.shape)}. Give squared_error one shape for both."
            )
        return for_each_example("loss", (outputs - targets) ** 2, len(outputs))


def _called(name: str, function: PerExample, outputs: Any, targets: Any) -> Any:
    """Return the values of a user's function, unless it has paired all examples."""
    values, examples = function(outputs, targets), len(outputs)
    further_axes = tuple(getattr(values, "shape", ()))[1:]
    if examples > 1 and examples in further_axes:
        # The axis may be as long as the batch by chance, which a batch of another size shows.
        rows = np.zeros(3 if examples == 2 else 2, np.int32)
        if tuple(function(outputs[rows], targets[rows]).shape)[1:] != further_axes:
            raise UsageError(
                f"The workload's {name} has the shape {tuple(values.shape)}, so it compares each "
                f"example with every other: the outputs have the shape {tuple(outputs.shape)} and "
                f"the targets {tuple(targets.shape)}. Give both one shape, as outputs[:, 0] does."
            )
    return values


def for_each_example(name: str, values: Any, examples: int) -> Any:
    """Return the mean over all axes but the first."""
    if tuple(getattr(values, "shape", ()))[:1] != (examples,):
        raise UsageError(
            f"The workload's {name} has the shape {tuple(getattr(values, 'shape', ()))} for a "
            f"batch of {examples}. Return one value for each example, not their mean."
        )
    return (values * 1.0).reshape(examples, -1).mean(1)


def accepted(call: Callable[..., Any], **offered: Any) -> dict[str, Any]:
    """Return the offered arguments that the model's method has parameters for."""
    parameters = inspect.signature(call).parameters
    return {name: value for name, value in offered.items() if name in parameters}
