"""Where a trial stands: all that a resume needs besides tensors."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

Row: TypeAlias = dict[str, float]
Ending: TypeAlias = Literal["target", "budget", "max_steps", "submission", "diverged", "pruned"]


@dataclass
class Progress:
    step: int = 0
    batches_drawn: int = 0
    submission_s: float = 0.0
    eval_s: float = 0.0
    logging_s: float = 0.0
    # The part of `submission_s` that was spent inside the input queue.
    data_wait_s: float = 0.0
    preemptions: int = 0
    evaluations: list[Row] = field(default_factory=list)
    # Rows in `measurements.csv`; a resume drops what was written after them.
    rows_logged: int = 0
    # Those of all attempts so far, since the hardware may change at a resume.
    departures: list[str] = field(default_factory=list)
    ending: Ending | None = None
