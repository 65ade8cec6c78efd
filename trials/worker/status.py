"""What a training worker tells the driver of its progress."""

import copy
from dataclasses import replace

from algoray.runner.clock import Clock
from algoray.runner.loop import WARM_UP_STEPS
from algoray.runner.progress import Progress
from algoray.trials.messages import WorkerStatus
from algoray.trials.plan import Plan
from algoray.trials.worker.calibrating import PaceCheck
from algoray.trials.worker.context import WorkerContext


class StatusReporter:
    """The training thread notes what has been saved, and the heartbeat's thread describes it."""

    def __init__(
        self, plan: Plan, context: WorkerContext, progress: Progress, clock: Clock
    ) -> None:
        self._progress, self._clock = progress, clock
        self._leads = context.peers.leads
        self._budget_s = plan.schedule.budget_s
        self._warm_from = progress.step + WARM_UP_STEPS
        self._pace = PaceCheck(plan, progress.step, context.warn)
        self._saved = copy.copy(progress)
        self._rows_written = len(progress.evaluations)
        self._rows_sent = 0

    def note_checkpoint(self, saved: Progress) -> None:
        self._saved = saved

    def note_rows_written(self) -> None:
        self._rows_written = len(self._progress.evaluations)

    def describe(self, status: WorkerStatus) -> WorkerStatus:
        progress, clock_s = self._progress, self._clock.elapsed_s()
        new_rows = []
        if self._leads:
            self._pace.observe(progress.step, clock_s)
            new_rows = progress.evaluations[self._rows_sent : self._rows_written]
            self._rows_sent += len(new_rows)
        compiles = status.phase == "training" and progress.step < self._warm_from
        return replace(
            status,
            phase="compiling" if compiles else status.phase,
            training=True,
            step=progress.step,
            clock_s=clock_s,
            past_budget=clock_s > self._budget_s,
            saved_step=self._saved.step,
            saved_s=self._saved.submission_s,
            evaluation=progress.evaluations[-1] if progress.evaluations else {},
            new_evaluations=tuple(new_rows),
        )
