"""Running a trial's only worker in this process, without Ray."""

import _thread
import threading
from collections.abc import Sequence
from dataclasses import replace

from algoray.runner.errors import AlgorayError
from algoray.runner.options.config import Options
from algoray.trials.driver.layout import Node, this_machine
from algoray.trials.driver.monitor import TICK_S, Monitor
from algoray.trials.messages import Board, MemoryBoard
from algoray.trials.worker.context import Job, WorkerContext, serve


class InProcess:
    def __init__(self, framework: str | None) -> None:
        self.board: Board = MemoryBoard()
        self._framework = framework

    def nodes(self) -> Sequence[Node]:
        node = this_machine()
        return [replace(node, gpus=min(node.gpus, 1)) if self._framework == "pytorch" else node]

    def run(self, job: Job, options: Options, monitor: Monitor) -> None:
        ended = threading.Event()

        def keep_watch() -> None:
            while not ended.wait(2 * TICK_S):
                try:
                    monitor.announce()
                    monitor.tick()
                except AlgorayError:
                    continue  # A failure is raised by the last tick, where it can be caught.
                except KeyboardInterrupt:
                    _thread.interrupt_main()
                    return

        monitor.tick()
        watcher = threading.Thread(target=keep_watch, daemon=True)
        watcher.start()
        try:
            # The job keeps the caller's thread, so that a debugger can stop in it.
            serve(WorkerContext(monitor.layout, self.board, monitor.attempt), job)
        finally:
            ended.set()
            watcher.join()
        monitor.tick()
