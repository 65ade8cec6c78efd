"""Ctrl-C and SIGTERM: the first asks for a checkpoint, and the second does not wait for it."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

# How long a step, an evaluation and the checkpoint after them may take.
_GRACE_S = {signal.SIGINT: 15.0, signal.SIGTERM: 120.0}


class Interrupted(KeyboardInterrupt):
    """A signal ended the command."""

    def __init__(self, number: int, message: str = "Stopped. Carry on with --resume.") -> None:
        super().__init__(message)
        self.number = number


@dataclass
class Interrupts:
    # The first signal, if one has come.
    number: int = 0
    _deadline: float = float("inf")

    def out_of_patience(self) -> bool:
        return time.monotonic() > self._deadline

    def _receive(self, number: int, frame: Any) -> None:
        if self.number:
            raise Interrupted(self.number)
        self.number = number
        self._deadline = time.monotonic() + _GRACE_S[signal.Signals(number)]


@contextmanager
def caught() -> Iterator[Interrupts]:
    """Yield what has come; only the main thread hears signals."""
    interrupts = Interrupts()
    hears = threading.current_thread() is threading.main_thread()
    before = {number: signal.signal(number, interrupts._receive) for number in _GRACE_S if hears}
    try:
        yield interrupts
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
