"""Where a trial stands: all that a resume needs besides tensors."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Row: TypeAlias = dict[str, float]
Ending: TypeAlias = Literal[
    "target", "budget", "max_steps", "submission", "diverged", "pruned", "scheduler", "gave_up"
]


@dataclass
class Progress:
    step: int = 0
    batches_drawn: int = 0
    # In benchmark seconds under --time-scale, where the next keeps the real ones.
    submission_s: float = 0.0
    raw_submission_s: float = 0.0
    eval_s: float = 0.0
    logging_s: float = 0.0
    # The part of `raw_submission_s` that was spent inside the input queue.
    data_wait_s: float = 0.0
    # The wall time for which workers have held the devices, with their start-up and lost work.
    held_s: float = 0.0
    preemptions: int = 0
    evaluations: list[Row] = field(default_factory=list)
    # Rows in `measurements.csv`; a resume drops what was written after them.
    rows_logged: int = 0
    # Those of all attempts so far, since the hardware may change at a resume.
    departures: list[str] = field(default_factory=list)
    # The devices' names in each of those attempts, without repeats.
    devices: list[list[str]] = field(default_factory=list)
    ending: Ending | None = None
    # Releases before 0.3 had other steps of their own, whose state is migrated at a resume.
    step_origin: Literal["current", "earlier", "migrated"] = "current"

    def __post_init__(self) -> None:
        # A checkpoint from before there was a scale holds real seconds under the first name.
        self.raw_submission_s = self.raw_submission_s or self.submission_s
        # Earlier releases knew only the time in the loop.
        self.held_s = self.held_s or self._loop_s

    @property
    def _loop_s(self) -> float:
        return self.raw_submission_s + self.eval_s + self.logging_s

    def advance_to(self, evaluations: list[Row]) -> None:
        """Take over the evaluations that were written after this progress had been saved."""
        last, loop_s_before = evaluations[-1], self._loop_s
        self.evaluations = evaluations
        self.step, self.submission_s = int(last["global_step"]), last["score"]
        self.raw_submission_s = last.get("raw_submission_time", last["score"])
        self.eval_s = last["accumulated_eval_time"]
        self.logging_s = last["accumulated_logging_time"]
        self.held_s += self._loop_s - loop_s_before
