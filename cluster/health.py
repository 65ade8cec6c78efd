"""Telling a frozen worker from a busy one, and noticing nodes that are about to go."""

import time
from typing import Any

import psutil
import ray

from algoray.cluster import nodes
from algoray.runner.errors import WorkerLostError
from algoray.trials.watch import Watch

# A silent worker is looked at from outside, for this long.
_LOOK_S = 1.0
_NODES_EVERY_S = 1.0
# Long enough to install a submission's requirements.
_START_S = 1200.0


def _computes(pid: int) -> bool:
    """Say whether the process is at work; one that is not is killed, so that it never wakes."""
    try:
        process = psutil.Process(pid)
        before = sum(process.cpu_times()[:2])
        time.sleep(_LOOK_S)
        stopped = process.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        if not stopped and sum(process.cpu_times()[:2]) - before > _LOOK_S / 20:
            return True
        process.kill()
    except psutil.NoSuchProcess:
        pass
    return False


class Health:
    """Workers report from a thread, which code that holds Python's lock can silence for long."""

    def __init__(self, watch: Watch, frozen_after_s: float) -> None:
        self._watch = watch
        self._limit_s = frozen_after_s
        self._excused = [0.0] * watch.layout.workers
        self._looks: dict[int, tuple[Any, float]] = {}
        self._nodes_checked = 0.0
        self._began = time.monotonic()

    def check(self) -> None:
        watch, now = self._watch, time.monotonic()
        for rank, report in enumerate(watch.reports):
            silent_s = now - max(watch.heard[rank], self._excused[rank])
            if not report.beats and now - self._began > _START_S:
                raise WorkerLostError(f"Worker {rank} has not started within {_START_S:g} s.")
            if report.beats and not report.done and silent_s > self._limit_s:
                self._look(rank, now)
            else:
                self._looks.pop(rank, None)
        if now - self._nodes_checked > _NODES_EVERY_S:
            self._nodes_checked = now
            if not watch.word.suspend and nodes.draining() & {r.node_id for r in watch.reports}:
                watch.word.suspend = watch.draining = True

    def _look(self, rank: int, now: float) -> None:
        report = self._watch.reports[rank]
        if rank not in self._looks:
            there: Any = {"num_cpus": 0, "label_selector": {"ray.io/node-id": report.node_id}}
            self._looks[rank] = ray.remote(_computes).options(**there).remote(report.pid), now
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
                f"Worker {rank} on {report.host} is frozen or cut off: it has been silent for over "
                f"{self._limit_s:g} s (--frozen-after)."
            )
        self._excused[rank] = now
