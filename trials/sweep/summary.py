"""What a sweep has found, or would cost."""

import math
from collections.abc import Sequence
from typing import Any

import pydantic

from algoray.runner.records.result import Result
from algoray.runner.system.files import strict_json
from algoray.scoring import rules
from algoray.trials.sweep.trial import SweepTrial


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
    # The option that stopped it with trials unfinished, if one did.
    stopped_by: str | None = None

    def to_json(self) -> str:
        return strict_json(self.model_dump())


def _time_s(trial: SweepTrial) -> float:
    return rules.trial_time_s(
        trial.result.time_to_target_s if trial.result else None, trial.planned.budget_s
    )


def _finite(time_s: float) -> float | None:
    return time_s if time_s < math.inf else None


def _workload(trials: Sequence[SweepTrial]) -> WorkloadSummary:
    by_study = rules.study_times((trial.planned.study, _time_s(trial)) for trial in trials)
    times = [by_study[study] for study in sorted(by_study)]
    best = min(trials, key=_time_s)
    return WorkloadSummary(
        time_s=_finite(rules.median_study(times)),
        study_times_s=list(map(_finite, times)),
        best_hparams=best.plan.config.hparams if _time_s(best) < math.inf else None,
        complete=all(
            trial.result and (trial.result.status != "failed" or _time_s(trial) < math.inf)
            for trial in trials
        ),
    )


def summarise(
    trials: Sequence[SweepTrial],
    gpus_per_trial: int,
    *,
    dry_run: bool = False,
    stopped_by: str | None = None,
) -> SweepResult:
    workloads = dict.fromkeys(trial.workload for trial in trials)
    shown = {"workload", "study", "trial", "seed", "hparams"}
    return SweepResult(
        workloads={
            w: _workload([trial for trial in trials if trial.workload == w]) for w in workloads
        },
        trials=[trial.result for trial in trials if trial.result],
        plan=[
            trial.plan.config.model_dump(include=shown)
            | {"budget_s": trial.planned.budget_s, "folder": trial.plan.folder}
            for trial in trials
        ],
        gpus_per_trial=gpus_per_trial,
        worst_case_gpu_hours=sum(trial.planned.budget_s for trial in trials)
        * gpus_per_trial
        / 3600,
        out=trials[0].plan.config.out,
        dry_run=dry_run,
        stopped_by=stopped_by,
    )
