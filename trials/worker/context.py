"""A worker's place in its trial, and how it keeps in touch with the driver."""

import io
import os
import shutil
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

from algoray.runner.control import Control
from algoray.runner.errors import AlgorayError, WorkerLostError
from algoray.runner.progress import Row
from algoray.runner.system.environment import environment
from algoray.runner.system.peers import Peers
from algoray.runner.trainer import RankInfo
from algoray.trials.mailbox import Mailbox, MemoryMailbox
from algoray.trials.messages import Layout, Phase, WorkerStatus, controls_for_worker, statuses_of
from algoray.trials.worker.failures import explain
from algoray.trials.worker.loaders import LoaderPool, in_child_processes

BEAT_S = 0.25
# Of what the submission prints between two beats, the console gets the newest.
_LINES_HELD = 200
_FRAMES_SHOWN = 3


@dataclass
class WorkerContext:
    layout: Layout
    mailbox: Mailbox = field(default_factory=MemoryMailbox)
    # The attempt's name, which is also the address of its driver.
    attempt: str = "alone"
    rank_info: RankInfo = field(default_factory=RankInfo)
    peers: Peers = field(default_factory=Peers)
    # Whether the process exists for this attempt alone; else it may be a user's own.
    own_process: bool = False
    # What the cluster calls this node, and the GPUs that it granted.
    node_id: str = ""
    gpu_ids: tuple[str, ...] = ()
    loaders: LoaderPool = in_child_processes
    spare_cpus: Callable[[], int] = lambda: 0
    # Tells the cluster of an evaluation; every rank calls it, off the clock.
    report: Callable[[Row], None] = lambda row: None
    control: Control = field(default_factory=Control)
    warnings: tuple[str, ...] = ()
    # Adds what the job knows of its progress to a status; the heartbeat's thread calls it.
    describe: Callable[[WorkerStatus], WorkerStatus] = lambda status: status
    phase: Phase = "starting"
    phases_entered: int = 0

    @property
    def node(self) -> str:
        return f"{socket.gethostname()} ({self.rank_info.host})"

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings += (message,)

    def enter(self, phase: Phase) -> None:
        """Begin a phase, or the same one anew; each has a limit in wall time."""
        self.phase = phase
        self.phases_entered += 1

    def suspend(self) -> None:
        self.control |= Control(suspend=True)


Answer = TypeVar("Answer")
# What every worker of an attempt runs; rank 0's result goes to the driver.
Job: TypeAlias = Callable[[WorkerContext], Answer]


def serve(context: WorkerContext, job: Job[object]) -> AlgorayError | None:
    """Run the job, and send the driver its result or its error; the error is returned too."""
    answer, failure = None, None
    with _own_temporary_folder(context) as scratch:
        heartbeat = _Heartbeat(context, scratch)
        try:
            relay = _Relay(heartbeat.lines)
            with heartbeat, redirect_stdout(relay) if context.own_process else nullcontext():
                answer = job(context)
        except (Exception, SystemExit) as error:
            failure = explain(error)
    heartbeat.send(done=True, answer=answer, failure=failure)
    return failure


class _Heartbeat:
    """A thread that sends the worker's status and takes the driver's controls."""

    def __init__(self, context: WorkerContext, scratch: Path) -> None:
        self._context, self._scratch = context, scratch
        self._job_thread = threading.get_ident()
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._beat, daemon=True)
        self._last = WorkerStatus()
        self.lines: deque[str] = deque(maxlen=_LINES_HELD)

    def __enter__(self) -> None:
        self._receive()
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def send(self, **ending: Any) -> None:
        context = self._context
        status = WorkerStatus(
            rank=context.peers.rank,
            host=context.rank_info.host,
            node_id=context.node_id,
            pid=os.getpid(),
            unix_s=time.time(),
            phase=context.phase,
            phases_entered=context.phases_entered,
            suspending=context.control.suspend,
            warnings=context.warnings,
            new_lines=tuple(self.lines.popleft() for _ in range(len(self.lines))),
            **ending,
        )
        status = context.describe(status)
        if status.activity == self._last.activity:
            status = replace(status, stack=self._stack())
        self._last = status
        context.mailbox.send(statuses_of(context.attempt), status)

    def _stack(self) -> str:
        frames = traceback.walk_stack(sys._current_frames()[self._job_thread])
        inner = traceback.StackSummary.extract(frames, limit=_FRAMES_SHOWN, lookup_lines=False)
        return ", called from ".join(f"{f.name} ({f.filename}:{f.lineno})" for f in inner)

    def _receive(self) -> None:
        context = self._context
        for control in context.mailbox.receive(
            controls_for_worker(context.attempt, context.peers.rank)
        ):
            context.control |= control

    def _beat(self) -> None:
        context, lost = self._context, None
        while True:
            if context.peers.cut():
                lost = WorkerLostError(f"{context.node} cannot reach another worker's node.")
            with suppress(WorkerLostError):  # A mailbox that is out of reach may come back.
                self.send(failure=lost)
                self._receive()
            if context.control.abort and context.own_process:
                shutil.rmtree(self._scratch, ignore_errors=True)
                os._exit(1)  # The trainer may be stuck in a collective, where nothing reaches it.
            if self._ended.wait(BEAT_S):
                return


@contextmanager
def _own_temporary_folder(context: WorkerContext) -> Iterator[Path]:
    """Keep trials apart whose submission writes a file of a fixed name there."""
    before, name = tempfile.tempdir, f"algoray-{context.attempt}-{context.rank_info.node_rank}"
    scratch = Path(tempfile.gettempdir()) / name
    scratch.mkdir(mode=0o700, exist_ok=True)
    (mine := scratch / f".{context.peers.rank}").touch()
    tempfile.tempdir = str(scratch)
    try:
        with environment({"TMPDIR": scratch}):
            yield scratch
    finally:
        tempfile.tempdir = before
        mine.unlink(missing_ok=True)
        # The node's last worker tidies up, and two may both be the last.
        with suppress(FileNotFoundError):
            if not any(scratch.glob(".[0-9]*")):
                shutil.rmtree(scratch, ignore_errors=True)


class _Relay(io.TextIOBase):
    """Standard output that also reaches the user's console."""

    def __init__(self, lines: deque[str]) -> None:
        self._lines = lines
        self._stream = sys.stdout
        self._begun = ""

    def write(self, text: str) -> int:
        *lines, self._begun = (self._begun[-2000:] + text).split("\n")
        self._lines.extend(line[:2000] for line in lines)
        return self._stream.write(text)

    def flush(self) -> None:
        self._stream.flush()

    def fileno(self) -> int:
        return self._stream.fileno()
