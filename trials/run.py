"""The one way to run a trial: lock its folder, admit it, supervise its attempts, record its end."""

import functools
import secrets
import socket
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from algoray.runner.checkpoint import checkpoints
from algoray.runner.control import Control
from algoray.runner.errors import (
    AlgorayError,
    CheckpointWriteError,
    HungError,
    StorageError,
    SuspendedError,
    TrialError,
    WorkerLostError,
)
from algoray.runner.options.config import Options
from algoray.runner.progress import Ending
from algoray.runner.records import liveness
from algoray.runner.records.calibration import Calibration
from algoray.runner.records.result import RESULT, Result
from algoray.runner.system import storage
from algoray.runner.system.files import writing
from algoray.runner.wording import counted
from algoray.trials import outcome
from algoray.trials.driver import folder, lock
from algoray.trials.driver.interrupts import Interrupted, Interrupts, caught
from algoray.trials.driver.layout import lay_out, lay_out_again
from algoray.trials.driver.monitor import Launcher, Monitor, View
from algoray.trials.folder import records
from algoray.trials.messages import Layout, WorkerStatus
from algoray.trials.plan import Plan
from algoray.trials.worker import attempt
from algoray.trials.worker.context import Job

# Gives the launcher, once it is clear that there is something to run; the store is the trial's.
Connect: TypeAlias = Callable[[Plan, storage.Store], AbstractContextManager[Launcher]]


class StoppedFromOutside(SystemExit):
    """A view raises this to end the trial at once, when a scheduler of the user's stops it."""


def run_trial(plan: Plan, connect: Connect, view: View, layout: Layout | None = None) -> Result:
    """Return the trial's result, running it first unless it is finished.

    A sweep gives the layout, and hears the signals itself.
    """
    with lock.locked(plan.folder) as held, ExitStack() as stack:
        plan, finished = folder.check_resumable(plan, held.store)
        if finished:
            view.say(f"{plan.folder} is finished already.")
            return finished
        launcher = stack.enter_context(connect(plan, held.store))
        interrupts = Interrupts()
        if layout is None:
            layout = lay_out(plan, launcher.nodes(plan.config))
            view.say(
                f"Training {plan.name} on {plan.config.workload} in {plan.framework}: {layout}."
            )
            interrupts = stack.enter_context(caught())
        stack.callback(launcher.release)
        supervisor = _Supervisor(plan, held, launcher, layout, view, interrupts)
        stack.enter_context(liveness.published(held.store, supervisor.status))
        return supervisor.run()


def run_job(job: Job, launcher: Launcher, layout: Layout, options: Options, view: View) -> Any:
    """Return rank 0's answer to a job that is no trial, such as a timing; it is tried once."""
    monitor = Monitor(launcher.mailbox, secrets.token_hex(6), layout, options, view)
    try:
        launcher.run(job, monitor)
    finally:
        launcher.release()
    return monitor.statuses[0].answer


def record_ending(plan: Plan, store: storage.Store, ending: Ending | None, **more: Any) -> Result:
    """Write the result of a trial that no worker has finished, from its newest checkpoint."""
    start = records.resume_record(plan, store)
    if start is None:
        records.begin(plan, store)
    elif start.get("calibration"):
        plan = replace(plan, calibration=Calibration(**start["calibration"]))
    progress = checkpoints.saved_progress(store)
    written = [] if ending else records.evaluations(store, whole_lines=True)
    if len(written) > len(progress.evaluations):
        progress.evaluations = written  # A hit counts, also if no checkpoint followed it.
    progress.ending, progress.preemptions = ending, start["attempts"] - 1 if start else 0
    seen = {name: start[name] for name in ("batch_size", "hardware") if start and name in start}
    result = outcome.result_of(plan, progress, **seen, **more)
    with writing(storage.join(plan.folder, RESULT)):
        store.write(RESULT, result.to_json())
    return result


@dataclass
class _Supervisor:
    """Sees an admitted plan through its attempts. It is their view, and adds the signals."""

    plan: Plan
    held: lock.FolderLock
    launcher: Launcher
    layout: Layout
    view: View
    interrupts: Interrupts

    def __post_init__(self) -> None:
        self._leader, self._asked = WorkerStatus(), Control()
        # The faults since the newest checkpoint, and that checkpoint's step.
        self._faults: list[AlgorayError] = []
        self._saved_step = 0

    def say(self, text: str) -> None:
        self.view.say(text)

    def on_status(self, news: Sequence[WorkerStatus]) -> Control:
        self._leader = news[-1] if news else self._leader
        if self._leader.saved_step > self._saved_step:
            self._saved_step, self._faults = self._leader.saved_step, []
        if self.interrupts.number and not self._asked.suspend and self._leader.training:
            self.say("Stopping after a checkpoint; Ctrl-C stops at once.")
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
        while True:
            try:
                calibration = self._attempt()
            except (SuspendedError, WorkerLostError) as error:
                if result := self._finished():
                    return result
                self._recover(error)
            except StoppedFromOutside:
                self.held.renew(new_attempt=True)
                record_ending(self.plan, self.held.store, "scheduler")
                raise
            except (TrialError, StorageError) as error:
                with suppress(OSError, AlgorayError), storage.no_retry():
                    if result := self._finished():  # Only the workers' leaving went wrong.
                        self.say(f"Warning: after the trial had ended: {error}")
                        return result
                self._record_failure(error)
                raise
            else:
                if calibration:
                    self.say(f"Calibrated: a second here counts as {calibration.scale:.4g}.")
                    self.plan = replace(self.plan, calibration=calibration)
                elif result := self._finished():
                    return result
                else:
                    raise StorageError(
                        f"The workers' {RESULT} has not reached {self.plan.folder}. Is it shared?"
                    )

    def _attempt(self) -> Calibration | None:
        launcher, name = self.launcher, self.held.renew(new_attempt=True)
        monitor = Monitor(launcher.mailbox, name, self.layout, self.plan.config, self)
        launcher.run(functools.partial(attempt.train, self.plan), monitor)
        calibration: Calibration | None = monitor.statuses[0].answer
        return calibration

    def _finished(self) -> Result | None:
        store = self.held.store
        result = records.stored_result(store) if records.resume_record(self.plan, store) else None
        return result if records.is_final(self.plan, result) else None

    def _recover(self, error: SuspendedError | WorkerLostError) -> None:
        """Make ready for another attempt, or raise why there is none."""
        suspended, most = isinstance(error, SuspendedError), self.plan.config.max_restarts
        if self.interrupts.number:
            raise Interrupted(self.interrupts.number, str(error) if suspended else "Stopped.")
        if self._asked.suspend or self._asked.abort:
            raise SuspendedError(str(error))
        cause = "A node is going away." if suspended else str(error)
        self._faults.append(error)
        lost = None
        if len(self._faults) > most:
            lost = (
                f"That is after {counted(most, 'restart')} without progress (--max-restarts). Mend "
                "the cluster, then run again with --resume."
            )
        elif sum(isinstance(fault, HungError) for fault in self._faults) > 1:
            lost = "It hung before without progress between, so it is not started again."
        if lost:
            self._record_failure(failure := WorkerLostError(f"{cause}\n{lost}"))
            raise failure from None
        self.say(f"{cause} Restarting ({len(self._faults)} of {most}).")
        self.on_status([WorkerStatus(step=self._leader.saved_step, clock_s=self._leader.saved_s)])
        nodes = self.launcher.nodes(self.plan.config)
        self.layout = lay_out_again(self.plan.config, self.layout, nodes)

    def _record_failure(self, error: AlgorayError) -> None:
        plan, store = self.plan, self.held.store
        # Whatever hinders this must not hide the error itself.
        with suppress(OSError, AlgorayError), storage.no_retry():
            self.held.renew()
            if isinstance(error, CheckpointWriteError) and (
                error.checkpoint not in checkpoints.finished(store)
            ):
                store.remove(error.checkpoint)  # A full disk then has room for the result.
            self.held.renew(new_attempt=True)
            # A trial that never began leaves the results that it was to replace.
            if not records.replaces(plan, store):
                record_ending(plan, store, None, error=str(error), warnings=self._leader.warnings)
