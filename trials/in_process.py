"""Running a trial's only worker in this process, without Ray."""

import itertools
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from types import FrameType
from typing import Any

from algoray.runner.checkpoint.snapshot import is_own
from algoray.runner.errors import AlgorayError, HungError
from algoray.runner.options.config import Options
from algoray.trials.driver.layout import Node, this_machine
from algoray.trials.driver.monitor import TICK_S, Monitor
from algoray.trials.mailbox import Mailbox, MemoryMailbox
from algoray.trials.worker.context import Job, WorkerContext, serve

# A job that is stuck outside Python hears no signal; only the end of the process frees its GPU.
_LEAVING_S = 60.0
# No scheduler sends this one, and a process without a handler ignores it.
_UNWIND = signal.SIGURG


class _Ended(BaseException):
    """Unwinds the job, past any handler of the submission's."""

    def __init__(self, error: AlgorayError) -> None:
        self.error = error


class InProcess:
    def __init__(self) -> None:
        self.mailbox: Mailbox = MemoryMailbox()

    def nodes(self, options: Options) -> Sequence[Node]:
        node = this_machine()
        return [replace(node, gpus=min(node.gpus, 1)) if options.framework == "pytorch" else node]

    def run(self, job: Job[object], monitor: Monitor) -> None:
        watcher = _Watcher(monitor)
        monitor.tick()
        try:
            with watcher:
                # The job keeps the caller's thread, so that a debugger can stop in it.
                serve(WorkerContext(monitor.layout, self.mailbox, monitor.attempt), job)
        except _Ended as ended:
            raise ended.error from None
        monitor.tick()

    def release(self) -> None:
        pass


class _Watcher:
    """Ticks the monitor from a thread, and unwinds the job if that raises."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._can_unwind = threading.current_thread() is threading.main_thread()
        self._ended = threading.Event()
        self._error: AlgorayError | None = None
        self._unwinding = False
        self._thread = threading.Thread(target=self._watch, daemon=True)
        self._stack = ExitStack()

    def __enter__(self) -> None:
        if self._can_unwind:
            self._stack.callback(signal.signal, _UNWIND, signal.signal(_UNWIND, self._unwind))
        self._thread.start()

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        with self._stack:
            self._thread.join()

    def _watch(self) -> None:
        while not self._ended.wait(2 * TICK_S):
            try:
                self._monitor.tick()
            except AlgorayError as error:
                debugged = isinstance(error, HungError) and _at_breakpoint()
                if self._can_unwind and not self._monitor.done and not debugged:
                    self._end_job(error)
                    return

    def _end_job(self, error: AlgorayError) -> None:
        self._error = error
        deadline = time.monotonic() + _LEAVING_S
        while time.monotonic() < deadline:
            if self._must_wait():
                deadline = time.monotonic() + _LEAVING_S
            elif not self._unwinding:
                signal.pthread_kill(threading.main_thread().ident or 0, _UNWIND)
            if self._ended.wait(TICK_S):
                return
        print(f"Error: {error}", file=sys.stderr, flush=True)
        os._exit(1)

    def _must_wait(self) -> bool:
        """A library whose import is cut off stays broken for as long as the process lives."""
        return not isinstance(self._error, HungError) and _imports_a_library()

    def _unwind(self, *_: Any) -> None:
        if self._error and not (self._unwinding or self._ended.is_set() or self._must_wait()):
            self._unwinding = True
            raise _Ended(self._error)


def _job_frames() -> Iterator[FrameType]:
    """Yield the main thread's calls inside the job, innermost first."""
    innermost = sys._current_frames()[threading.main_thread().ident or 0]
    frames = (frame for frame, _ in traceback.walk_stack(innermost))
    return itertools.takewhile(lambda frame: frame.f_code is not serve.__code__, frames)


def _at_breakpoint() -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame in _job_frames())
    return any(name.startswith(("bdb", "_pydevd")) for name in modules)


def _imports_a_library() -> bool:
    bodies = (frame for frame in _job_frames() if frame.f_code.co_name == "<module>")
    return any(not is_own(frame.f_globals.get("__name__")) for frame in bodies)
