"""Deciding which trial of a sweep runs next, and how long each may go on."""

import math
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Protocol

from algoray.runner.control import Control
from algoray.runner.errors import AlgorayError, unknown
from algoray.runner.options.config import WAIT_S
from algoray.runner.options.hyperparameters import Point
from algoray.runner.progress import Ending, Progress
from algoray.runner.records.result import Result
from algoray.trials.driver.interrupts import Interrupts
from algoray.trials.folder.trial_folder import TrialFolder
from algoray.trials.mailbox import Mailbox
from algoray.trials.messages import Ended, Notice, WorkerStatus, controls_for_trial, news_for_sweep
from algoray.trials.outcome import result_of
from algoray.trials.sweep.choosing import Chooser, InOrder, take_result
from algoray.trials.sweep.config import SweepConfig
from algoray.trials.sweep.folders import WorkloadFolders
from algoray.trials.sweep.giving_up import published_envelope
from algoray.trials.sweep.hour_limit import HourLimit
from algoray.trials.sweep.objective import Objective
from algoray.trials.sweep.trial import SweepTrial


class Search(Protocol):
    """Chooses points from the results so far."""

    def suggest(self, trial: SweepTrial) -> Point | Ending | None:
        """Return the trial's point, the ending with which to skip it, or None for "not yet"."""

    def tell(self, trial: SweepTrial) -> None:
        """Take note of a trial's result."""


class SweepView(Protocol):
    def say(self, text: str) -> None: ...
    def show(self, trials: Sequence[SweepTrial]) -> None: ...


@dataclass
class SweepScheduler:
    """An executor asks for `next_trial`, runs it with a `Relay`, and calls `tick` often."""

    config: SweepConfig
    workloads: Sequence[WorkloadFolders]
    mailbox: Mailbox
    interrupts: Interrupts
    view: SweepView
    # How many trials may run at once just now.
    room: Callable[[], int]
    devices_per_trial: float
    began: float
    search: Search | None = None
    # Adds trials to the workloads' folders, as far as the results so far allow.
    plan_more: Callable[[], None] | None = None
    # Chooses the trials by what they tell, where the hours may not be enough for all.
    limit: HourLimit | None = None
    name: str = field(default_factory=lambda: secrets.token_hex(6))

    def __post_init__(self) -> None:
        self.trials = [trial for workload in self.workloads for trial in workload.trials]
        self.running: dict[str, SweepTrial] = {}
        # Why the sweep is stopping early, as the option or the lack that is the cause.
        self.stopped_by: str | None = None
        self._stopped_at = math.inf
        self.mistake: AlgorayError | None = None
        self._ticked = time.monotonic()
        self._last_worked = self._ticked
        self._by_planned = {trial.planned: trial for trial in self.trials}
        self._folders = {trial: w for w in self.workloads for trial in w.trials}
        self._chooser: Chooser | InOrder = InOrder(self._by_planned)
        if not self.plan_more:
            self._chooser = self.limit.chooser if self.limit else Chooser(self._by_planned)
        self._uncalibrated = {
            self._folders[trial] for trial in self.trials if trial.plan.config.time_scale == "auto"
        }
        for workload in self.workloads:
            if workload.replaces:
                workload.announce_overwrite()
            elif workload.trials:
                workload.begin()
        for trial in self.trials:
            if trial.result:
                self._note(trial, trial.result)
        self._check_limits()  # Earlier commands may have used up the hours.

    @property
    def finished(self) -> bool:
        return not self.running and (self._control().suspend or not self._chooser.next_trial())

    def has_room(self) -> bool:
        return sum(not trial.paused for trial in self.running.values()) < self.room()

    def next_trial(self) -> SweepTrial | None:
        """Return a trial to start now, if there is one; its plan is final."""
        while not self._control().suspend and (planned := self._chooser.next_trial()):
            trial = self._by_planned[planned]
            workload = self._folders[trial]
            if any(other.running for each in self._awaited_with(workload) for other in each.trials):
                return None
            if self.config.prunes and self._chooser.bound_s(planned) == 0:
                self._record(trial, "pruned")
                continue
            if not self.has_room():
                return None
            if self.search and not trial.begun:
                if (point := self.search.suggest(trial)) is None:
                    return None
                if isinstance(point, str):
                    self._record(trial, point)
                    continue
                trial.plan = trial.plan.changed(hparams=point | self.config.set)
            return self._start(trial)
        return None

    def _start(self, trial: SweepTrial) -> SweepTrial:
        if trial.was_pruned:
            with TrialFolder.locked(trial.plan.folder) as folder:
                folder.reopen()
        trial.plan = trial.plan.changed(overwrite=self._folders[trial].replaces)
        self._chooser.running(trial.planned)
        trial.running, self.running[trial.key] = True, trial
        self.view.show(self.trials)
        return trial

    def tick(self) -> None:
        """Take the trials' news, and send each what follows from it."""
        for news in self.mailbox.receive(news_for_sweep(self.name)):
            if trial := self.running.get(news.key):
                self._receive(trial, news.message)
        self._check_limits()
        control = self._control()
        for trial in self.running.values():
            bound_s = self._chooser.bound_s(trial.planned) if self.config.prunes else math.inf
            self.send_control(
                trial, control | Control(bound_s) if bound_s < trial.planned.budget_s else control
            )
        self.view.show(self.trials)

    def send_control(self, trial: SweepTrial, control: Control) -> None:
        if (control := trial.control | control) != trial.control:
            trial.control = control
            self.mailbox.send(controls_for_trial(trial.key), control)

    def stop(self, trial: SweepTrial) -> None:
        """End a trial for which a Tune scheduler has no more use."""
        if trial.paused:
            self._leave(trial)
            self._record(trial, "scheduler")
        elif trial.running:
            self.send_control(trial, Control(stop="scheduler"))

    def ended(self, trial: SweepTrial, ending: Ended) -> None:
        if ending.paused:
            trial.paused, trial.status, trial.control = True, WorkerStatus(), Control()
            trial.plan = trial.plan.changed(resume=True, overwrite=False)
            return
        self._leave(trial)
        if ending.result:
            self._open(trial)
            self._note(trial, ending.result)
        elif ending.error:
            self.view.say(f"{trial.label} failed:\n{ending.error}")
            self._note(trial, self._failure(trial, ending.error))
        self._take_new_trials()
        self.view.show(self.trials)

    def _take_new_trials(self) -> None:
        if not (self.plan_more and isinstance(self._chooser, InOrder)):
            return
        self.plan_more()
        for workload in self.workloads:
            for trial in (trial for trial in workload.trials if trial not in self._folders):
                self.trials.append(trial)
                self._by_planned[trial.planned], self._folders[trial] = trial, workload
                if trial.result is None:
                    self._chooser.add(trial.planned)

    def _leave(self, trial: SweepTrial) -> None:
        trial.running = trial.paused = False
        del self.running[trial.key]
        self._chooser.failed(trial.planned)  # Frees its place, and settles nothing.

    def _receive(self, trial: SweepTrial, message: WorkerStatus | Notice | Ended) -> None:
        if isinstance(message, Notice):
            self.view.say(f"{trial.label}: {message.text}")
        elif isinstance(message, Ended):
            self.ended(trial, message)
        else:
            trial.status = message
            trial.evaluations += message.new_evaluations
            self._chooser.running(trial.planned, message.saved_s)
            if self.limit and message.training:
                self.limit.chooser.has_run(trial.planned, message.clock_s)
            if message.step > 1 or message.new_evaluations:
                self._open(trial)
            if message.new_evaluations and self.config.objective:
                self._require_objective(trial)
            if message.new_evaluations and self._far_behind(trial):
                self.send_control(trial, Control(stop="gave_up"))

    def _require_objective(self, trial: SweepTrial) -> None:
        """Stop at the first evaluation, which is the first that says what a workload measures."""
        column, row = Objective.of(self.config, trial.plan).column, trial.evaluations[-1]
        metrics = {name.partition("/")[2] for name in row if name.startswith("validation/")}
        if (wanted := column.partition("/")[2]) not in metrics and not self.stopped_by:
            self.stopped_by, self._stopped_at = "--objective", time.monotonic()
            self.mistake = unknown(
                f"metric of {trial.workload}", wanted, metrics - {"num_examples"}
            )

    def _far_behind(self, trial: SweepTrial) -> bool:
        margin = self.config.give_up
        # A resumed sweep may have kept raw seconds, which the published ones say nothing of.
        if trial.plan.config.time_scale == "off":
            return False
        if not margin or (envelope := published_envelope(trial.workload)) is None:
            return False
        return envelope.gives_up(trial.evaluations, trial.planned.budget_s, margin)

    def _awaited_with(self, workload: WorkloadFolders) -> list[WorkloadFolders]:
        """Return the workloads of which only one trial may run, until one has taken a step.

        A submission's old trials all go together, or a resume would take some for new ones.
        """
        own = [each for each in self.workloads if each.name == workload.name]
        if any(each.replaces for each in own):
            return own
        return [workload] if workload in self._uncalibrated else []

    def _open(self, first: SweepTrial) -> None:
        """Let the other trials go, now that one has taken a step."""
        for workload in self._awaited_with(self._folders[first]):
            if workload.replaces:
                workload.begin(keep=first)
                for trial in workload.trials:
                    if trial.result and trial.result.error:
                        trial.result = self._failure(trial, trial.result.error)
        self._uncalibrated.discard(self._folders[first])

    def _check_limits(self) -> None:
        config, now = self.config, time.monotonic()
        working = [trial for trial in self.running.values() if trial.status.pid]
        for workload in self.workloads:
            count = sum(self._folders[trial] is workload for trial in working)
            workload.device_time.add(count * self.devices_per_trial, now - self._ticked)
        self._ticked = now
        if working or not self.running:
            self._last_worked = now
        held_s = sum(workload.device_time.held_s for workload in self.workloads)
        if self.limit:
            self.limit.hold(held_s)
        starved = now - self._last_worked > (config.wait_for_nodes or WAIT_S)
        reasons = {
            "--time-limit": now - self.began > (config.time_limit or math.inf),
            "--max-gpu-hours": held_s >= 3600 * (config.max_gpu_hours or math.inf),
            "nodes": starved and not config.in_process,
        }
        reason = next((name for name, holds in reasons.items() if holds), None)
        if reason and not self.stopped_by:
            self.stopped_by, self._stopped_at = reason, now

    def _control(self) -> Control:
        # A trial that has no checkpoint by then is hung, or would overrun the limit by far.
        overdue = time.monotonic() - self._stopped_at > 2 * self.config.frozen_after
        return self.interrupts.control() | Control(suspend=bool(self.stopped_by), abort=overdue)

    def _record(self, trial: SweepTrial, ending: Ending) -> None:
        with TrialFolder.locked(trial.plan.folder) as folder:
            self._note(trial, folder.record_ending(trial.plan, ending))

    def _failure(self, trial: SweepTrial, error: str) -> Result:
        """Return the trial's record of this error, writing it unless old results would be lost."""
        plan = trial.plan
        with suppress(AlgorayError, OSError):
            with TrialFolder.opened(plan.folder) as folder:
                began = folder.resume_record(plan) is not None
                own = folder.result() if began else None
                if own and (own.error == error or folder.final_result(plan)):
                    return own
            if began or not self._folders[trial].replaces:
                with TrialFolder.locked(plan.folder) as locked:
                    return locked.record_ending(plan, None, error=error)
        return result_of(trial.plan, Progress(), error=error)

    def _note(self, trial: SweepTrial, result: Result) -> None:
        trial.result = result
        if self.limit:
            self.limit.measure(trial, result)
        take_result(self._chooser, trial.planned, result)
        if self.search:
            self.search.tell(trial)
