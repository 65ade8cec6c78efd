"""Telling a frozen worker from a busy one, and noticing nodes that are about to go."""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import psutil
import ray

from algoray.cluster import nodes
from algoray.runner.errors import WorkerLostError
from algoray.trials.driver.monitor import Monitor
from algoray.trials.messages import WorkerStatus

_GLANCES = 20
_AT_WORK = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)
_NODES_EVERY_S = 1.0
# Long enough to install a submission's requirements.
_START_S = 1200.0
# On the clock; far more than any compilation takes.
_STEP_S = 3600.0


def _computes(pid: int) -> bool:
    """Say whether one of the process's threads is at work, or waiting for a core or a disk."""
    at_work = 0
    for _ in range(_GLANCES):
        with suppress(psutil.NoSuchProcess):
            threads = [psutil.Process(thread.id) for thread in psutil.Process(pid).threads()]
            at_work += any(thread.status() in _AT_WORK for thread in threads)
        time.sleep(0.05)
    return at_work > _GLANCES // 2


def _kill(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        psutil.Process(pid).kill()


def _on_node_of(report: WorkerStatus, function: Callable[[int], Any]) -> Any:
    there: Any = {"num_cpus": 0, "label_selector": {"ray.io/node-id": report.node_id}}
    return ray.remote(function).options(**there).remote(report.pid)


class Health:
    """Workers report from a thread, which code that holds Python's lock can silence for long."""

    def __init__(self, monitor: Monitor, frozen_after_s: float) -> None:
        self._watch = monitor
        self._limit_s = frozen_after_s
        self._excused = [0.0] * monitor.layout.workers
        self._looks: dict[int, tuple[Any, float]] = {}
        self._nodes_checked = 0.0
        self._step, self._step_began_s = -1, 0.0
        self._began = time.monotonic()

    def check(self) -> None:
        monitor, now = self._watch, time.monotonic()
        for rank, report in enumerate(monitor.reports):
            silent_s = now - max(monitor.heard[rank], self._excused[rank])
            if not report.beats and now - self._began > _START_S:
                raise WorkerLostError(f"Worker {rank} has not started within {_START_S:g} s.")
            if report.beats and not report.done and silent_s > self._limit_s:
                self._look(rank, now)
            else:
                self._looks.pop(rank, None)
        self._check_progress(monitor.reports[0])
        if now - self._nodes_checked > _NODES_EVERY_S:
            self._nodes_checked = now
            if not monitor.word.suspend and nodes.draining() & {r.node_id for r in monitor.reports}:
                monitor.word.suspend = monitor.draining = True

    def _check_progress(self, leader: WorkerStatus) -> None:
        """Notice a step that hangs, as in a collective, while its process goes on reporting."""
        if leader.step != self._step:
            self._step, self._step_began_s = leader.step, leader.clock_s
        elif leader.clock_s - self._step_began_s > (limit_s := max(_STEP_S, self._limit_s)):
            raise WorkerLostError(
                f"Step {leader.step} has hung for {limit_s:g} s (--frozen-after)."
            )

    def _look(self, rank: int, now: float) -> None:
        report = self._watch.reports[rank]
        if rank not in self._looks:
            self._looks[rank] = _on_node_of(report, _computes), now
        look, asked = self._looks[rank]
        ready, _ = ray.wait([look], timeout=0)
        if not ready and now - asked < max(self._limit_s, 20):
            return
        try:
            busy = bool(ready) and ray.get(look)
        except ray.exceptions.RayError:
            busy = False
        if not busy:
            if ready:  # A stopped process would hold its GPU for ever.
                ray.wait([_on_node_of(report, _kill)], timeout=10)
            raise WorkerLostError(
                f"Worker {rank} on {report.host} is frozen or cut off: it has been silent for over "
                f"{self._limit_s:g} s (--frozen-after)."
            )
        self._excused[rank] = now
