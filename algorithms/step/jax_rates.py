"""The learning rate for an Optax function that cannot take it as a traced number."""

from collections.abc import Callable
from typing import Any


class ScheduledRate:
    """A schedule, which also computes as this step's rate and compares as the peak."""

    def __init__(self, peak: float, now: Any, schedule: Callable[[Any], Any]) -> None:
        self._peak, self._now, self._schedule = peak, now, schedule

    def __call__(self, count: Any) -> Any:
        return self._schedule(count)

    def __lt__(self, other: float) -> bool:
        return self._peak < other

    def __le__(self, other: float) -> bool:
        return self._peak <= other

    def __gt__(self, other: float) -> bool:
        return self._peak > other

    def __ge__(self, other: float) -> bool:
        return self._peak >= other

    def __neg__(self) -> Any:
        return -self._now

    def __mul__(self, other: Any) -> Any:
        return self._now * other

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._now / other

    def __rtruediv__(self, other: Any) -> Any:
        return other / self._now

    def __pow__(self, other: Any) -> Any:
        return self._now**other

    def __repr__(self) -> str:
        return repr(self._peak)
