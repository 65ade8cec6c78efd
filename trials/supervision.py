"""Seeing a trial through: attempts, restarts, interruptions, and the record of a failure."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from algoray.runner import storage
from algoray.runner.checkpoints import saved_progress
from algoray.runner.errors import (
    AlgorayError,
    StorageError,
    SuspendedError,
    TrialError,
    UsageError,
    WorkerLostError,
)
from algoray.runner.files import writing
from algoray.runner.progress import Ending
from algoray.runner.result import RESULT, Result
from algoray.trials import claims, folder, outcome, worker
from algoray.trials.interrupts import Interrupted, Interrupts
from algoray.trials.layout import Layout, Node, choose_layout, counted
from algoray.trials.plan import Plan, check_batch
from algoray.trials.watch import Launcher, View, Watch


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
    claim: claims.Claim,
    launcher: Launcher,
    layout: Layout,
    view: View,
    interrupts: Interrupts,
) -> Result:
    """Run the admitted plan to its result, starting again whenever workers are lost."""
    config, restarts = plan.config, 0
    while True:
        watch = Watch(launcher.board, claim.renew(new_attempt=True), layout, view)
        watch.check = functools.partial(_heed, interrupts, watch)
        try:
            launcher.run(functools.partial(worker.train, plan), config, watch)
        except (SuspendedError, WorkerLostError) as error:
            if result := _finished(plan, claim.store):
                return result
            if interrupts.number:
                message = str(error) if isinstance(error, SuspendedError) else "Stopped."
                raise Interrupted(interrupts.number, message) from None
            if watch.word.suspend and not watch.draining:
                raise SuspendedError(str(error)) from None  # The view asked for this.
            cause = str(error) if isinstance(error, WorkerLostError) else "A node is going away."
            if (restarts := restarts + 1) > config.max_restarts:
                lost = WorkerLostError(
                    f"{cause} That is after {counted(config.max_restarts, 'restart')} "
                    "(--max-restarts). Mend the cluster, then run again with --resume."
                )
                _record_failure(plan, claim, watch, lost)
                raise lost from None
            view.say(f"{cause} Restarting ({restarts} of {config.max_restarts}).")
            layout = _again(plan, launcher, layout)
        except (TrialError, StorageError) as error:
            _record_failure(plan, claim, watch, error)
            raise
        else:
            if result := _finished(plan, claim.store):
                return result
            raise StorageError(
                f"The workers' {RESULT} has not reached {plan.folder}. Is it shared?"
            )
        finally:
            launcher.board.clear(watch.attempt)


def _heed(interrupts: Interrupts, watch: Watch) -> None:
    if not interrupts.number or watch.done:
        return
    if not watch.reports[0].training or interrupts.out_of_patience():
        raise Interrupted(interrupts.number)
    if not watch.word.suspend:
        watch.view.say("Stopping after a checkpoint; Ctrl-C again stops at once.")
    watch.word.suspend = True


def _finished(plan: Plan, store: storage.Store) -> Result | None:
    result = folder.stored_result(store) if folder.carries_on(plan, store) else None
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
    start = folder.carries_on(plan, store)
    if start is None:
        folder.begin(plan, store)
    progress = saved_progress(store)
    progress.ending, progress.preemptions = ending, start["attempts"] - 1 if start else 0
    result = outcome.result_of(plan, progress, **more)
    with writing(storage.join(plan.folder, RESULT)):
        store.write(RESULT, result.to_json())
    return result


def _record_failure(plan: Plan, claim: claims.Claim, watch: Watch, error: AlgorayError) -> None:
    store = claim.store
    # Whatever hinders this must not hide the error itself.
    with suppress(OSError, AlgorayError):
        claim.renew(new_attempt=True)
        # A trial that never began leaves the results that it was to replace.
        if folder.carries_on(plan, store) or not folder.stored_result(store):
            record_ending(plan, store, None, error=str(error), warnings=watch.reports[0].warnings)
