"""Seeing a trial through: attempts, restarts, interruptions, and the record of a failure."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from algoray.runner.checkpoint.checkpoints import saved_progress
from algoray.runner.errors import (
    AlgorayError,
    StorageError,
    SuspendedError,
    TrialError,
    UsageError,
    WorkerLostError,
)
from algoray.runner.progress import Ending
from algoray.runner.records.result import RESULT, Result
from algoray.runner.system import storage
from algoray.runner.system.files import writing
from algoray.runner.wording import counted
from algoray.trials import outcome, stored
from algoray.trials.driver import lock
from algoray.trials.driver.interrupts import Interrupted, Interrupts
from algoray.trials.driver.layout import Node, choose_layout
from algoray.trials.driver.monitor import Launcher, Monitor, View
from algoray.trials.messages import Layout, Plan
from algoray.trials.requirements import check_batch
from algoray.trials.worker import attempt


def lay_out(plan: Plan, nodes: Sequence[Node]) -> Layout:
    """Return the trial's layout on these nodes, or say all that is wrong with it."""
    config, complaints = plan.config, []
    layout = choose_layout(config, nodes, check=False)
    checks: list[Callable[[], object]] = [
        lambda: check_batch(plan.known_batch_size() or layout.devices, layout.devices),
        lambda: check_batch(config.eval_batch_size or 0, layout.devices, "evaluation batch size"),
        lambda: choose_layout(config, nodes, check=config.wait_for_nodes is None),
    ]
    for check in checks:
        try:
            check()
        except UsageError as error:
            complaints.append(str(error))
    if complaints:
        raise UsageError("\n".join(reversed(complaints)))
    return layout


def supervise(
    plan: Plan,
    held: lock.FolderLock,
    launcher: Launcher,
    layout: Layout,
    view: View,
    interrupts: Interrupts,
) -> Result:
    """Run the admitted plan to its result, starting again whenever workers are lost."""
    config, restarts = plan.config, 0
    while True:
        monitor = Monitor(launcher.board, held.renew(new_attempt=True), layout, view)
        monitor.check = functools.partial(_heed, interrupts, monitor)
        try:
            launcher.run(functools.partial(attempt.train, plan), config, monitor)
        except (SuspendedError, WorkerLostError) as error:
            if result := _finished(plan, held.store):
                return result
            if interrupts.number:
                message = str(error) if isinstance(error, SuspendedError) else "Stopped."
                raise Interrupted(interrupts.number, message) from None
            if monitor.word.suspend and not monitor.draining:
                raise SuspendedError(str(error)) from None  # The view asked for this.
            cause = str(error) if isinstance(error, WorkerLostError) else "A node is going away."
            if (restarts := restarts + 1) > config.max_restarts:
                lost = WorkerLostError(
                    f"{cause} That is after {counted(config.max_restarts, 'restart')} "
                    "(--max-restarts). Mend the cluster, then run again with --resume."
                )
                _record_failure(plan, held, monitor, lost)
                raise lost from None
            view.say(f"{cause} Restarting ({restarts} of {config.max_restarts}).")
            layout = _again(plan, launcher, layout)
        except (TrialError, StorageError) as error:
            _record_failure(plan, held, monitor, error)
            raise
        else:
            if result := _finished(plan, held.store):
                return result
            raise StorageError(
                f"The workers' {RESULT} has not reached {plan.folder}. Is it shared?"
            )
        finally:
            launcher.board.clear(monitor.attempt)


def _heed(interrupts: Interrupts, monitor: Monitor) -> None:
    if not interrupts.number or monitor.done:
        return
    if not monitor.reports[0].training or interrupts.out_of_patience():
        raise Interrupted(interrupts.number)
    if not monitor.word.suspend:
        monitor.view.say("Stopping after a checkpoint; Ctrl-C again stops at once.")
    monitor.word.suspend = True


def _finished(plan: Plan, store: storage.Store) -> Result | None:
    result = stored.stored_result(store) if stored.carries_on(plan, store) else None
    return result if result and result.status != "failed" else None


def _again(plan: Plan, launcher: Launcher, layout: Layout) -> Layout:
    """Return the same workers and devices on the nodes that are left, or wait for the old ones."""
    same = plan.changed(
        workers=layout.workers,
        devices_per_worker=layout.devices_per_worker,
        device="gpu" if layout.gpu else "cpu",
    )
    with suppress(UsageError):
        return replace(choose_layout(same.config, launcher.nodes()), threads=layout.threads)
    return layout


def record_ending(plan: Plan, store: storage.Store, ending: Ending | None, **more: Any) -> Result:
    """Write the result of a trial that no worker has finished, from its newest checkpoint."""
    start = stored.carries_on(plan, store)
    if start is None:
        stored.begin(plan, store)
    progress = saved_progress(store)
    progress.ending, progress.preemptions = ending, start["attempts"] - 1 if start else 0
    result = outcome.result_of(plan, progress, **more)
    with writing(storage.join(plan.folder, RESULT)):
        store.write(RESULT, result.to_json())
    return result


def _record_failure(
    plan: Plan, held: lock.FolderLock, monitor: Monitor, error: AlgorayError
) -> None:
    store = held.store
    # Whatever hinders this must not hide the error itself.
    with suppress(OSError, AlgorayError):
        held.renew(new_attempt=True)
        # A trial that never began leaves the results that it was to replace.
        if stored.carries_on(plan, store) or not stored.stored_result(store):
            record_ending(plan, store, None, error=str(error), warnings=monitor.reports[0].warnings)
