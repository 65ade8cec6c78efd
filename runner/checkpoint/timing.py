"""When a checkpoint is worth the time for which it keeps the devices waiting."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

# Of wall time. The promise is 3%; the rest is room for a checkpoint that is slower than the last.
SHARE = 0.025
# Checkpoints may take this long in all however short the trial is, so small ones are never missed.
LEAST_ALLOWANCE_S = 2.0
# A checkpoint that is affordable waits this long for an evaluation, whose weights can be used.
PATIENCE_S = 600.0


class CheckpointTimer:
    """Keeps an attempt's checkpoints within their share, unless `every_s` asks for more."""

    def __init__(self, every_s: float | None, wall_s: Callable[[], float]) -> None:
        self._every_s, self._wall_s = every_s, wall_s
        self._began = wall_s()
        self._spent_s = 0.0
        self._affordable_from = -math.inf
        self._due = self._began + (every_s or PATIENCE_S)

    def is_affordable(self) -> bool:
        """Say whether an evaluation may bring a checkpoint now."""
        return self._wall_s() >= self._affordable_from

    def is_due(self) -> bool:
        """Say whether training should halt for a checkpoint."""
        return self._wall_s() >= self._due

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Time a checkpoint, and work out from its cost when the next may be."""
        start = self._wall_s()
        yield
        now = self._wall_s()
        cost_s = now - start
        self._spent_s += cost_s
        # The trial may end at any moment after the next one, and then writes another.
        needed_s = self._spent_s + 2 * cost_s
        if self._every_s is None and needed_s > LEAST_ALLOWANCE_S:
            self._affordable_from = self._began + needed_s / SHARE
        self._due = max(now, self._affordable_from) + (self._every_s or PATIENCE_S)
