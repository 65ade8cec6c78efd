"""`algoray.log`, with which the user's code adds to a trial's measurements."""

import contextlib
import dataclasses
import functools
import importlib
import re
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from algoray.runner.errors import UsageError

if TYPE_CHECKING:
    from algoray.runner.facts import Framework
    from algoray.runner.submission import Submission

# A row with one of these would pass for an evaluation.
_RUNNERS_OWN = re.compile(r"score|global_step|preemption_count|(train|validation|test)/.*")
_current: "UserLog | None" = None


def log(values: Mapping[str, Any]) -> None:
    """Record numbers at the present step, without waiting for the device that computes them.

    Arrays become histograms. It works inside `jax.jit` too, and does nothing outside a trial.
    """
    if not isinstance(values, Mapping):
        raise UsageError(f"algoray.log takes a dict, such as {{'trust': 0.5}}, not {values!r:.60}.")
    for name in values:
        if _RUNNERS_OWN.fullmatch(str(name)):
            raise UsageError(f"algoray.log cannot take {name!r}, which evaluations use. Rename it.")
    if _current is not None:
        _current.add(values)


class UserLog:
    def __init__(self, workload: Any, framework: "Framework") -> None:
        self._workload = workload
        self._before_training: list[Mapping[str, Any]] | None = []
        self._compiled = None
        if framework == "jax":
            module = importlib.import_module("algoray.trials.worker.jax_user_log")
            self._compiled = module.CompiledLog(self._append)

    def add(self, values: Mapping[str, Any]) -> None:
        if self._compiled and self._compiled.takes(values):
            return
        if self._before_training is None:
            self._append(values)
        else:
            self._before_training.append(dict(values))

    def _append(self, values: Mapping[str, Any], step: int | None = None) -> None:
        if (logger := self._workload.metrics_logger) is not None:
            logger.append_scalar_metrics(values, logger.step if step is None else step)

    def wrap(self, submission: "Submission") -> "Submission":
        @functools.wraps(submission.update_params)
        def update_params(**arguments: Any) -> Any:
            if self._before_training is not None:
                rows, self._before_training = self._before_training, None
                # A resumed trial has logged them already.
                for values in rows if arguments["global_step"] == 0 else ():
                    self._append(values)
            returned = submission.update_params(**arguments)
            if self._compiled and self._compiled.is_used:
                self._compiled.end_step(arguments["global_step"], returned)
            return returned

        return dataclasses.replace(submission, update_params=update_params)

    @contextlib.contextmanager
    def receiving(self) -> Iterator["UserLog"]:
        global _current
        earlier, _current = _current, self
        try:
            yield self
        finally:
            _current = earlier
