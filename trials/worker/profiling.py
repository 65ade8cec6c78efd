"""`--profile`: a trace of a few steps, and the time spent in each of a submission's functions."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from algoray.runner.progress import Progress
from algoray.runner.submission import Submission
from algoray.runner.trainer import Trainer
from algoray.trials.plan import Plan
from algoray.trials.worker.components import WorkerComponents
from algoray.trials.worker.context import WorkerContext
from algoray.trials.worker.restoring import Training
from algoray.trials.worker.step_parts import split_step_s, state_bytes

_TRACED_STEPS = 5
_TIMED = ("data_selection", "update_params", "prepare_for_eval")


class Profiler:
    def __init__(self, trainer: Trainer, folder: Path | None, max_steps: int | None) -> None:
        """Trace into the folder, if one is given, once the first steps have compiled."""
        self._trainer = trainer
        self._folder = folder
        self._first = min(10, (max_steps or 20) // 2)
        self._steps = 0
        self._tracing = ExitStack()
        # Of the steps that are timed by themselves, before the trace.
        self._step_times: list[float] = []
        self._batch: Any = None
        self._spent_s = dict.fromkeys(_TIMED, 0.0)

    def wrap(self, submission: Submission) -> Submission:
        present = [name for name in _TIMED if getattr(submission, name)]
        timed: dict[str, Any] = {n: self._timed(n, getattr(submission, n)) for n in present}
        return dataclasses.replace(submission, **timed)

    def _timed(self, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def timed(*args: Any, **kwargs: Any) -> Any:
            if name == "data_selection":
                self._before_step()
            is_alone = name == "update_params" and 1 < self._steps <= max(self._first, 2)
            if is_alone:
                self._trainer.wait()
            start = time.perf_counter()
            try:
                returned = function(*args, **kwargs)
            finally:
                self._spent_s[name] += time.perf_counter() - start
            if is_alone:
                self._trainer.wait()
                self._step_times.append(time.perf_counter() - start)
                self._batch = kwargs["batch"]
            return returned

        return timed

    def _before_step(self) -> None:
        if self._steps == self._first and self._folder:
            self._tracing.enter_context(self._trainer.trace(self._folder))
        elif self._steps == self._first + _TRACED_STEPS:
            self.close()
        self._steps += 1

    def close(self) -> None:
        self._trainer.wait()
        self._tracing.close()

    def figures(
        self,
        plan: Plan,
        context: WorkerContext,
        components: WorkerComponents,
        training: Training,
        before: Progress,
    ) -> dict[str, Any]:
        """Return the result's fields, once training is over; every rank must call it."""
        state = training.runner.state
        found: dict[str, Any] = {
            "phases_s": self._phases_s(training.progress, before),
            "optimizer_state_bytes": state_bytes(plan, state),
        }
        if self._step_times:
            step_s = statistics.median(self._step_times)
            parts = split_step_s(plan, context, components, state, self._batch, step_s)
            found["step_parts_s"] = parts
        return found

    def _phases_s(self, progress: Progress, before: Progress) -> dict[str, float]:
        """Return where the time has gone since `before`."""
        on_clock_s = progress.raw_submission_s - before.raw_submission_s
        return {
            **self._spent_s,
            "waiting for devices, runner and tracing": on_clock_s - sum(self._spent_s.values()),
            "evaluation": progress.eval_s - before.eval_s,
            "logging and checkpoints": progress.logging_s - before.logging_s,
        }
