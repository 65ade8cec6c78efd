"""Calling a function in a fresh Python process that cannot outlive this one."""

import os
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from typing import TypeVar

from algoray.runner.errors import AlgorayError, TrialError, WorkerLostError

Value = TypeVar("Value")


def call_in_child(call: Callable[[], Value], environment: Mapping[str, str] = {}) -> Value:
    """Return what the picklable call returns. Unlike `multiprocessing`, rerun no main script."""
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as answers:
        try:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(writing)],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[writing],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), **environment},
                # Ctrl-C is for the parent, which may want a last checkpoint first.
                process_group=0,
            )
        finally:
            os.close(writing)
        assert child.stdin is not None
        try:
            pickle.dump(call, child.stdin)
            child.stdin.flush()
            outcome: Value | AlgorayError = pickle.load(answers)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            raise WorkerLostError(f"A child process ended with status {child.wait()}.") from None
        finally:
            child.kill()
            child.communicate()
    if isinstance(outcome, AlgorayError):
        raise outcome
    return outcome


def portable(error: Exception) -> AlgorayError:
    """Return the error that is being handled in a form that another process can raise."""
    return error if isinstance(error, AlgorayError) else TrialError(traceback.format_exc())


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(1)


def _main() -> None:
    try:
        call = pickle.load(sys.stdin.buffer)
        threading.Thread(target=_end_with_parent, daemon=True).start()
        outcome = call()
    except Exception as error:
        outcome = portable(error)
    with os.fdopen(int(sys.argv[1]), "wb") as answers:
        pickle.dump(outcome, answers)


if __name__ == "__main__":
    _main()
