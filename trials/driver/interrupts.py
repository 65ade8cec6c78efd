"""Signals: the first asks for a checkpoint, and a second Ctrl-C does not wait for it."""

import errno
import math
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, TextIO

from algoray.runner.control import Control
from algoray.runner.system.patches import patched
from algoray.runner.system.signals import SCHEDULER_SIGNALS

# How long a step, an evaluation and the checkpoint after them may take.
_GRACE_S = {signal.SIGINT: 15.0, signal.SIGHUP: 120.0} | dict.fromkeys(SCHEDULER_SIGNALS, 120.0)


class Interrupted(KeyboardInterrupt):
    """A signal ended the command."""

    def __init__(self, number: int, message: str = "Stopped.") -> None:
        super().__init__(message)
        self.number = number


@dataclass
class Interrupts:
    # The first signal, if one has come.
    number: int = 0
    _deadline: float = math.inf

    def control(self) -> Control:
        """Return what the signals so far ask of running trials."""
        return Control(suspend=bool(self.number), abort=time.monotonic() > self._deadline)

    def _receive(self, number: int, frame: Any) -> None:
        # Schedulers and `timeout` send SIGTERM to a process and again to its group.
        if not self.number:
            self.number = number
            self._deadline = time.monotonic() + _GRACE_S[signal.Signals(number)]
        elif number == signal.SIGINT:
            raise Interrupted(self.number)


class _Outlasting:
    """A stream that outlasts its reader: Ctrl-C also ends the `tee` that a command is piped to."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        self._attempt(self._stream.write, text)
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def _attempt(self, call: Any, *arguments: str) -> None:
        try:
            call(*arguments)
        except OSError as error:
            if error.errno not in (errno.EPIPE, errno.EIO):
                raise
            with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                os.dup2(nowhere.fileno(), self._stream.fileno())


@contextmanager
def caught() -> Iterator[Interrupts]:
    """Yield what has come; only the main thread hears signals."""
    interrupts = Interrupts()
    with ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in _GRACE_S:
                if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup
                    stack.callback(
                        signal.signal, number, signal.signal(number, interrupts._receive)
                    )
            for name in ("stdout", "stderr"):
                stack.enter_context(patched(sys, name, _Outlasting(getattr(sys, name))))
        yield interrupts
