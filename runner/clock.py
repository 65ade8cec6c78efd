"""The benchmark's clock: every moment of a trial is booked to exactly one account."""

from collections.abc import Callable
from typing import Literal, TypeAlias

from algoray.runner.progress import Progress
from algoray.runner.system.peers import Peers

Account: TypeAlias = Literal["submission_s", "eval_s", "logging_s"]


class Clock:
    """Books time into `Progress`. The leader keeps it, so all ranks hold the same figures.

    A second of the submission's counts as `scale` seconds; the other accounts are never scaled.
    `compiled_s` gives the time that this process has spent compiling so far.
    """

    def __init__(
        self,
        progress: Progress,
        peers: Peers,
        wait: Callable[[], None],
        now: Callable[[], float],
        scale: float = 1.0,
        compiled_s: Callable[[], float] = lambda: 0.0,
    ) -> None:
        self._progress = progress
        self._peers = peers
        self._wait = wait
        self._now = now
        self._scale = scale
        self._account: Account | None = None
        self._compiled_s = compiled_s
        # The reading of `compiled_s` at the last switch, while compilation is free.
        self._free_from: float | None = None
        self._since = 0.0

    def switch(self, account: Account | None, *, compiles_free: bool = False) -> None:
        """Book the time since the last switch, and charge `account` from now on.

        With `compiles_free`, the submission is not charged for compiling until the next switch.
        """
        self._wait()  # Devices run behind Python; unfinished work belongs to whoever issued it.
        progress, reading = self._progress, self._peers.broadcast(self._now)
        spent_s = reading - self._since
        if self._account == "submission_s":
            # All ranks wait for the one that compiles longest.
            free_s = 0.0 if self._free_from is None else max(self._peers.gather(self._free_s()))
            progress.submission_s += max(spent_s - free_s, 0.0) * self._scale
            progress.raw_submission_s += spent_s
        elif self._account:
            setattr(progress, self._account, getattr(progress, self._account) + spent_s)
        self._account, self._since = account, reading
        self._free_from = self._compiled_s() if compiles_free else None

    def elapsed_s(self) -> float:
        """Return the submission's time so far without waiting for anything; for the leader."""
        if self._account != "submission_s":
            return self._progress.submission_s
        spent_s = self._now() - self._since - self._free_s()
        return self._progress.submission_s + max(spent_s, 0.0) * self._scale

    def _free_s(self) -> float:
        free_from = self._free_from  # The heartbeat's thread calls this too.
        return 0.0 if free_from is None else self._compiled_s() - free_from
