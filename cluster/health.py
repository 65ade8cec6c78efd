"""Telling a frozen worker from a busy one, and noticing nodes that are about to go."""

import time
from collections.abc import Callable
from typing import Any

import ray

from algoray.cluster import internals
from algoray.cluster.mailbox import on_node
from algoray.runner.control import Control
from algoray.runner.errors import WorkerLostError
from algoray.runner.system import processes
from algoray.trials.driver.monitor import Monitor
from algoray.trials.messages import WorkerStatus

_NODES_EVERY_S = 1.0
_SILENT_S = 1.5
# Long enough to install a submission's requirements.
_START_S = 1200.0


def _on_node_of(status: WorkerStatus, function: Callable[[int], Any]) -> Any:
    # A Tune trial's tasks would otherwise stay in its placement group, which is on another node.
    where = {**on_node(status.node_id), "scheduling_strategy": "DEFAULT"}
    return ray.remote(function).options(**where).remote(status.pid)


class Health:
    """Workers report from a thread, which code that holds Python's lock can silence for long."""

    def __init__(self, monitor: Monitor) -> None:
        self._monitor = monitor
        self._limit_s = monitor.options.frozen_after
        self._excused = [0.0] * monitor.layout.workers
        self._looks: dict[int, tuple[Any, float]] = {}
        self._nodes_checked = 0.0
        self._began = time.monotonic()

    def check(self) -> None:
        monitor, now = self._monitor, time.monotonic()
        for rank, status in enumerate(monitor.statuses):
            silent_s = now - max(monitor.heard[rank], self._excused[rank])
            if not status.pid and now - self._began > _START_S:
                raise WorkerLostError(f"Worker {rank} has not started within {_START_S:g} s.")
            if status.pid and not status.done and silent_s > self._limit_s:
                self._look(rank, now)
            else:
                self._looks.pop(rank, None)
        if now - self._nodes_checked > _NODES_EVERY_S:
            self._nodes_checked = now
            if internals.draining_nodes() & {status.node_id for status in monitor.statuses}:
                monitor.send_control(Control(suspend=True))

    def kill_silent(self) -> None:
        """End the workers that could not hear an abort, and would hold their GPUs for ever."""
        monitor = self._monitor
        for status, heard in zip(monitor.statuses, monitor.heard, strict=True):
            if status.pid and not status.done and time.monotonic() - heard > _SILENT_S:
                ray.wait([_on_node_of(status, processes.kill)], timeout=5)

    def _look(self, rank: int, now: float) -> None:
        status = self._monitor.statuses[rank]
        if rank not in self._looks:
            self._looks[rank] = _on_node_of(status, processes.computes), now
        look, asked = self._looks[rank]
        ready, _ = ray.wait([look], timeout=0)
        if not ready and now - asked < max(self._limit_s, 20):
            return
        try:
            busy = bool(ready) and ray.get(look)
        except ray.exceptions.RayError:
            busy = False
        if not busy:
            raise WorkerLostError(
                f"Worker {rank} on {status.host} is frozen or cut off: it has been silent for over "
                f"{self._limit_s:g} s (--frozen-after)."
            )
        self._excused[rank] = now
