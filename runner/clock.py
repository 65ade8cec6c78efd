"""The benchmark's clock: every moment of a trial is booked to exactly one account."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from algoray.runner.progress import Progress
from algoray.runner.system.peers import Peers

Account: TypeAlias = Literal["submission_s", "eval_s", "logging_s"]


class Clock:
    """Books time into `Progress`. The leader keeps it, so all ranks hold the same figures.

    A second of the submission's counts as `scale` seconds; the other accounts are never scaled.
    """

    def __init__(
        self,
        progress: Progress,
        peers: Peers,
        wait: Callable[[], None],
        now: Callable[[], float],
        scale: float = 1.0,
    ) -> None:
        self._progress = progress
        self._peers = peers
        self._wait = wait
        self._now = now
        self._scale = scale
        self._account: Account | None = None
        self._flat_s: float | None = None
        self._since = 0.0

    def switch(self, account: Account | None, flat_s: float | None = None) -> None:
        """Book the time since the last switch, and charge `account` from now on.

        With `flat_s`, the submission is charged that much, however long the next switch takes.
        """
        self._wait()  # Devices run behind Python; unfinished work belongs to whoever issued it.
        progress, reading = self._progress, self._peers.broadcast(self._now)
        spent_s = reading - self._since
        if self._account == "submission_s":
            progress.submission_s += self._charge_s(spent_s)
            progress.raw_submission_s += spent_s
        elif self._account:
            setattr(progress, self._account, getattr(progress, self._account) + spent_s)
        self._account, self._flat_s, self._since = account, flat_s, reading

    def elapsed_s(self) -> float:
        """Return the submission's time so far without waiting for anything; for the leader."""
        if self._account != "submission_s":
            return self._progress.submission_s
        return self._progress.submission_s + self._charge_s(self._now() - self._since)

    def _charge_s(self, spent_s: float) -> float:
        return spent_s * self._scale if self._flat_s is None else self._flat_s
