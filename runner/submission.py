"""Calling a submission's functions as the benchmark does."""

import dis
import inspect
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from algoray.runner import spec
from algoray.runner.errors import TrialError
from algoray.runner.progress import Row
from algoray.runner.trainer import Keys, State


@dataclass(frozen=True)
class Migration:
    """How algoray's own step takes up a trial that one of its earlier steps began."""

    # Gives a fresh state of the earlier form, into which the checkpoint can be read.
    init_as_stored: spec.InitOptimizerFn
    # Gives a fresh state of the present form that trains as the trial did.
    init_as_begun: spec.InitOptimizerFn
    # From that state, the one that was read, the parameters and the steps done.
    carry_over: Callable[[Any, Any, Any, int], Any]


@dataclass(frozen=True)
class Submission:
    """A user's functions."""

    get_batch_size: Callable[[str], int]
    init_optimizer_state: spec.InitOptimizerFn
    data_selection: spec.DataSelectionFn
    update_params: spec.UpdateParamsFn
    prepare_for_eval: spec.PrepareForEvalFn | None = None
    get_eval_batch_size: Callable[[str], int] | None = None
    shard_modes: tuple[str, ...] = ()
    migration: Migration | None = None


class _Metrics(dict[str, float]):
    """An evaluation as a submission sees it, which explains the splits that were left out."""

    def __init__(self, row: Row, warn: Callable[[str], None]) -> None:
        super().__init__(row)
        self._warn = warn

    def _advice(self, name: object) -> str | None:
        split = str(name).partition("/")[0] + "/"
        if split not in ("train/", "test/") or any(key.startswith(split) for key in self):
            return None
        return f"The submission reads {name} from eval_results, which needs --eval-splits all."

    def __missing__(self, name: str) -> float:
        error = KeyError(name)
        if advice := self._advice(name):
            self._warn(advice)  # The submission may catch the error.
            error.add_note(advice)
        raise error

    def __contains__(self, name: object) -> bool:
        if not (found := super().__contains__(name)) and (advice := self._advice(name)):
            self._warn(advice)
        return found

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def __reduce__(self) -> Any:
        return dict, (dict(self),)


def _does_nothing(function: Callable[..., Any] | None) -> bool:
    """Say whether the function is absent, or only hands its arguments back, as most do."""
    if not isinstance(function, types.FunctionType):
        return function is None
    idle = ("RESUME", "NOP", "LOAD_FAST", "DELETE_FAST", "BUILD_TUPLE", "RETURN_VALUE")
    return all(line.opname.startswith(idle) for line in dis.get_instructions(function))


class SubmissionRunner:
    """A submission at work on a workload."""

    def __init__(
        self,
        submission: Submission,
        workload: spec.Workload,
        hyperparameters: Any,
        keys: Keys,
        queue: Iterator[Any],
        receive_model: Callable[[Any, Any], tuple[Any, Any]] = lambda *made: made,
    ) -> None:
        self._submission = submission
        self._workload = workload
        self._hyperparameters = hyperparameters
        self._keys = keys
        self._queue = queue
        self.eval_results: list[tuple[int, Row]] = []
        self._explained = 0
        # Whether the weights are those that an evaluation would see.
        self._never_prepares = _does_nothing(submission.prepare_for_eval)
        self.is_prepared = self._never_prepares
        self.train_state: dict[str, Any] = {}
        params, model_state = receive_model(*workload.init_model_fn(keys.model_init))
        try:
            optimizer_state = submission.init_optimizer_state(
                workload, params, model_state, hyperparameters, keys.optimizer_init
            )
        except AttributeError as error:
            self._explain(error)
            raise
        self.state = State(optimizer_state, params, model_state)
        self._constants = {
            "workload": workload,
            "current_params_types": workload.model_params_types,
            "hyperparameters": hyperparameters,
            "loss_type": workload.loss_type,
            "eval_results": self.eval_results,
        }
        wanted = "train_state" in inspect.signature(submission.update_params).parameters
        self._view = {"train_state": types.MappingProxyType(self.train_state)} if wanted else {}

    def release_state(self) -> State:
        """Return the state and forget it, so that a restore need not hold two at once."""
        state, self.state = self.state, State(None, None, None)
        return state

    def adopt(self, state: State, prepared: bool) -> None:
        """Go on from a checkpoint's state."""
        self.state = state
        self.is_prepared = prepared or self._never_prepares

    def step(self, step: int) -> bool:
        """Take the step of that number, and say whether the submission wants more."""
        self.is_prepared = self._never_prepares
        if self._explained != len(self.eval_results):
            self._explain_new_results()
        data_key, update_key = self._keys.for_step(step)
        optimizer_state, params, model_state = self.state
        batch = self._submission.data_selection(
            self._workload,
            self._queue,
            optimizer_state,
            params,
            model_state,
            self._hyperparameters,
            step,
            data_key,
        )
        try:
            self._call("update_params", step, update_key, batch=batch, **self._view)
        except spec.TrainingCompleteError:
            return False
        except AttributeError as error:
            self._explain(error)
            raise
        return True

    def _explain(self, error: AttributeError) -> None:
        if self._hyperparameters is None and "'NoneType' object" in str(error):
            error.add_note(
                "Under --ruleset self, the default, hyperparameters is None. If the submission "
                "needs some, give --ruleset external --hparams FILE."
            )

    def _explain_new_results(self) -> None:
        warn, new = getattr(self._workload, "warn", warnings.warn), slice(self._explained, None)
        self.eval_results[new] = [(at, _Metrics(row, warn)) for at, row in self.eval_results[new]]
        self._explained = len(self.eval_results)

    def prepare_for_eval(self, steps_done: int) -> None:
        if self._submission.prepare_for_eval:
            self._call("prepare_for_eval", steps_done, self._keys.for_prepare(steps_done - 1))
        self.is_prepared = True

    def _call(self, name: str, step: int, key: Any, **more: Any) -> None:
        returned = getattr(self._submission, name)(
            current_param_container=self.state.params,
            model_state=self.state.model,
            optimizer_state=self.state.optimizer,
            global_step=step,
            rng=key,
            **self._constants,
            **more,
        )
        if not isinstance(returned, tuple | list) or len(returned) != 3:
            raise TrialError(
                f"{name} returned {type(returned).__name__}. "
                "It must return the triple (optimizer_state, params, model_state)."
            )
        self.state = State(*returned)
