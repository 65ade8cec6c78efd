"""The part of a workload that is the same in both frameworks."""

import abc
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, NoReturn

from algoray.runner import spec
from algoray.runner.data import Batch
from algoray.runner.facts import Facts, Model, Setup


@dataclass(frozen=True)
class Pass:
    """How one forward pass is to run."""

    train: bool = False
    update_batch_norm: bool = False
    # In JAX this may be traced, so never branch on it.
    dropout_rate: Any = 0.0
    # The last two are for JAX only.
    rng: Any = None
    use_running_average_bn: bool | None = None


class BaseWorkload(spec.Workload, Generic[Model]):
    """Shows the facts under their official names. It is hashed by identity, for `jit`."""

    def __init__(self, facts: Facts[Model], setup: Setup) -> None:
        self.facts = facts
        self.setup = setup
        self.default_dropout_rate = facts.dropout_rate
        self.target_metric_name = facts.target.metric
        self.validation_target_value = facts.target.validation
        self.test_target_value = facts.target.test
        self.max_allowed_runtime_sec = facts.budget_s
        self.eval_period_time_sec = facts.eval_period_s
        self.step_hint = facts.step_hint
        self.loss_type = facts.loss_type
        self.eval_batch_size = facts.eval_batch_size
        self.num_train_examples = facts.examples.train
        self.num_eval_train_examples = facts.examples.eval_train
        self.num_validation_examples = facts.examples.validation
        self.num_test_examples = facts.examples.test
        self.evaluator: Callable[[Any, Any], dict[str, float]] | None = None
        # A trial replaces it, so that the text reaches its console and its result.
        self.warn: Callable[[str], None] = warnings.warn
        self._warned_of_dropout = False
        vars(self).update(facts.attributes)

    def warn_of_dropout(self, what_happens: str, how: Pass, in_effect: float = 0.0) -> None:
        """Say once that a kept fault replaces the dropout rate; a traced rate may be any."""
        rate = how.dropout_rate
        same = isinstance(rate, int | float) and rate == in_effect
        if how.train and not same and not self._warned_of_dropout:
            self._warned_of_dropout = True
            self.warn(
                f"{what_happens}, as in the official runner. `--official-faults fix` applies "
                "dropout_rate, but the target was set without that."
            )

    def finish_batch(self, batch: Batch) -> Batch:
        """Turn a batch that has just reached the device into the one that submissions see."""
        return batch

    @abc.abstractmethod
    def predict(self, params: Any, model_state: Any, batch: Batch) -> dict[str, Any]:
        """Return what the metric needs, kept small, each with a first axis like the batch's."""

    def _constant(self, name: str) -> Any:
        if name not in self.facts.attributes:
            raise NotImplementedError(f"{self.facts.name} has no {name}.")
        return self.facts.attributes[name]

    @property
    def train_mean(self) -> Any:
        return self._constant("train_mean")

    @property
    def train_stddev(self) -> Any:
        return self._constant("train_stddev")

    def has_reached_validation_target(self, eval_result: Mapping[str, float]) -> bool:
        return self.facts.target.met(eval_result[f"validation/{self.target_metric_name}"])

    def has_reached_test_target(self, eval_result: Mapping[str, float]) -> bool:
        value = eval_result.get(f"test/{self.target_metric_name}", float("nan"))
        return self.facts.target.met(value, "test")

    def eval_model(
        self, global_batch_size: int, params: Any, model_state: Any, *_: Any, **__: Any
    ) -> dict[str, float]:
        """Evaluate all splits of the running trial's data; every rank must call it."""
        if self.evaluator is None:
            raise RuntimeError("eval_model needs data, so it works only inside a running trial.")
        return self.evaluator(params, model_state)

    def _build_input_queue(self, *_: Any, **__: Any) -> NoReturn:
        raise RuntimeError("The rules forbid a queue of one's own. Use data_selection's.")
