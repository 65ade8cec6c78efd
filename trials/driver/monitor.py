"""The supervisor's side of one attempt: reading the workers' reports, and answering."""

import time
from collections.abc import Callable, Sequence
from typing import Protocol

from algoray.runner.errors import AlgorayError, WorkerLostError
from algoray.runner.options.config import Options
from algoray.trials.driver.layout import Node
from algoray.trials.messages import Board, Layout, Word, WorkerStatus
from algoray.trials.worker.context import Job

TICK_S = 0.1


class View(Protocol):
    """Whoever follows a trial, and may steer it."""

    def say(self, text: str) -> None: ...

    def follow(self, report: WorkerStatus, word: Word) -> None:
        """Take rank 0's latest report, and change the word to the workers if need be."""


class Monitor:
    def __init__(self, board: Board, attempt: str, layout: Layout, view: View) -> None:
        self.board, self.attempt, self.layout, self.view = board, attempt, layout, view
        self.reports = [WorkerStatus() for _ in range(layout.workers)]
        # When each worker's report last changed.
        self.heard = [time.monotonic()] * layout.workers
        self.word = Word()
        # Whether the workers were suspended because one of their nodes is about to go.
        self.draining = False
        # Called at each tick; it may raise to end the attempt.
        self.check: Callable[[], None] = lambda: None
        self._posted = self.word.dumps()
        self._warned: set[str] = set()

    @property
    def done(self) -> bool:
        return all(report.done for report in self.reports)

    def tick(self) -> None:
        """Exchange news; raises a worker's error."""
        self._read()
        self.view.follow(self.reports[0], self.word)
        if self.error():
            self._read()  # A failure's cause is posted before its effects, but may be read after.
        if error := self.error():
            raise error
        self.check()
        self.announce()

    def announce(self) -> None:
        if (text := self.word.dumps()) != self._posted:
            self.board.post(f"{self.attempt}/word", text)
            self._posted = text

    def error(self) -> AlgorayError | None:
        """Return the failure that explains the others, if any worker has failed."""
        failed = [report for report in self.reports if report.failure]
        failed.sort(key=lambda r: (isinstance(r.error(), WorkerLostError), (r.failure or "")[-1]))
        return failed[0].error() if failed else None

    def _read(self) -> None:
        for rank, before in enumerate(self.reports):
            report = WorkerStatus.loads(self.board.read(f"{self.attempt}/{rank}"))
            if report.beats != before.beats:
                self.reports[rank], self.heard[rank] = report, time.monotonic()
            for warning in (text for text in report.warnings if text not in self._warned):
                self._warned.add(warning)
                self.view.say(f"Warning: {warning}")


class Launcher(Protocol):
    """Starts workers: in this process, or on a cluster."""

    board: Board

    def nodes(self) -> Sequence[Node]:
        """Return the nodes that there are or may be."""

    def run(self, job: Job, options: Options, monitor: Monitor) -> None:
        """Run the job on the watch's layout, ticking the watch until all are done or it raises."""
