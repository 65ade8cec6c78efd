"""Finding the step at which all ranks halt, without ever draining a device's queue."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from algoray.runner.errors import TrialError
from algoray.runner.system.peers import Peers

Mark = Callable[[], Any]
# An ordinary step waits only for work and messages that are this many steps old.
LAG = 2
# Marks would cost steps that are quicker than this a tenth of their time, so they get fewer.
_QUICK_STEP_S = 2e-3
_QUICK_STRIDE = 8
# A rank whose submission ended training waits this long for the others to do the same.
PATIENCE_S = 600.0


class Tick(NamedTuple):
    """What a rank tells the others after a step."""

    urgent: bool
    clock_s: float
    unix_s: float


class Pacer:
    """The leader decides after each step; on several ranks that takes effect `LAG` steps later."""

    def __init__(self, peers: Peers, elapsed_s: Callable[[], float]) -> None:
        self._peers = peers
        self._elapsed_s = elapsed_s
        self._marks: deque[tuple[int, Mark]] = deque()
        # The last step that was waited for, and the clock then.
        self._done: tuple[int, float] | None = None
        self._quick = False
        self._steps = 0
        self._sent: deque[Tick] = deque()
        self._readings: deque[float] = deque(maxlen=3)
        self._urged = False
        # The newest (submission time, Unix time) that all ranks know alike.
        self.agreed = (0.0, 0.0)

    def halts(self, mark: Callable[[], Mark | None], deadline_s: float, urgent: bool) -> bool:
        """Say whether to halt after this step; `mark()` gives what waits until it is done."""
        self._steps += 1
        # A mark has a cost. Alone, a rank is within four steps with one in every `LAG`.
        stride = 1 if self._peers.workers > 1 else _QUICK_STRIDE if self._quick else LAG
        if self._steps % stride == 0 and (wait := mark()):
            self._marks.append((self._steps, wait))
            if len(self._marks) > max(LAG // stride, 1):
                self._wait_for_oldest(deadline_s)
        clock_s = self._elapsed_s()
        if self._peers.workers == 1:
            self.agreed = clock_s, time.time()
            return urgent or clock_s >= deadline_s
        if self._peers.leads:
            urgent = urgent or self._urged or clock_s + self._step_s(clock_s) >= deadline_s
        tick = Tick(urgent, clock_s, time.time())
        self._peers.post(tick)
        self._sent.append(tick)
        if len(self._sent) <= LAG:
            return False
        mine, theirs = self._sent.popleft(), self._peers.collect()
        if any(isinstance(message, int) for message in theirs):
            raise _disagreement()
        self._urged = any(message.urgent for message in theirs)
        halt, clock_s, unix_s = mine if self._peers.leads else theirs[0]
        self.agreed = clock_s, unix_s
        return halt

    def _wait_for_oldest(self, deadline_s: float) -> None:
        step, wait = self._marks.popleft()
        wait()
        clock_s = self._elapsed_s()
        earlier_step, earlier_s = self._done or (step, clock_s)
        far = deadline_s - clock_s > 4 * _QUICK_STRIDE * _QUICK_STEP_S
        self._quick = far and clock_s - earlier_s < (step - earlier_step) * _QUICK_STEP_S
        self._done = step, clock_s

    def _step_s(self, clock_s: float) -> float:
        """Return a low estimate of a step's time.

        The lag of the devices and that of the decision add up to five steps at worst; deciding
        one step ahead keeps an evaluation within four.
        """
        self._readings.append(clock_s)
        if len(self._readings) < 3:
            return 0.0
        first, second, third = self._readings
        if self._steps == LAG + 1:
            return third - second  # The earlier steps were issued without waiting for a device.
        return min(second - first, third - second)

    def meet(self, step: int, *, unannounced: bool) -> None:
        """Check that all ranks halted at this step, and forget what was under way."""
        self._peers.post(step)
        timeout_s = PATIENCE_S if unannounced else None
        steps = self._peers.skip_to(lambda message: isinstance(message, int), timeout_s)
        if any(other != step for other in steps):
            raise _disagreement()
        self._urged, self._steps, self._done, self._quick = False, 0, None, False
        for queue in (self._marks, self._sent, self._readings):
            queue.clear()


def _disagreement() -> TrialError:
    return TrialError(
        "The submission raised TrainingCompleteError on some ranks only. Decide from values that "
        "all ranks share, such as global_step, eval_results or train_state."
    )
