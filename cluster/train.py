"""Running a job on Ray Train's workers.

One `fit()` serves a trial's attempts in turn: Train starts the workers again whenever one is lost,
and the new ones wait for the driver to assign them the next attempt, or none.
"""

import re
import secrets
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from algoray.cluster import backend, nodes
from algoray.cluster.health import Health
from algoray.cluster.mailbox import ActorMailbox
from algoray.runner.control import Control
from algoray.runner.errors import AlgorayError, TrialError, UsageError, WorkerLostError
from algoray.runner.options.config import Options
from algoray.trials.driver.layout import Node
from algoray.trials.driver.monitor import Monitor
from algoray.trials.mailbox import Mailbox
from algoray.trials.messages import (
    Assignment,
    WorkersLost,
    WorkersPlaced,
    assignments_for,
    closing_of,
    news_of_group,
)
from algoray.trials.worker.context import Job
from algoray.trials.worker.failures import OUT_OF_MEMORY

_LEAVING_S = 30.0
# Each look at the mailbox takes CPU time, which on a laptop is the trial's.
_TICK_S = 0.25


class OnRay:
    """The launcher of a connected cluster."""

    def __init__(self, requirements: Sequence[str] = (), mailbox: Mailbox | None = None) -> None:
        self.mailbox = mailbox or ActorMailbox()
        self.requirements = list(requirements)
        self._fit: _Fit | None = None

    def nodes(self, options: Options) -> Sequence[Node]:
        return nodes.possible(options)

    def run(self, job: Job[object], monitor: Monitor) -> None:
        if self._fit and self._fit.layout != monitor.layout:
            self.release()
        waiting = nodes.Waiting(monitor)
        while True:
            if not (self._fit and self._fit.is_alive()):
                self.release()
                self._fit = _Fit(monitor, waiting.until_free(), self.requirements)
            health = Health(monitor)
            try:
                if self._fit.supervise(
                    Assignment(job, monitor.layout, monitor.attempt), monitor, health
                ):
                    return
            except BaseException as error:
                with suppress(WorkerLostError):
                    if not isinstance(error, WorkerLostError):
                        self._fit.close()  # First, so that Train does not replace them.
                    monitor.send_control(Control(abort=True))
                health.kill_silent()
                raise

    def release(self) -> None:
        if fit := self._fit:
            self._fit = None
            with suppress(WorkerLostError):
                fit.close()
                fit.join(_LEAVING_S)
            if fit.placement_group:
                # Train leaves it behind if its controller is killed and there is no dashboard.
                ray.util.remove_placement_group(fit.placement_group)


@dataclass
class _OnLoss(ray.train.UserCallback):
    """Runs in Train's controller."""

    mailbox: Mailbox
    group: str

    def after_exception(self, run_context: Any, worker_exceptions: dict[int, Exception]) -> None:
        ranks = ", ".join(map(str, worker_exceptions))
        lost = WorkersLost(f"Worker {ranks} died.", str(worker_exceptions))
        self.mailbox.send(news_of_group(self.group), lost)
        if self.mailbox.receive(closing_of(self.group)):
            raise AlgorayError("The driver wants no further attempt.")


class _Fit(threading.Thread):
    """A trainer's `fit()`, in a thread, since the driver must go on steering its workers."""

    def __init__(self, monitor: Monitor, scaling: Any, requirements: list[str]) -> None:
        super().__init__(daemon=True)
        self.layout, self._mailbox, self._scaling = monitor.layout, monitor.mailbox, scaling
        self._group, self._error = secrets.token_hex(6), ""
        self._backend = backend.MeshBackend(monitor.options.framework == "pytorch")
        self._environment: dict[str, Any] = {
            "env_vars": {"OMP_NUM_THREADS": str(self.layout.threads)}
        }
        if (share := self.layout.gpu_share) < 1:
            # Else JAX takes most of the card for itself at once.
            self._environment["env_vars"]["XLA_PYTHON_CLIENT_MEM_FRACTION"] = f"{0.8 * share:.3f}"
        if requirements:
            self._environment["pip"] = requirements
        self.placement_group: Any = None
        self.start()

    def run(self) -> None:
        mailbox, group = self._mailbox, self._group
        # The driver counts the restarts, and waits for nodes itself, where it can be interrupted.
        limits: Any = {"max_failures": -1, "controller_failure_limit": 0}
        with tempfile.TemporaryDirectory(prefix="algoray-", ignore_cleanup_errors=True) as scratch:
            settings: Any = {
                "name": group,
                "storage_path": scratch,
                "failure_config": ray.train.FailureConfig(**limits),
                "callbacks": [_OnLoss(mailbox, group)],
                "worker_runtime_env": self._environment,
            }
            try:
                DataParallelTrainer(
                    lambda: backend.work(mailbox, group),
                    backend_config=self._backend,
                    scaling_config=self._scaling,
                    run_config=ray.train.RunConfig(**settings),
                ).fit()
            except Exception as error:
                self._error = f"{error!r}\n{error}"

    def supervise(self, assignment: Assignment, monitor: Monitor, health: Health) -> bool:
        """See the attempt through, or return False if Train could not place workers for it."""
        self._mailbox.send(assignments_for(self._group), assignment)
        taken = False
        while True:
            self.join(_TICK_S)
            ended, loss = not self.is_alive(), None
            for news in self._mailbox.receive(news_of_group(self._group)):
                if isinstance(news, WorkersPlaced):
                    taken, self.placement_group = True, news.placement_group
                elif taken:
                    loss = _explain(news.details, news.summary)
            monitor.tick()  # A worker's own account says more than Train's.
            if monitor.done:
                return True
            if ended and not taken and (not self._error or "StartupTimeout" in self._error):
                return False
            if loss or ended:
                raise loss or _explain(self._error, "The workers were lost.")
            health.check()

    def close(self) -> None:
        self._mailbox.send(assignments_for(self._group), None)
        self._mailbox.send(closing_of(self._group), None)


def _explain(text: str, otherwise: str) -> AlgorayError:
    ray.logger.warning("The workers ended early: %s", text)
    if "RuntimeEnvSetupError" in text or "runtime_env setup failed" in text.lower():
        lines = [line for line in text.splitlines() if "ERROR" in line] or text.splitlines()
        return UsageError(f"The requirements could not be installed: {lines[-1].strip()}")
    if missing := re.search(r"No module named '[^']*'", text):
        return UsageError(
            f"A node cannot start a worker: {missing[0]}. Install algoray on all nodes."
        )
    if "OutOfMemoryError" in text or "running low on memory" in text:
        return TrialError(OUT_OF_MEMORY)
    return WorkerLostError(otherwise)
