"""The driver's side of one attempt: reading the workers' statuses, and steering them."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from algoray.runner.control import Control
from algoray.runner.errors import AlgorayError, HungError, SuspendedError, WorkerLostError
from algoray.runner.options.config import Options
from algoray.trials.driver.layout import Node
from algoray.trials.mailbox import Mailbox
from algoray.trials.messages import Layout, Phase, WorkerStatus, controls_for_worker, statuses_of

TICK_S = 0.1
# How long each phase may show no progress, as a multiple of --frozen-after.
_PATIENCE: dict[Phase, int] = {
    "starting": 15,
    "opening the data": 600,
    "setting up": 15,
    "compiling": 60,
    "training": 15,
    "evaluating": 15,
    "saving": 60,
}
# Imports alone may take most of this on a busy machine.
_LEAST_PATIENCE_S = 60.0


class View(Protocol):
    """Whoever follows a trial, and may steer it."""

    def say(self, text: str) -> None: ...

    def on_status(self, news: Sequence[WorkerStatus]) -> Control:
        """Take rank 0's statuses since the last call, and return what is asked of the workers."""


class Monitor:
    def __init__(
        self, mailbox: Mailbox, attempt: str, layout: Layout, options: Options, view: View
    ) -> None:
        self.mailbox, self.attempt, self.layout = mailbox, attempt, layout
        self.options, self.view = options, view
        self.statuses = [WorkerStatus(rank) for rank in range(layout.workers)]
        # When each worker was last heard, and when any last got on with its work.
        self.heard = [time.monotonic()] * layout.workers
        self._progressed = time.monotonic()
        self.control = Control()
        self._warned: set[str] = set()
        self._first_heard: float | None = None

    @property
    def done(self) -> bool:
        return all(status.done for status in self.statuses)

    @property
    def held_s(self) -> float:
        """The time since the first worker was heard, which leaves out any wait for nodes."""
        return 0.0 if self._first_heard is None else time.monotonic() - self._first_heard

    def tick(self) -> None:
        """Exchange news; raises whatever ends the attempt early."""
        self.send_control(self.view.on_status(self._read()))
        failed = [status for status in self.statuses if status.failure]
        if failed:
            # The failure that explains the others.
            failed.sort(key=lambda s: (isinstance(s.failure, WorkerLostError), s.unix_s))
            raise failed[0].failure or AlgorayError()
        if self.done:
            return
        if self.control.abort or (self.control.suspend and self._has_nothing_to_save()):
            raise SuspendedError("Stopped.")
        self._check_progress()

    def _has_nothing_to_save(self) -> bool:
        """A leader that has not yet heard of the suspension may have begun since its status."""
        leader = self.statuses[0]
        return not leader.training and (leader.suspending or not leader.pid)

    def send_control(self, control: Control) -> None:
        if (control := self.control | control) != self.control:
            self.control = control
            for rank in range(self.layout.workers):
                self.mailbox.send(controls_for_worker(self.attempt, rank), control)

    def _read(self) -> list[WorkerStatus]:
        news = self.mailbox.receive(statuses_of(self.attempt))
        if news and self._first_heard is None:
            self._first_heard = time.monotonic()
        for status in news:
            if status.activity != self.statuses[status.rank].activity:
                self._progressed = time.monotonic()
            self.statuses[status.rank], self.heard[status.rank] = status, time.monotonic()
            for warning in (text for text in status.warnings if text not in self._warned):
                self._warned.add(warning)
                self.view.say(f"Warning: {warning}")
        return [status for status in news if status.rank == 0]

    def _check_progress(self) -> None:
        started = [status for status in self.statuses if status.pid]
        if not started:
            return
        leader, frozen_s = self.statuses[0], self.options.frozen_after
        limit_s = max(_LEAST_PATIENCE_S, *(frozen_s * _PATIENCE[s.phase] for s in started))
        if leader.past_budget and leader.phase == "training":
            limit_s = frozen_s  # Nothing that this step may yet do can count.
        elif leader.past_budget and leader.phase == "compiling":
            limit_s = max(_LEAST_PATIENCE_S, frozen_s)
        if time.monotonic() - self._progressed > limit_s:
            places = "".join(f"\n  rank {s.rank} on {s.host}: {s.place}" for s in started)
            raise HungError(
                f"The trial has hung for {limit_s:g} s; if it was only slow, raise "
                f"--frozen-after.{places}"
            )


class Launcher(Protocol):
    """Starts workers: in this process, or on a cluster."""

    mailbox: Mailbox

    def nodes(self, options: Options) -> Sequence[Node]:
        """Return the nodes that there are or may be."""

    def run(self, job: Callable[[Any], object], monitor: Monitor) -> None:
        """Run the job on the monitor's layout, ticking it until all are done or it raises."""

    def release(self) -> None:
        """Give up the workers, which may have been started again for a further attempt."""
