"""`--profile`: a trace of a few steps, and the time spent in each of a submission's functions."""

import dataclasses
import functools
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from algoray.runner.progress import Progress
from algoray.runner.submission import Submission
from algoray.runner.trainer import Trainer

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
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self._spent_s[name] += time.perf_counter() - start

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

    def phases_s(self, progress: Progress, before: Progress) -> dict[str, float]:
        """Return where the time has gone since `before`."""
        on_clock_s = progress.raw_submission_s - before.raw_submission_s
        return {
            **self._spent_s,
            "waiting for devices, runner and tracing": on_clock_s - sum(self._spent_s.values()),
            "evaluation": progress.eval_s - before.eval_s,
            "logging and checkpoints": progress.logging_s - before.logging_s,
        }
