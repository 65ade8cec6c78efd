"""The part of a workload that is the same in both frameworks."""

import abc
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, NoReturn, get_args

from algoray.runner import spec
from algoray.runner.data import Batch, BatchShard, Source, Split, each_array, for_device
from algoray.runner.errors import UsageError, unknown
from algoray.runner.facts import Facts, Model, Setup
from algoray.runner.options.config import default_data_dir
from algoray.runner.records.step_observer import StepObserver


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
        # The parts in which each device takes its share of a batch; a trial sets it.
        self.micro_batches = 1
        # While a trial checks that batches are split, each training pass adds its rows.
        self.rows_in_passes: list[int] | None = None
        # What the one step tells of itself; a trial sets it.
        self.observer: StepObserver | None = None
        # The names in a point that the runner has acted on, such as `batch_size`.
        self.runners_hyperparameters: tuple[str, ...] = ()
        vars(self).update(facts.attributes)

    @property
    @abc.abstractmethod
    def parameter_roles(self) -> Mapping[str, str]:
        """Each parameter's role by its name, from the class of its layer."""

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

    def ask_dropout_rate(self, rate: float) -> None:
        """Learn that the user gave the hyperparameter `dropout_rate`."""

    def _note_pass(self, batch: Mapping[str, Any], how: Pass) -> None:
        if self.rows_in_passes is not None and how.train:
            inputs = batch["inputs"]
            self.rows_in_passes.append(len(inputs[0] if isinstance(inputs, tuple) else inputs))

    def attach_data(self, source: Source) -> None:
        """Learn what only the opened data can tell."""

    def batches(
        self,
        split: Split,
        batch_size: int | None = None,
        *,
        data_dir: str | os.PathLike[str] | None = None,
        seed: int = 0,
        synthetic: bool = False,
    ) -> Iterator[Batch]:
        """Return the batches as submissions see them: endless for `train`, else one pass.

        In a pass, `weights` is 0 on the rows that fill up the last batch.
        """
        if self.evaluator is not None:
            self._build_input_queue()
        if split not in get_args(Split):
            raise unknown("split", split, get_args(Split))
        size = self.facts.batch_size if batch_size is None else batch_size
        if type(size) is not int or size < 1:
            raise UsageError(f"The batch size cannot be {size!r}. Give a positive integer.")
        dataset, folder = self.facts.dataset, Path(data_dir or default_data_dir()).expanduser()
        source = dataset.synthetic() if synthetic else dataset.open(folder)
        if not source.examples(split):
            raise UsageError(f"{self.facts.name} has no {split} split here. Choose another.")
        self.attach_data(source)
        if split == "train":
            made: Iterator[Batch] = (
                source.train_batch(seed, i, BatchShard(size)) for i in itertools.count()
            )
        else:
            made = source.eval_batches(split, seed, BatchShard(size))
        return (self.finish_batch(each_array(self._on_device, for_device(batch))) for batch in made)

    @abc.abstractmethod
    def _on_device(self, array: Any) -> Any:
        """Return a copy of a NumPy array as the framework's own."""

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
