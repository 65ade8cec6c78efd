"""What all workers check together before they train."""

import os
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from algoray.runner.data import Source
from algoray.runner.errors import TrialError, UsageError
from algoray.runner.system.storage import Store
from algoray.runner.trainer import Trainer
from algoray.trials import outcome
from algoray.trials.folder import lock
from algoray.trials.folder.trial_folder import TrialFolder
from algoray.trials.plan import Plan
from algoray.trials.sources import open_source
from algoray.trials.worker.context import WorkerContext

Value = TypeVar("Value")


def check_nodes(plan: Plan, context: WorkerContext, folder: TrialFolder) -> Source:
    """Return the data, once all nodes have the trial's folder and the same versions and data."""
    context.peers.notice_cuts_after(plan.config.frozen_after)
    versions = outcome.versions(plan.framework)

    def check() -> Source:
        check_storage(context, folder.store)
        if context.own_process:
            _log_to(folder.store, f"worker_{context.peers.rank}.log")
        if (mine := versions["algoray"]) != plan.version:
            raise UsageError(
                f"algoray is {mine} here and {plan.version} on the driver. Match them."
            )
        context.enter("opening the data")
        return open_source(plan.facts, plan.config)

    source = everywhere(context, check)
    require_alike(context, versions, "Install the same environment on every node.")
    same_data = "Prepare it once, in a --data-dir that all nodes share."
    require_alike(context, {"the data": source.fingerprint}, same_data)
    return source


def _log_to(store: Store, name: str) -> None:
    """Send all that this process prints to a file, libraries written in C++ included."""
    store.pull(name)
    with (store.path / name).open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)


def everywhere(context: WorkerContext, check: Callable[[], Value]) -> Value:
    """Return the check's result here; if it fails on any node, raise that on all of them."""
    try:
        result, complaint = check(), None
    except UsageError as error:
        if context.peers.workers == 1 and not context.own_process:
            raise
        complaint = str(error)
    complaints = dict(context.peers.gather((context.node, complaint)))
    if failed := {node: text for node, text in complaints.items() if text}:
        raise UsageError(f"On the node {', '.join(failed)}: {next(iter(failed.values()))}")
    return result


def require_alike(context: WorkerContext, values: Mapping[str, Any], remedy: str) -> None:
    """Refuse to go on if any value differs between the workers."""
    (first, theirs), *others = context.peers.gather((context.node, values))
    for node, mine in others:
        for name in sorted({*mine, *theirs}):
            if mine.get(name) != theirs.get(name):
                raise UsageError(
                    f"The nodes differ in {name}: {node} has {mine.get(name)}, and {first} has "
                    f"{theirs.get(name)}. {remedy}"
                )


def check_storage(context: WorkerContext, store: Store) -> None:
    """Prove that this node sees what the driver has just written, and can write there too."""
    remedy = "Give --out a folder that all nodes share, or an s3:// or gs:// URI."
    probe = f".probe.{context.attempt}.{context.peers.rank}"
    try:
        if not lock.holds(store, context.attempt):
            raise UsageError(f"{store.location} is not shared with the driver's node. {remedy}")
        store.write(probe, "probe")
        store.remove(probe)
    except OSError as error:
        raise UsageError(f"Cannot write to {store.location}: {error}. {remedy}") from None


def check_collective(context: WorkerContext, trainer: Trainer) -> None:
    if context.peers.workers > 1 and (total := trainer.add_up(8)) != context.layout.devices:
        raise TrialError(
            f"A sum of ones over {context.layout.devices} devices gave {total} on {context.node}. "
            "Run `algoray doctor`."
        )
