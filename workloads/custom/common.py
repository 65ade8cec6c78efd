"""What a workload of the user's own does alike in both frameworks."""

import functools
import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

from algoray.runner.data import Source
from algoray.runner.errors import UsageError
from algoray.runner.facts import Facts, Setup
from algoray.runner.options.config import default_data_dir
from algoray.workloads.common.workload import BaseWorkload, Pass
from algoray.workloads.custom.loading import Origin


def dropout_parameter(call: Callable[..., Any]) -> inspect.Parameter | None:
    return inspect.signature(call).parameters.get("dropout_rate")


class CustomBase(BaseWorkload[Origin]):
    def __init__(self, facts: Facts[Origin], setup: Setup) -> None:
        super().__init__(facts, setup)
        # None leaves the model as its author wrote it.
        vars(self)["default_dropout_rate"] = None
        self.asked_dropout_rate: float | None = None

    def ask_dropout_rate(self, rate: float) -> None:
        self.asked_dropout_rate = rate

    def dropout_argument(self, parameter: inspect.Parameter | None, how: Pass) -> dict[str, Any]:
        """Return what to give the model's parameter `dropout_rate`, if it has one."""
        if parameter is None:
            return {}
        if how.train and how.dropout_rate is not None:
            return {"dropout_rate": how.dropout_rate}
        has_own = how.train and parameter.default is not parameter.empty
        return {} if has_own else {"dropout_rate": 0.0}

    def layers_rate(self, how: Pass) -> float | None:
        """Return the rate that replaces that of the model's dropout layers in this pass, if any."""
        return None if how.dropout_rate is None else self.asked_dropout_rate

    def require_dropout(self, found: bool) -> None:
        """Refuse a rate that the user asked for, if the model has no place for it."""
        if self.asked_dropout_rate and not found:
            raise UsageError(
                f"dropout_rate={self.asked_dropout_rate:g} would do nothing: the model of "
                f"{self.facts.name} has no dropout layer, and takes no dropout_rate. Add either, "
                "or leave that hyperparameter out."
            )

    def require_classes(self, outputs: Any) -> None:
        """Refuse classes that the model has no output for, whose loss JAX would take for 0."""
        if (classes := getattr(self.source, "classes", 0)) > outputs.shape[-1]:
            raise UsageError(
                f"The targets of {self.facts.name} go up to class {classes - 1}, and its model has "
                f"{outputs.shape[-1]} outputs. Count the classes from 0, or add outputs."
            )

    def maker(self, field: str) -> Callable[[], Any]:
        """Return the definition's `torch_model` or `jax_model`."""
        make: Callable[[], Any] | None = getattr(self.facts.model.definition, field)
        if make is None:
            other = "jax" if field == "torch_model" else "pytorch"
            raise UsageError(
                f"{self.facts.name} has no {field}. Add it, or use --framework {other}."
            )
        return make

    @functools.cached_property
    def source(self) -> Source:
        """The data; a trial gives its own with `attach_data`."""
        return self.facts.dataset.open(Path(default_data_dir()))

    def attach_data(self, source: Source) -> None:
        self.source = source
        self.num_train_examples = source.examples("train")
        self.num_eval_train_examples = source.examples("eval_train")
        self.num_validation_examples = source.examples("validation")
        self.num_test_examples = source.examples("test")
