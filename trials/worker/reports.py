"""What the workers find out for a trial's records: its conditions, departures and memory."""

import resource
import sys
from typing import Any

from algoray.runner.data import Source
from algoray.runner.progress import Progress
from algoray.runner.records.conditions import Conditions
from algoray.runner.system.machine import processor
from algoray.trials import departures, outcome
from algoray.trials.folder.trial_folder import TrialFolder
from algoray.trials.messages import WorkerReport
from algoray.trials.plan import Plan
from algoray.trials.worker.components import WorkerComponents
from algoray.trials.worker.context import WorkerContext
from algoray.trials.worker.restoring import Training


def note_hardware(
    plan: Plan,
    context: WorkerContext,
    source: Source,
    components: WorkerComponents,
    progress: Progress,
) -> dict[str, Any]:
    """Add this attempt's devices and departures to the progress, and return its hardware.

    Every rank must call it.
    """
    by_rank = context.peers.gather(components.trainer.device_names())
    devices = [name for names in by_rank for name in names]
    nodes = len(context.layout.per_node)
    hardware = {"nodes": nodes, "devices": devices, "processor": processor()}
    if earlier := [used for used in progress.devices if used != devices]:
        hardware["earlier_devices"] = earlier
    progress.devices = [*earlier, devices]

    found = [text for text in progress.departures if not text.startswith("max_steps:")]
    found += departures.of_hardware(plan, components.hardware, devices, nodes)
    found += (f"settings: {text}" for text in components.trainer.missed_settings)
    found += source.departures
    if plan.config.init_from:
        found.append(f"init_from: the weights of {plan.config.init_from}")
    found += departures.of_plan(plan)
    progress.departures = list(dict.fromkeys(found))
    return hardware


def of_training(plan: Plan, components: WorkerComponents, training: Training) -> dict[str, Any]:
    """Return the result's hyperparameters and any divergence; every rank must call it."""
    observer, progress = components.workload.observer, training.progress
    assert observer, "every trial's workload has one"
    found: dict[str, Any] = {"hyperparameters": observer.hyperparameters}
    if progress.ending == "diverged":
        steps = [0, *(int(row["global_step"]) for row in progress.evaluations)]
        weights = components.trainer.weights(training.runner.state)
        found["divergence"] = observer.divergence(steps[-2], steps[-1], weights, plan.seed)
    return found


def conditions_of(
    plan: Plan,
    context: WorkerContext,
    folder: TrialFolder,
    source: Source,
    components: WorkerComponents,
    training: Training,
    hardware: dict[str, Any],
) -> Conditions:
    """Return the trial's conditions, before this attempt's first step; every rank must call it."""

    def read_recorded() -> Conditions | None:
        record = folder.record()
        return record.conditions if record else None

    first_weights, progress = None, training.progress
    recorded = context.peers.broadcast(read_recorded) if progress.step else None
    if plan.config.init_from and progress.step:
        first_weights = recorded.first_weights if recorded else None
    elif plan.config.init_from:
        first_weights = outcome.weights_digest(components.trainer.weights(training.runner.state))
    data = source.content_digest
    if plan.origin and recorded:
        data = recorded.task.data_digest or data  # A trial stays among those that it began with.
    return outcome.conditions_under(plan, progress.departures, hardware, data, first_weights)


def report_of(context: WorkerContext, components: WorkerComponents) -> WorkerReport:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return WorkerReport(
        node=context.rank_info.host,
        gpu_ids=context.gpu_ids,
        device_bytes=components.trainer.peak_device_bytes() or 0,
        host_bytes=peak if sys.platform == "darwin" else peak * 1024,
        unread=frozenset(components.unread),
    )
