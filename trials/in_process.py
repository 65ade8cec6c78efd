"""Running a trial's only worker in this process, without Ray."""

import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from algoray.runner.errors import AlgorayError, HungError
from algoray.runner.options.config import Options
from algoray.trials.driver.layout import Node, this_machine
from algoray.trials.driver.monitor import TICK_S, Monitor
from algoray.trials.mailbox import Mailbox, MemoryMailbox
from algoray.trials.worker.context import Job, WorkerContext, serve

# A job that is stuck outside Python hears no signal; only the end of the process frees its GPU.
_LEAVING_S = 60.0


class _Ended(BaseException):
    """Unwinds the job, past any handler of the submission's."""


class InProcess:
    def __init__(self) -> None:
        self.mailbox: Mailbox = MemoryMailbox()

    def nodes(self, options: Options) -> Sequence[Node]:
        node = this_machine()
        return [replace(node, gpus=min(node.gpus, 1)) if options.framework == "pytorch" else node]

    def run(self, job: Job[object], monitor: Monitor) -> None:
        ended, errors = threading.Event(), list[AlgorayError]()
        hears = threading.current_thread() is threading.main_thread()

        def follow() -> None:
            while not ended.wait(2 * TICK_S):
                try:
                    monitor.tick()
                except AlgorayError as error:
                    debugged = isinstance(error, HungError) and _at_breakpoint()
                    if hears and not monitor.done and not debugged:
                        errors.append(error)
                        return _end_job(error, ended)

        def unwind(*_: Any) -> None:
            if not ended.is_set():
                raise _Ended

        monitor.tick()
        follower = threading.Thread(target=follow, daemon=True)
        with ExitStack() as stack:
            if hears:
                stack.callback(signal.signal, signal.SIGUSR2, signal.signal(signal.SIGUSR2, unwind))
            follower.start()
            stack.callback(follower.join)
            try:
                # The job keeps the caller's thread, so that a debugger can stop in it.
                serve(WorkerContext(monitor.layout, self.mailbox, monitor.attempt), job)
            except _Ended:
                raise errors[0] from None
            finally:
                ended.set()
        monitor.tick()

    def release(self) -> None:
        pass


def _at_breakpoint() -> bool:
    frame: Any = sys._current_frames()[threading.main_thread().ident or 0]
    while frame and not frame.f_globals.get("__name__", "").startswith(("bdb", "_pydevd")):
        frame = frame.f_back
    return frame is not None


def _end_job(error: AlgorayError, ended: threading.Event) -> None:
    signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGUSR2)
    if not ended.wait(_LEAVING_S):
        print(f"Error: {error}", file=sys.stderr, flush=True)
        os._exit(1)
