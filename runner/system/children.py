"""Calling functions in a fresh Python process that cannot outlive this one."""

import os
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import BrokenExecutor, Executor
from contextlib import contextmanager
from typing import TypeVar

from algoray.runner.errors import AlgorayError, TrialError, WorkerLostError
from algoray.runner.system.signals import SCHEDULER_SIGNALS

Value = TypeVar("Value")


@contextmanager
def child_process(environment: Mapping[str, str]) -> Iterator[Executor]:
    """Yield an executor of one process. Unlike the standard library's, it reruns no main script."""
    import loky

    executor = loky.ProcessPoolExecutor(
        1, initializer=_depend_on, initargs=(os.getpid(),), env=dict(environment)
    )
    try:
        yield executor
    finally:
        executor.shutdown(kill_workers=True)


def call_in_child(call: Callable[[], Value], environment: Mapping[str, str] = {}) -> Value:
    """Return what the picklable call returns."""
    with child_process(environment) as child:
        try:
            return child.submit(call).result()
        except BrokenExecutor as error:
            raise WorkerLostError(f"A child process died: {error}") from None
        except Exception as error:
            raise portable(error) from None


def portable(error: Exception) -> AlgorayError:
    """Return the error that is being handled in a form that another process can raise."""
    return error if isinstance(error, AlgorayError) else TrialError(traceback.format_exc())


def _depend_on(parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    # Signals to the whole job are for the parent, which may want a last checkpoint first.
    for number in (signal.SIGINT, *SCHEDULER_SIGNALS):
        signal.signal(number, signal.SIG_IGN)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    threading.Thread(target=end_with_parent, daemon=True).start()
