"""The time that a framework spends compiling, which a scaled clock does not charge."""

import threading
import time


class CompilationTimer:
    """Adds up the spans between `begin` and `end`, which a framework calls, and may nest.

    Without `any_thread` only the thread that made it counts, since training goes on while another
    one compiles.
    """

    def __init__(self, *, any_thread: bool = False) -> None:
        self._thread = None if any_thread else threading.get_ident()
        self._depth = 0
        # The seconds of the spans that have ended, and the start of the one that has not. They
        # are replaced together, since the heartbeat's thread reads them.
        self._reading: tuple[float, float | None] = (0.0, None)

    def begin(self) -> None:
        if self._thread in (None, threading.get_ident()):
            self._depth += 1
            if self._depth == 1:
                self._reading = self._reading[0], time.perf_counter()

    def end(self) -> None:
        if self._thread in (None, threading.get_ident()) and self._depth:
            self._depth -= 1
            if self._depth == 0:
                self._reading = self.seconds(), None

    def seconds(self) -> float:
        ended_s, since = self._reading
        return ended_s if since is None else ended_s + time.perf_counter() - since
