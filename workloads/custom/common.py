"""What a workload of the user's own does alike in both frameworks."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from algoray.runner.data import Source
from algoray.runner.errors import UsageError
from algoray.runner.options.config import default_data_dir
from algoray.runner.spec import ParameterType
from algoray.workloads.common.workload import BaseWorkload
from algoray.workloads.custom.loading import Origin


def type_or_plain(rule: Callable[[Any], ParameterType], name: Any) -> ParameterType:
    """Return the type by the benchmark's rule, which refuses names that it never met."""
    try:
        return rule(name)
    except ValueError:
        return ParameterType.WEIGHT


class CustomBase(BaseWorkload[Origin]):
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
