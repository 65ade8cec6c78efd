"""The leader's records of an attempt: its start, its rows and its result."""

import hashlib
import os
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Any

from algoray.runner.errors import AlgorayError
from algoray.runner.progress import Progress, Row
from algoray.runner.records.measurements import MetricsLogger
from algoray.runner.records.trackers import TensorBoard, Tracker, WeightsAndBiases
from algoray.runner.system import storage
from algoray.runner.system.files import writing
from algoray.trials.folder.trial_folder import TrialFolder
from algoray.trials.messages import Start, WorkerReport
from algoray.trials.plan import Plan
from algoray.trials.worker.components import WorkerComponents
from algoray.trials.worker.context import WorkerContext

# Said early, since the last word on it comes only after the whole budget.
_UNREAD_SO_FAR = "The first step has not read these hyperparameters: "


class Recorder:
    """Keeps the records within a `with` block, which also gives the workload its logger.

    `seen` has the `hardware` and the `conditions`, as the workers found them.
    """

    def __init__(
        self,
        plan: Plan,
        start: Start,
        context: WorkerContext,
        folder: TrialFolder,
        components: WorkerComponents,
        progress: Progress,
        seen: dict[str, Any],
    ) -> None:
        self._plan, self._start, self._context, self._folder = plan, start, context, folder
        self._components, self._progress, self._seen = components, progress, seen
        self._logger = MetricsLogger(progress, components.trainer.hold)
        self._begun = False

    def __enter__(self) -> None:
        self._components.workload.attach_metrics_logger(self._logger)
        # What `--overwrite` replaces stays until the first step has been taken.
        if self._start.kind != "replace":
            self._claim()

    def __exit__(self, *_: object) -> None:
        with closing(self._logger), suppress(OSError, AlgorayError), storage.no_retry():
            if self._begun and self._folder.is_held():
                self._folder.sync(last=True)

    def _claim(self) -> None:
        """Make sure that the folder is this attempt's to write to."""
        if self._begun:
            self._folder.fence()
            return
        batch_size = self._components.shard.batch_size
        self._folder.begin(self._plan, self._start, batch_size=batch_size, **self._seen)
        self._logger.open(self._folder.store, self._trackers(), self._context.warn)
        self._begun = True

    def _trackers(self) -> list[Tracker]:
        plan, config, path = self._plan, self._plan.config, self._folder.store.path
        resumed_at = self._progress.step if self._start.continues else None
        with writing(self._folder.location):
            trackers: list[Tracker] = [TensorBoard(path, resumed_at)]
        if config.wandb:
            name = f"{plan.name}/{config.workload}/{config.study}/{config.trial}"
            run_id = hashlib.sha256(os.fsencode(f"{plan.folder}{plan.seed}")).hexdigest()[:16]
            trackers.append(WeightsAndBiases(path, name, run_id, config.model_dump()))
        return trackers

    def log(self, row: Row) -> None:
        self._claim()
        self._logger.log_evaluation(row)
        if len(self._progress.evaluations) == 1 and (unread := sorted(self._components.unread)):
            self._context.warn(f"{_UNREAD_SO_FAR}{', '.join(unread)}. Are they misspelt?")

    def flush(self) -> None:
        self._claim()
        self._logger.flush()

    def finish(
        self, as_run: Plan, workers: Sequence[WorkerReport], loaders: int, **more: Any
    ) -> None:
        """Write the last row and the result; `more` has further fields of it."""
        context = self._context
        if unread := sorted(frozenset.intersection(*(worker.unread for worker in workers))):
            context.warn(f"The submission never read the hyperparameters: {', '.join(unread)}.")
        self._claim()
        self._logger.log_closing_row()
        self._folder.sync(last=True)
        places = [{"node": worker.node, "gpu_ids": list(worker.gpu_ids)} for worker in workers]
        self._folder.finish(
            as_run,
            self._progress,
            batch_size=self._components.shard.batch_size,
            warnings=[text for text in context.warnings if not text.startswith(_UNREAD_SO_FAR)],
            conditions=self._seen["conditions"],
            hardware={**self._seen["hardware"], "loader_workers": loaders, "workers": places},
            peak_device_bytes=max(worker.device_bytes for worker in workers) or None,
            peak_host_bytes=max(worker.host_bytes for worker in workers),
            **more,
        )
