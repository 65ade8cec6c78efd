"""Running a job on Ray Train's workers, in a placement group of our own."""

import functools
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ray
import ray.train
from ray.train.v2._internal.callbacks import (
    AcceleratorSetupCallback,
    BackendSetupCallback,
    WorkingDirectorySetupCallback,
)
from ray.train.v2._internal.execution.controller import TrainController
from ray.train.v2._internal.execution.scaling_policy import FixedScalingPolicy
from ray.train.v2._internal.execution.worker_group import WorkerGroup
from ray.train.v2._internal.execution.worker_group.placement_group_handle import (
    DefaultPlacementGroupHandle,
)
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from algoray.cluster import backend, nodes
from algoray.cluster.board import ClusterBoard
from algoray.cluster.health import Health
from algoray.runner.errors import TrialError, UsageError, WorkerLostError
from algoray.runner.options.config import Options
from algoray.trials.driver.layout import Node
from algoray.trials.driver.monitor import TICK_S, Monitor
from algoray.trials.messages import Board
from algoray.trials.worker.context import Job
from algoray.trials.worker.failures import OUT_OF_MEMORY

_CONTROLLER_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    # Freezes are for `Health` to judge; Ray would take a long compilation for one.
    "RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S": "31536000",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",
    "RAY_TRAIN_ENABLE_PRINT_PATCH": "0",
    "RAY_TRAIN_ENABLE_WORKER_STRUCTURED_LOGGING": "0",
    "RAY_WARN_BLOCKING_GET_INSIDE_ASYNC": "0",
}
_LEAVING_S = 5.0


class _Workers(WorkerGroup):
    """Ray Train would give each worker its own bundle, which cannot say "four on each node"."""

    def _create_placement_group(self, *_: Any) -> Any:
        return DefaultPlacementGroupHandle(self._train_run_context.train_loop_config["group"])  # type: ignore[index]

    def _create_workers(self, *args: Any, **kwargs: Any) -> Any:
        bundles = self._train_run_context.train_loop_config["bundles"]  # type: ignore[index]
        return super()._create_workers(*args, placement_group_bundle_indices=bundles, **kwargs)  # type: ignore[misc]


class _Controller(TrainController):
    worker_group_cls = _Workers


class _Reserved(FixedScalingPolicy):
    """Asks the autoscaler for nothing, since the placement group holds all that is needed."""

    def after_controller_start(self, train_run_context: Any) -> None:
        pass

    def _maybe_send_resource_request(self) -> None:
        pass


class _Started(Exception):
    """Leaves `fit` as soon as the controller runs, since `fit` cannot be watched or stopped."""


class _Trainer(DataParallelTrainer):
    def start(self) -> tuple[Any, Any]:
        """Return the controller, and the future of its run."""
        with suppress(_Started):
            self.fit()
        return self._controller, self._controller.run.remote()

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        # Each of the rest starts a process for work that our placement group and feeds do already.
        needed = AcceleratorSetupCallback, BackendSetupCallback, WorkingDirectorySetupCallback
        arguments["callbacks"] = [c for c in arguments["callbacks"] if isinstance(c, needed)]
        scaling: Any = self.scaling_config  # Annotated with the class of Train's older version.
        arguments["scaling_policy"] = _Reserved(scaling)
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        actor: Any = ray.remote(
            num_cpus=0, label_selector=here, runtime_env={"env_vars": _CONTROLLER_SETTINGS}
        )(_Controller)
        self._controller = actor.remote(**arguments)
        raise _Started


class OnRay:
    """The launcher of a connected cluster."""

    def __init__(self, requirements: Sequence[str] = ()) -> None:
        self.board: Board = ClusterBoard()
        self._requirements = list(requirements)

    def nodes(self) -> Sequence[Node]:
        return nodes.possible()

    def run(self, job: Job, options: Options, monitor: Monitor) -> None:
        with (
            nodes.reserved(monitor, options.wait_for_nodes) as group,
            tempfile.TemporaryDirectory(prefix="algoray-", ignore_cleanup_errors=True) as scratch,
        ):
            controller, run = self._trainer(job, options, monitor, group, scratch).start()
            try:
                _follow(monitor, Health(monitor, options.frozen_after), controller, run)
            except BaseException:
                monitor.word.abort = True
                monitor.announce()
                raise
            finally:
                # Workers that leave by themselves free their GPUs before the next trial comes.
                ray.wait([run], timeout=_LEAVING_S if monitor.reports[0].beats else 0)
                ray.kill(controller)

    def _trainer(
        self, job: Job, options: Options, monitor: Monitor, group: Any, scratch: str
    ) -> Any:
        layout = monitor.layout
        environment: dict[str, Any] = {"env_vars": {"OMP_NUM_THREADS": str(layout.threads)}}
        if self._requirements:
            environment["pip"] = self._requirements
        work = functools.partial(backend.work, job, layout, monitor.attempt)
        bundles = [node for node, workers in enumerate(layout.per_node) for _ in range(workers)]
        return _Trainer(
            lambda config: work(),
            train_loop_config={"group": group, "bundles": bundles},
            backend_config=backend.MeshBackend(options.framework == "pytorch"),
            scaling_config=ray.train.ScalingConfig(
                num_workers=layout.workers,
                use_gpu=layout.gpu,
                resources_per_worker=nodes.per_worker(layout),
            ),
            # Ray would retry a submission's own errors too, so restarts are left to us.
            run_config=ray.train.RunConfig(  # type: ignore[call-arg]
                name=monitor.attempt,
                storage_path=scratch,
                failure_config=ray.train.FailureConfig(controller_failure_limit=0),  # type: ignore[call-arg]
                worker_runtime_env=environment,
            ),
        )


def _follow(monitor: Monitor, health: Health, controller: Any, run: Any) -> None:
    while True:
        ended, _ = ray.wait([run], timeout=TICK_S)
        monitor.tick()
        if monitor.done:
            return
        if ended:
            raise _why_ended(controller)
        health.check()


def _why_ended(controller: Any) -> Exception:
    try:
        error = ray.get(controller.get_result.remote(), timeout=30).error
    except ray.exceptions.RayError as failure:
        error = failure
    text = str(error)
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
    ranks = ", ".join(map(str, getattr(error, "worker_failures", None) or ()))
    return WorkerLostError(f"Worker {ranks} died." if ranks else "The workers were lost.")
