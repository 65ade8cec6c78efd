"""A trial's result, from its plan and how far it got."""

import hashlib
import importlib.metadata
import platform
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from algoray import __version__
from algoray.runner.checkpoint.blobs import raw_bytes
from algoray.runner.facts import Framework
from algoray.runner.progress import Progress
from algoray.runner.records.conditions import Conditions, conditions_of
from algoray.runner.records.result import FORMAT_VERSION, Result
from algoray.runner.system.credentials import Credentials
from algoray.trials import departures
from algoray.trials.plan import Plan

_STATUS: dict[str | None, Any] = {
    None: "failed",
    "diverged": "diverged",
    **dict.fromkeys(("pruned", "scheduler", "gave_up"), "pruned"),
}


def weights_digest(weights: Iterable[tuple[str, np.ndarray]]) -> str:
    digest = hashlib.sha256()
    for name, values in weights:
        digest.update(f"{name}{values.shape}{values.dtype}".encode())
        digest.update(raw_bytes(values).data)
    return digest.hexdigest()


def conditions_under(
    plan: Plan,
    found: Sequence[str] = (),
    hardware: Mapping[str, Any] | None = None,
    data_digest: str = "",
    first_weights: str | None = None,
) -> Conditions:
    """Return a trial's conditions, from its plan and the departures and digests found so far."""
    record = {
        "format_version": FORMAT_VERSION,
        "workload": plan.config.workload,
        "config": plan.config.model_dump(),
        "target": plan.target,
        "time_scale": plan.time_scale,
        "departures": found,
        "hardware": hardware,
    }
    checked = plan.calibration is not None and plan.calibration.noise is not None
    return conditions_of(
        record, data_digest=data_digest, first_weights=first_weights, checked=checked
    )


def result_of(plan: Plan, progress: Progress, **more: Any) -> Result:
    """Return the result; a trial without an ending has failed."""
    schedule = plan.schedule
    hit = schedule.first_hit(progress.evaluations)
    found = dict.fromkeys([*progress.departures, *departures.of_plan(plan)])
    examples = None
    if hit and "batches_drawn" in hit and more.get("batch_size"):
        examples = int(hit["batches_drawn"]) * more["batch_size"]
    return Result(
        status="reached" if hit and progress.ending else _STATUS.get(progress.ending, "missed"),
        ended_by=progress.ending or "error",
        workload=plan.config.workload,
        framework=plan.framework,
        submission=plan.name,
        folder=plan.folder,
        target=plan.target,
        budget_s=schedule.budget_s,
        time_to_target_s=hit["score"] if hit else None,
        steps_to_target=int(hit["global_step"]) if hit else None,
        examples_to_target=examples,
        steps=progress.step,
        submission_time_s=progress.submission_s,
        time_scale=plan.time_scale,
        raw_time_to_target_s=hit.get("raw_submission_time", hit["score"]) if hit else None,
        raw_submission_time_s=progress.raw_submission_s,
        eval_time_s=progress.eval_s,
        logging_time_s=progress.logging_s,
        data_wait_s=progress.data_wait_s,
        held_time_s=progress.held_s,
        training_share=progress.raw_submission_s / progress.held_s if progress.held_s else None,
        preemption_count=progress.preemptions,
        metrics=progress.evaluations[-1] if progress.evaluations else {},  # type: ignore[arg-type]
        departures=[*found, *departures.of_resume(plan, progress.preemptions)],
        config=plan.config.model_dump(),
        versions=versions(plan.framework),
        submission_sha256=plan.submission.sha256,
        submission_digests=plan.submission.digests,
        # An error's text or an optimizer's default may hold a key.
        **Credentials().hidden_in(more),
    )


_LIBRARIES = {"jax": ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint"), "pytorch": ("torch",)}


def versions(framework: Framework) -> dict[str, str]:
    found = {"algoray": __version__, "python": platform.python_version()}
    for name in ("numpy", "pyarrow", "ray", *_LIBRARIES[framework]):
        with suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found
