"""What a sweep has found, or would cost."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import pydantic

from algoray.runner.records.result import Result
from algoray.runner.system.files import strict_json
from algoray.trials.sweep.scheduler import SweepTrial


class WorkloadSummary(pydantic.BaseModel, frozen=True):
    """One workload under the written rules; a time of None is a miss."""

    time_s: float | None
    study_times_s: list[float | None]
    best_hparams: dict[str, Any] | None
    # Whether every trial has ended without failing, so that the time is final.
    complete: bool


class SweepResult(pydantic.BaseModel, frozen=True):
    """A sweep's outcome; after a dry run, `trials` is empty."""

    workloads: dict[str, WorkloadSummary]
    # The trials that have ended, failed ones included.
    trials: list[Result]
    # Every trial's workload, study, trial, seed, hparams, budget_s and folder.
    plan: list[dict[str, Any]]
    gpus_per_trial: int
    worst_case_gpu_hours: float
    out: str
    dry_run: bool

    def to_json(self) -> str:
        return strict_json(self.model_dump())


def _time_s(slot: SweepTrial) -> float:
    reached = slot.result and slot.result.status == "reached" and slot.result.time_to_target_s
    return reached or math.inf


def _finite(time_s: float) -> float | None:
    return time_s if time_s < math.inf else None


def _workload(slots: Sequence[SweepTrial]) -> WorkloadSummary:
    studies = sorted({slot.planned.study for slot in slots})
    times = [min(_time_s(s) for s in slots if s.planned.study == study) for study in studies]
    best = min(slots, key=_time_s)
    return WorkloadSummary(
        time_s=_finite(statistics.median(times)),
        study_times_s=list(map(_finite, times)),
        best_hparams=best.plan.config.hparams if _time_s(best) < math.inf else None,
        complete=all(slot.result and slot.result.status != "failed" for slot in slots),
    )


def summarise(
    slots: Sequence[SweepTrial], gpus_per_trial: int, *, dry_run: bool = False
) -> SweepResult:
    workloads = dict.fromkeys(slot.workload for slot in slots)
    shown = {"workload", "study", "trial", "seed", "hparams"}
    return SweepResult(
        workloads={w: _workload([slot for slot in slots if slot.workload == w]) for w in workloads},
        trials=[slot.result for slot in slots if slot.result],
        plan=[
            slot.plan.config.model_dump(include=shown)
            | {"budget_s": slot.planned.budget_s, "folder": slot.plan.folder}
            for slot in slots
        ],
        gpus_per_trial=gpus_per_trial,
        worst_case_gpu_hours=sum(slot.planned.budget_s for slot in slots) * gpus_per_trial / 3600,
        out=slots[0].plan.config.out,
        dry_run=dry_run,
    )
