"""One trial of a sweep: what the scheduler knows of it, and running it wherever it is put."""

import json
import math
import secrets
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

from algoray.runner.control import Control
from algoray.runner.errors import AlgorayError, SuspendedError
from algoray.runner.options.config import QUEUE_S
from algoray.runner.options.search_space import SearchSpace
from algoray.runner.progress import Row
from algoray.runner.records.measurements import EVALUATIONS
from algoray.runner.records.result import Result
from algoray.trials.driver.monitor import Launcher
from algoray.trials.folder.trial_folder import TrialFolder
from algoray.trials.mailbox import Mailbox
from algoray.trials.messages import (
    Ended,
    Layout,
    Notice,
    TrialNews,
    WorkerStatus,
    controls_for_trial,
    news_for_sweep,
)
from algoray.trials.plan import Plan
from algoray.trials.run import run_trial
from algoray.trials.sweep.pruning import PlannedTrial


@dataclass(eq=False)
class SweepTrial:
    plan: Plan
    result: Result | None = None
    # The name of its workload; in a sweep of several submissions, with its own in front.
    group: str = ""
    space: SearchSpace | None = None
    # Whether an earlier command began it, and so fixed its point; and whether that pruned it.
    begun: bool = False
    was_pruned: bool = False
    running: bool = False
    # Suspended by a Tune scheduler, which may want it again; it still counts as running.
    paused: bool = False
    # Its address in the mailbox.
    key: str = field(default_factory=lambda: secrets.token_hex(6))
    status: WorkerStatus = field(default_factory=WorkerStatus)
    control: Control = field(default_factory=Control)
    # Those heard of since it started; a restart repeats them.
    evaluations: list[Row] = field(default_factory=list)
    # The metric that counts, where the target does not.
    judged_by: str | None = None

    def __post_init__(self) -> None:
        config = self.plan.config
        point = config.hparams and json.dumps(config.hparams, sort_keys=True)
        budget_s = self.plan.schedule.budget_s
        self.group = self.group or config.workload
        self.planned = PlannedTrial(config.study, config.trial, budget_s, point or None, self.group)
        self.workload = config.workload
        self.label = f"{self.group} study {config.study} trial {config.trial}"

    @property
    def state(self) -> str:
        if self.judged_by and self.result and self.result.ended_by == "max_steps":
            return "done"
        if self.result:
            return self.result.status
        if self.running:
            return "running"
        has_run = self.status.pid or (self.begun and not self.was_pruned)
        return "unfinished" if has_run else "waiting"

    def read_evaluations(self) -> list[Row]:
        """Return a finished trial's rows: from their file if that is whole, else a checkpoint."""
        last = self.result.metrics.get("global_step") if self.result else None

        def whole(rows: list[Row]) -> bool:
            return last is None or any(row["global_step"] == last for row in rows)

        with TrialFolder.opened(self.plan.folder) as folder:
            if whole(rows := folder.evaluations()):
                return rows
            progress = folder.progress()
            if whole(progress.evaluations):
                return progress.evaluations
            if self.result and progress.step == last:
                # A checkpoint at the step limit may precede the evaluation there.
                row = {k: math.nan if v is None else v for k, v in self.result.metrics.items()}
                return [*progress.evaluations, row]
        warnings.warn(
            f"{self.plan.folder} has lost evaluations, so the sweep may rank it too low. Restore "
            f"its {EVALUATIONS}, or delete the folder to run it again.",
            stacklevel=1,
        )
        return rows


@dataclass
class Relay:
    """Passes a trial's news to its sweep's scheduler, and the scheduler's controls back."""

    mailbox: Mailbox
    scheduler: str
    key: str
    on_news: Callable[[Sequence[WorkerStatus]], None]
    control: Control = field(default_factory=Control)

    def tell(self, message: WorkerStatus | Notice | Ended) -> None:
        self.mailbox.send(news_for_sweep(self.scheduler), TrialNews(self.key, message))

    def say(self, text: str) -> None:
        self.tell(Notice(text))

    def on_status(self, news: Sequence[WorkerStatus]) -> Control:
        for status in news:
            self.tell(status)
        self.on_news(news)
        for control in self.mailbox.receive(controls_for_trial(self.key)):
            self.control |= control
        return self.control


def run_sweep_trial(plan: Plan, launcher: Launcher, layout: Layout, relay: Relay) -> Ended:
    """Run the trial, which leaves its result in its folder."""
    # After a node is lost a trial waits for its siblings; the sweep has the limit.
    plan = plan.changed(wait_for_nodes=QUEUE_S)
    try:
        return Ended(run_trial(plan, lambda *_: nullcontext(launcher), relay, layout))
    except SuspendedError:
        return Ended()
    except AlgorayError as error:
        return Ended(error=str(error))
