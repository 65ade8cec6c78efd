"""The one way to run a trial: lock its folder, check it, supervise its attempts, record its end."""

import functools
import secrets
import socket
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TypeAlias, cast

from algoray.runner.control import Control
from algoray.runner.errors import (
    AlgorayError,
    CheckpointWriteError,
    EditedFileError,
    HungError,
    StorageError,
    SuspendedError,
    TrialError,
    WorkerLostError,
)
from algoray.runner.options.config import Options
from algoray.runner.records import liveness
from algoray.runner.records.result import RESULT, Result
from algoray.runner.system import storage
from algoray.runner.wording import counted
from algoray.trials.driver.interrupts import Interrupted, Interrupts, caught
from algoray.trials.driver.layout import lay_out, lay_out_again
from algoray.trials.driver.monitor import Launcher, Monitor, View
from algoray.trials.driver.resuming import check_resumable, with_stored_code
from algoray.trials.folder.names import OUTPUTS
from algoray.trials.folder.trial_folder import LockedFolder, TrialFolder
from algoray.trials.messages import Layout, WorkerStatus
from algoray.trials.plan import Plan
from algoray.trials.worker import attempt, calibrating
from algoray.trials.worker.context import Answer, Job
from algoray.workloads.custom.loading import remember

# Gives the launcher, once it is clear that there is something to run; the store is the trial's.
Connect: TypeAlias = Callable[[Plan, storage.Store], AbstractContextManager[Launcher]]


class StoppedFromOutside(SystemExit):
    """A view raises this to end the trial at once, when a scheduler of the user's stops it."""


def run_trial(plan: Plan, connect: Connect, view: View, layout: Layout | None = None) -> Result:
    """Return the trial's result, running it first unless it is finished.

    A sweep gives the layout, and receives the signals itself.
    """
    with TrialFolder.locked(plan.folder) as folder, ExitStack() as stack:
        plan, finished = check_resumable(plan, folder)
        if finished:
            view.say(f"{plan.folder} is finished already.")
            return finished
        launcher = stack.enter_context(connect(plan, folder.store))
        interrupts = Interrupts()
        if layout is None:
            layout = lay_out(plan, launcher.nodes(plan.config))
            view.say(
                f"Training {plan.name} on {plan.config.workload} in {plan.framework}: {layout}."
            )
            interrupts = stack.enter_context(caught())
        stack.callback(launcher.release)
        supervisor = _Supervisor(plan, folder, launcher, layout, view, interrupts)
        stack.enter_context(liveness.published(folder.store, supervisor.status))
        return supervisor.run()


def run_job(
    job: Job[Answer], launcher: Launcher, layout: Layout, options: Options, view: View
) -> Answer:
    """Return rank 0's answer to a job that is no trial, such as a timing; it is tried once."""
    monitor = Monitor(launcher.mailbox, secrets.token_hex(6), layout, options, view)
    try:
        return _answer(job, launcher, monitor)
    finally:
        launcher.release()


def _answer(job: Job[Answer], launcher: Launcher, monitor: Monitor) -> Answer:
    launcher.run(job, monitor)
    return cast(Answer, monitor.statuses[0].answer)


@dataclass
class _Supervisor:
    """Sees a checked plan through its attempts. It is their view, and adds the signals."""

    plan: Plan
    folder: LockedFolder
    launcher: Launcher
    layout: Layout
    view: View
    interrupts: Interrupts
    _leader: WorkerStatus = field(default_factory=WorkerStatus)
    _asked: Control = field(default_factory=Control)
    # The faults since the newest checkpoint, and that checkpoint's step.
    _faults: list[AlgorayError] = field(default_factory=list)
    _saved_step: int = 0
    # For how long the trial has held its devices: at first, as far as its checkpoint knows.
    _held_s: float = 0.0

    def say(self, text: str) -> None:
        self.view.say(text)

    def on_status(self, news: Sequence[WorkerStatus]) -> Control:
        if news:
            self._leader = news[-1]
        if self._leader.saved_step > self._saved_step:
            self._saved_step = self._leader.saved_step
            self._faults = []
        if self.interrupts.number and not self._asked.suspend and self._leader.training:
            last = "a checkpoint" if self.plan.config.keep_checkpoints else "this step"
            self.say(f"Stopping after {last}; Ctrl-C stops at once.")
        self._asked = self.view.on_status(news) | self.interrupts.control()
        return self._asked

    def status(self) -> liveness.Status:
        leader, schedule = self._leader, self.plan.schedule
        return liveness.Status(
            unix_s=time.time(),
            host=socket.gethostname(),
            phase=leader.phase if leader.pid else "waiting for workers",
            step=leader.step,
            clock_s=leader.clock_s,
            budget_s=schedule.budget_s,
            max_steps=schedule.max_steps,
            evaluation=dict(leader.evaluation),
            time_left_s=max(schedule.budget_s - leader.clock_s, 0) / (self.plan.time_scale or 1),
        )

    def run(self) -> Result:
        if self.folder.resume_record(self.plan):
            self._held_s = self.folder.progress().held_s
        while True:
            try:
                self._calibrate()
                self._train()
            except (SuspendedError, WorkerLostError) as error:
                if result := self._finished():
                    return result
                self._recover(error)
            except StoppedFromOutside:
                self.folder.new_attempt()
                self.folder.record_ending(self.plan, "scheduler")
                raise
            except (TrialError, StorageError) as error:
                with suppress(OSError, AlgorayError), storage.no_retry():
                    if result := self._finished():  # Only the workers' leaving went wrong.
                        self.say(f"Warning: after the trial had ended: {error}")
                        return result
                self._record_failure(error)
                raise
            else:
                if result := self._finished():
                    return result
                raise StorageError(
                    f"The workers' {RESULT} has not reached {self.plan.folder}. Is it shared?"
                )

    @contextmanager
    def _new_workers(self) -> Iterator[Monitor]:
        """Yield the monitor of a new group of workers; the last group may no longer write."""
        attempt = self.folder.new_attempt()
        monitor = Monitor(self.launcher.mailbox, attempt, self.layout, self.plan.config, self)
        try:
            yield monitor
        finally:
            self._held_s += monitor.held_s

    def _calibrate(self) -> None:
        """Find the clock's scale in a job of its own, since the trial is owed fresh processes."""
        if self.plan.config.time_scale != "auto":
            return
        self.say("Timing the baseline to calibrate the clock; --time-scale off gives raw seconds.")
        job = functools.partial(calibrating.for_trial, self.plan)
        with self._new_workers() as monitor:
            calibration = _answer(job, self.launcher, monitor)
        if calibration.scale != self.plan.time_scale:
            self.say(f"In benchmark seconds, a second here counts as {calibration.scale:.4g}.")
        self.plan = replace(self.plan, calibration=calibration)

    def _train(self) -> None:
        with self._new_workers() as monitor:
            start = replace(self.folder.start_for(self.plan), held_s=self._held_s)
            if start.kind == "restart":
                lost = "; ".join(self.folder.lost_state(self.plan))
                self.say(f"No checkpoint holds {lost}, so the trial starts again from step 0.")
            plan = with_stored_code(self.plan, self.folder) if start.continues else self.plan
            self.launcher.run(functools.partial(attempt.train, plan, start), monitor)

    def _finished(self) -> Result | None:
        is_ours = self.folder.resume_record(self.plan) is not None
        return self.folder.final_result(self.plan) if is_ours else None

    def _recover(self, error: SuspendedError | WorkerLostError) -> None:
        """Make ready for another attempt, or raise why there is none."""
        if self.interrupts.number:
            raise Interrupted(self.interrupts.number, self._where_it_stopped())
        if self._asked.suspend or self._asked.abort:
            raise SuspendedError(self._where_it_stopped())
        bundles = self.plan.bundles
        if isinstance(error, EditedFileError) and not all(b.from_copy for b in bundles.values()):
            self.say(
                f"Warning: {error} The trial goes on in a copy of the project as it was, and what "
                f"its code writes there is kept in {OUTPUTS}/."
            )
            copies = {role: replace(bundle, from_copy=True) for role, bundle in bundles.items()}
            self.plan = self.plan.with_bundles(copies)
            if self.plan.origin:
                remember(self.plan.origin)  # A job in this process finds it by its name.
            return
        cause = "A node is going away." if isinstance(error, SuspendedError) else str(error)
        self._faults.append(error)
        if reason := self._why_not_again():
            failure = WorkerLostError(f"{cause}\n{reason}")
            self._record_failure(failure)
            raise failure from None
        self.say(f"{cause} Restarting ({len(self._faults)} of {self.plan.config.max_restarts}).")
        self.on_status([WorkerStatus(step=self._leader.saved_step, clock_s=self._leader.saved_s)])
        nodes = self.launcher.nodes(self.plan.config)
        self.layout = lay_out_again(self.plan.config, self.layout, nodes)

    def _why_not_again(self) -> str | None:
        most = self.plan.config.max_restarts
        if len(self._faults) > most:
            return (
                f"That is after {counted(most, 'restart')} without progress (--max-restarts). Mend "
                "the cluster, then run again with --resume."
            )
        if sum(isinstance(fault, HungError) for fault in self._faults) > 1:
            return "It hung before without progress between, so it is not started again."
        return None

    def _where_it_stopped(self) -> str:
        """Say what the folder really holds to carry on from."""
        start = self.folder.start_for(self.plan)
        if not start.continues:
            return "Stopped before the trial had recorded anything. Run the command again."
        if lost := self.folder.lost_state(self.plan):
            return f"Stopped. No checkpoint holds {'; '.join(lost)}; start again with --overwrite."
        if step := self.folder.progress().step:
            return f"Stopped, with a checkpoint at step {step}. Carry on with --resume."
        return "Stopped. Nothing was saved, so --resume starts again from step 0."

    def _record_failure(self, error: AlgorayError) -> None:
        folder = self.folder
        # Whatever hinders this must not hide the error itself.
        with suppress(OSError, AlgorayError), storage.no_retry():
            if isinstance(error, CheckpointWriteError):
                folder.discard_unfinished(error.checkpoint)
            folder.new_attempt()
            # A trial that never began leaves the results that it was to replace.
            if folder.start_for(self.plan).kind != "replace":
                warnings = self._leader.warnings
                folder.record_ending(self.plan, None, error=str(error), warnings=warnings)
