"""The benchmark's clock: every moment of a trial is booked to exactly one account."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from algoray.runner.progress import Progress
from algoray.runner.system.peers import Peers

Account: TypeAlias = Literal["submission_s", "eval_s", "logging_s"]


class Clock:
    """Books time into `Progress`. The leader keeps it, so all ranks hold the same figures."""

    def __init__(
        self, progress: Progress, peers: Peers, wait: Callable[[], None], now: Callable[[], float]
    ) -> None:
        self._progress = progress
        self._peers = peers
        self._wait = wait
        self._now = now
        self._account: Account | None = None
        self._since = 0.0

    def switch(self, account: Account | None) -> None:
        """Book the time since the last switch, and charge `account` from now on."""
        self._wait()  # Devices run behind Python; unfinished work belongs to whoever issued it.
        reading = self._peers.decide(self._now)
        if self._account:
            booked = getattr(self._progress, self._account)
            setattr(self._progress, self._account, booked + reading - self._since)
        self._account, self._since = account, reading

    def glance(self) -> float:
        """Return the submission's time so far without waiting for anything; for the leader."""
        running = self._now() - self._since if self._account == "submission_s" else 0.0
        return self._progress.submission_s + running
