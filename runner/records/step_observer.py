"""What the one step tells a trial of itself: its hyperparameters, and where it diverged."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pydantic

from algoray.runner.pacing import LAG

# Each costs the clock a little whenever the devices are waited for.
_MOST_LOSSES = 256


class Divergence(pydantic.BaseModel, frozen=True):
    """Where a trial's numbers first stopped being finite, as nearly as is known."""

    # The step, counted from 0, lies between these two, both included.
    earliest_step: int
    latest_step: int
    # The first that was seen, such as "the gradient of fc.weight".
    tensor: str
    # Options for a run that shows the step and the tensor exactly; None if these are exact.
    rerun_with: str | None

    def __str__(self) -> str:
        first, last = self.earliest_step, self.latest_step
        when = f"in step {last:,}" if first == last else f"in one of steps {first:,} to {last:,}"
        text = f"The numbers stopped being finite {when}; the first seen was {self.tensor}."
        if self.rerun_with:
            text += f" For the exact step and tensor, run again with {self.rerun_with}."
        return text


class StepObserver:
    """Keeps values as the devices will give them, and reads none that they may still be making."""

    def __init__(self, hold: Callable[[Any], Any]) -> None:
        self.hyperparameters: dict[str, Any] = {}
        self.takes_rate = False
        self._hold = hold
        self._losses: list[tuple[int, Any]] = []
        self._stride = 1
        self._unread_norms: deque[tuple[int, Sequence[str], Any]] = deque()
        self._last_finite_norms = -1
        self._first_tensor: tuple[int, str] | None = None

    def on_step(self, step: int, loss: Any, names: Sequence[str], norms: Any) -> None:
        """`norms` is None, or has a row for the gradients and one for the updates."""
        if step % self._stride == 0:
            self._losses.append((step, loss))
            if len(self._losses) > _MOST_LOSSES:
                self._stride *= 2
                self._losses = [pair for pair in self._losses if pair[0] % self._stride == 0]
        if norms is not None:
            self._read_norms(until_step=step - 4 * LAG)
            self._unread_norms.append((step, names, self._hold(norms)))

    def _read_norms(self, until_step: float) -> None:
        while self._unread_norms and self._unread_norms[0][0] <= until_step:
            step, names, norms = self._unread_norms.popleft()
            rows, columns = np.nonzero(~np.isfinite(np.asarray(norms)))
            if self._first_tensor is None and len(rows):
                kind = ("gradient", "update")[rows[0]]
                self._first_tensor = step, f"the {kind} of {names[columns[0]]}"
            elif self._first_tensor is None:
                self._last_finite_norms = step

    def on_finite_evaluation(self) -> None:
        self._losses, self._stride = [], 1
        self._read_norms(math.inf)
        self._first_tensor = None

    def divergence(
        self, finite_at: int, diverged_at: int, weights: Iterable[tuple[str, np.ndarray]], seed: int
    ) -> Divergence:
        """Narrow it down between two evaluations, each given by the steps done before it."""
        broken = [name for name, values in weights if not np.isfinite(values).all()]
        tensor = f"the weight {broken[0]}" if broken else "the evaluation's loss"
        earliest, latest = finite_at, diverged_at - 1
        for step, loss in self._losses:
            if not math.isfinite(float(loss)):
                latest = step
                break
            # The loss comes before the update, which may be the first to fail.
            earliest = max(earliest, step)
        self._read_norms(math.inf)
        earliest = min(max(earliest, self._last_finite_norms + 1), latest)
        is_exact = earliest == latest
        if self._first_tensor and self._first_tensor[0] <= latest:
            latest, tensor = self._first_tensor
            earliest = min(earliest, latest)
            is_exact = earliest == latest
        elif self.hyperparameters:
            is_exact = False
        closely = "--set log_every=1" if self.hyperparameters else "--eval-every-steps 1"
        rerun = None if is_exact else f"--seed {seed} --max-steps {latest + 1} {closely}"
        return Divergence(
            earliest_step=earliest, latest_step=latest, tensor=tensor, rerun_with=rerun
        )
