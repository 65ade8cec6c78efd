"""What a sweep has found, or would cost."""

import collections
import math
import statistics
from collections.abc import Sequence
from typing import Any

import pydantic

from algoray.runner.records.result import Result
from algoray.runner.system.files import strict_json
from algoray.scoring import rules
from algoray.trials.sweep import costs
from algoray.trials.sweep.config import SweepConfig
from algoray.trials.sweep.objective import Objective
from algoray.trials.sweep.trial import SweepTrial


class WorkloadSummary(pydantic.BaseModel, frozen=True):
    """One workload under the written rules; a time of None is a miss."""

    time_s: float | None
    study_times_s: list[float | None]
    # Those of the fastest trial; under `--objective`, those with the best mean value.
    best_hparams: dict[str, Any] | None
    # Whether every trial has a time or a miss, so that the workload's time is final.
    complete: bool
    best_value: float | None = None


class SweepResult(pydantic.BaseModel, frozen=True):
    """A sweep's outcome; after a dry run, `trials` is empty."""

    # With several submissions, each name is `submission/workload`.
    workloads: dict[str, WorkloadSummary]
    # The trials that have ended, failed ones included.
    trials: list[Result]
    # Every trial's submission, workload, study, trial, seed, hparams, budget_s and folder.
    plan: list[dict[str, Any]]
    gpus_per_trial: int | float
    worst_case_gpu_hours: float
    out: str
    dry_run: bool
    # The option that stopped it with trials unfinished, if one did.
    stopped_by: str | None = None
    # Every trial's place, hparams, metric, value, steps and status; each workload's best first.
    table: list[dict[str, Any]] = []
    # These two are None while a workload lacks its calibration.
    expected_gpu_hours: float | None = None
    expected_hours: float | None = None
    at_once: int = 1

    def to_json(self) -> str:
        return strict_json(self.model_dump())


def _time_s(trial: SweepTrial) -> float:
    hit_s = trial.result.time_to_target_s if trial.result else None
    return rules.trial_time_s(hit_s, trial.planned.budget_s)


def _finite(time_s: float) -> float | None:
    return time_s if time_s < math.inf else None


def _place(trial: SweepTrial) -> dict[str, Any]:
    shown = {"workload", "study", "trial", "seed", "hparams"}
    return {"submission": trial.plan.name, **trial.plan.config.model_dump(include=shown)}


def _workload(
    trials: Sequence[SweepTrial], objective: Objective
) -> tuple[WorkloadSummary, list[dict[str, Any]]]:
    values = {
        t: objective.value(t.read_evaluations()) if t.result and t.result.metrics else None
        for t in trials
    }
    by_point = collections.defaultdict(list)
    for trial in (trial for trial in trials if trial.result):
        by_point[str(trial.plan.config.hparams)].append(objective.badness(values[trial]))

    def rank(trial: SweepTrial) -> tuple[float, float]:
        mean = statistics.fmean(by_point[str(trial.plan.config.hparams)] or [math.inf])
        return _time_s(trial) if objective.by_time else mean, objective.badness(values[trial])

    ranked = sorted(trials, key=rank)
    best = _finite(rank(ranked[0])[0])
    by_study = rules.study_times((trial.planned.study, _time_s(trial)) for trial in trials)
    times = [by_study[study] for study in sorted(by_study)]
    summary = WorkloadSummary(
        time_s=_finite(rules.median_study(times)),
        study_times_s=list(map(_finite, times)),
        best_hparams=None if best is None else ranked[0].plan.config.hparams,
        complete=all(
            t.state not in ("waiting", "running", "failed") or _time_s(t) < math.inf for t in trials
        ),
        best_value=None if best is None or objective.by_time else objective.badness(best),
    )
    table = [
        _place(t)
        | {
            "metric": objective.column,
            "value": values[t],
            "steps": t.result and t.result.steps,
            "status": t.state,
        }
        for t in ranked
    ]
    return summary, table


def summarise(
    config: SweepConfig,
    trials: Sequence[SweepTrial],
    gpus: float = 1,
    at_once: int = 1,
    stopped_by: str | None = None,
) -> SweepResult:
    groups = collections.defaultdict(list)
    for trial in trials:
        groups[trial.group].append(trial)
    found = {
        name: _workload(own, Objective.of(config, own[0].plan)) for name, own in groups.items()
    }
    scales = costs.scales(config, [trial.plan for trial in trials])
    hours = [t.planned.budget_s / (scales[t.workload] or 1) / 3600 for t in trials]
    longest = [costs.longest_s(t.plan) / (scales[t.workload] or 1) / 3600 for t in trials]
    share = costs.expected_share(config)
    likely = sum(min(share * whole, most) for whole, most in zip(hours, longest, strict=True))
    expected = likely if all(scales.values()) else None
    return SweepResult(
        workloads={name: summary for name, (summary, _) in found.items()},
        trials=[trial.result for trial in trials if trial.result],
        plan=[
            _place(t) | {"budget_s": t.planned.budget_s, "folder": t.plan.folder} for t in trials
        ],
        gpus_per_trial=gpus,
        worst_case_gpu_hours=sum(hours) * gpus,
        out=config.out,
        dry_run=config.dry_run,
        stopped_by=stopped_by,
        table=[row for _, table in found.values() for row in table],
        expected_gpu_hours=expected and expected * gpus,
        expected_hours=expected and max(expected / at_once, max(longest)),
        at_once=at_once,
    )
