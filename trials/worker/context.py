"""A worker's place in a crew, and how it keeps in touch with its supervisor."""

import io
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from algoray.runner.errors import WorkerLostError
from algoray.runner.system.environment import environment
from algoray.runner.system.peers import Peers
from algoray.runner.trainer import RankInfo
from algoray.trials.messages import Board, Layout, Word, WorkerStatus
from algoray.trials.worker.failures import explain

BEAT_S = 0.25
_LINES_HELD = 200


@dataclass
class WorkerContext:
    layout: Layout
    board: Board
    # The attempt's name, under which its workers and its supervisor post.
    attempt: str
    rank_info: RankInfo = field(default_factory=RankInfo)
    peers: Peers = field(default_factory=Peers)
    # Whether the process exists for this attempt alone; else it may be a user's own.
    own_process: bool = False
    # The GPUs that the cluster granted.
    gpu_ids: tuple[str, ...] = ()
    # How the cluster runs loader workers; None for child processes.
    launch_loaders: Any = None
    orders: Word = field(default_factory=Word)
    report: WorkerStatus = field(default_factory=WorkerStatus)
    # Brings the report up to date before it is posted.
    refresh: Callable[[], None] = lambda: None

    @property
    def node(self) -> str:
        return f"{socket.gethostname()} ({self.rank_info.host})"

    def warn(self, message: str) -> None:
        if message not in self.report.warnings:
            self.report.warnings = [*self.report.warnings, message]

    def post(self) -> None:
        self.report.beats += 1
        self.board.post(f"{self.attempt}/{self.peers.rank}", self.report.dumps())

    def hear(self) -> Word:
        word = Word.loads(self.board.read(f"{self.attempt}/word"))
        self.orders.bound_s = min(self.orders.bound_s, word.bound_s)
        self.orders.suspend = self.orders.suspend or word.suspend
        return word


# What every worker of a crew runs; its result must suit JSON.
Job: TypeAlias = Callable[[WorkerContext], Any]


def serve(context: WorkerContext, job: Job) -> None:
    """Run the job; its result or its error goes on the board."""
    report, ended = context.report, threading.Event()
    report.host, report.pid = context.rank_info.host, os.getpid()
    context.hear()
    with _own_temporary_folder(context) as scratch:
        beating = threading.Thread(target=_beat, args=(context, ended, scratch), daemon=True)
        beating.start()
        try:
            with redirect_stdout(_Relay(report)) if context.own_process else nullcontext():
                report.answer = job(context)
        except (Exception, SystemExit) as error:
            report.fail(explain(error), time.time())
        finally:
            ended.set()
            beating.join()
    report.done = True
    context.refresh()
    context.post()


def _beat(context: WorkerContext, ended: threading.Event, scratch: Path) -> None:
    while True:
        context.refresh()
        if context.peers.cut():
            lost = WorkerLostError(f"{context.node} cannot reach another worker's node.")
            context.report.fail(lost, time.time())
        with suppress(Exception):  # A board that is out of reach may come back.
            context.post()
            if context.hear().abort and context.own_process:
                shutil.rmtree(scratch, ignore_errors=True)
                os._exit(1)  # The trainer may be stuck in a collective, where nothing reaches it.
        if ended.wait(BEAT_S):
            return


@contextmanager
def _own_temporary_folder(context: WorkerContext) -> Iterator[Path]:
    """Keep trials apart whose submission writes a file of a fixed name there."""
    before = tempfile.tempdir
    scratch = (
        Path(tempfile.gettempdir()) / f"algoray-{context.attempt}-{context.rank_info.node_rank}"
    )
    scratch.mkdir(mode=0o700, exist_ok=True)
    (mine := scratch / f".{context.peers.rank}").touch()
    tempfile.tempdir = str(scratch)
    try:
        with environment({"TMPDIR": scratch}):
            yield scratch
    finally:
        tempfile.tempdir = before
        mine.unlink(missing_ok=True)
        if not any(scratch.glob(".[0-9]*")):  # The node's last worker tidies up.
            shutil.rmtree(scratch, ignore_errors=True)


class _Relay(io.TextIOBase):
    """Standard output that also reaches the user's console."""

    def __init__(self, report: WorkerStatus) -> None:
        self._report = report
        self._stream = sys.stdout
        self._begun = ""

    def write(self, text: str) -> int:
        *lines, self._begun = (self._begun[-2000:] + text).split("\n")
        if lines:
            held = [*self._report.printed, *(line[:2000] for line in lines)][-_LINES_HELD:]
            count = self._report.lines_printed + len(lines)
            vars(self._report).update(printed=held, lines_printed=count)
        return self._stream.write(text)

    def flush(self) -> None:
        self._stream.flush()

    def fileno(self) -> int:
        return self._stream.fileno()
