"""What others ask of a running trial."""

import math
from dataclasses import dataclass

from algoray.runner.progress import Ending


@dataclass(frozen=True)
class Control:
    # Past this submission time the trial cannot change its sweep's result.
    bound_s: float = math.inf
    # End now, and record this as the reason.
    stop: Ending | None = None
    # Write a checkpoint and leave, to be resumed later.
    suspend: bool = False
    # Leave at once.
    abort: bool = False

    def __or__(self, other: "Control") -> "Control":
        """Return the stricter of the two in each respect; nothing that is asked is taken back.

        >>> Control(bound_s=5) | Control(bound_s=9, suspend=True)
        Control(bound_s=5, stop=None, suspend=True, abort=False)
        """
        return Control(
            min(self.bound_s, other.bound_s),
            self.stop or other.stop,
            self.suspend or other.suspend,
            self.abort or other.abort,
        )
