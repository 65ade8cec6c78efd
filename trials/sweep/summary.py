"""What a sweep has found, or would cost."""

import collections
import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pydantic

from algoray.runner.records.conditions import Standing
from algoray.runner.records.result import Result
from algoray.runner.system.files import strict_json
from algoray.scoring.rank.comparisons import group_by_conditions
from algoray.scoring.rank.times import counted_s, workload_time
from algoray.scoring.read import records
from algoray.scoring.read.csv_files import Table
from algoray.scoring.read.layout import Place
from algoray.scoring.read.reading import share_conditions
from algoray.scoring.read.trial import Trial
from algoray.trials.outcome import conditions_under
from algoray.trials.sweep import costs
from algoray.trials.sweep.config import SweepConfig
from algoray.trials.sweep.hour_limit import LeftOut
from algoray.trials.sweep.needed_data import NeededData
from algoray.trials.sweep.objective import Objective
from algoray.trials.sweep.rehearsal import Rehearsal
from algoray.trials.sweep.trial import SweepTrial


class WorkloadSummary(pydantic.BaseModel, frozen=True):
    """One workload under the written rules; a time of None is a miss, or is not known."""

    time_s: float | None
    study_times_s: list[float | None]
    # Those of the fastest trial; under `--objective`, those with the best mean value.
    best_hparams: dict[str, Any] | None
    # Whether every trial has a time or a miss, so that the workload's time is final.
    complete: bool
    best_value: float | None = None
    # Where trials are unfinished or cut short: the least that the time could become, and the
    # studies whose own times are not final.
    least_time_s: float | None = None
    open_studies: list[int] = []
    # Why there is no time, if no trial gives a result.
    void_reason: str | None = None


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
    # The option that stopped it with trials unfinished, if one did; or `data`, for want of that.
    stopped_by: str | None = None
    # Every trial's place, hparams, metric, value, steps, status and standing.
    # Each workload's best come first.
    table: list[dict[str, Any]] = []
    # For a submission like the published ones.
    expected_gpu_hours: float = 0.0
    expected_hours: float = 0.0
    # The workloads without a calibration, for which a card is taken to be an official one.
    assumes_official_pace: list[str] = []
    # Under `--max-gpu-hours`: what did not run, or after a dry run is not likely to.
    left_out: list[LeftOut] = []
    # After a dry run: what its hours are likely to buy, and the data sets that this needs.
    forecast: Rehearsal | None = None
    data: list[NeededData] = []
    at_once: int = 1

    def to_json(self) -> str:
        return strict_json(self.model_dump())


def _finite(time_s: float) -> float | None:
    return time_s if time_s < math.inf else None


def _place(trial: SweepTrial) -> dict[str, Any]:
    shown = {"workload", "study", "trial", "seed", "hparams"}
    return {"submission": trial.plan.name, **trial.plan.config.model_dump(include=shown)}


def _as_scored(trial: SweepTrial, objective: Objective) -> Trial:
    """Return the trial as `score` would read it from its folder."""
    plan, study = trial.plan, f"study_{trial.planned.study}"
    place = Place.of(plan.name, study, Path(plan.folder))
    if trial.result:
        scored = records.of_result(place, trial.result)
        rows = trial.read_evaluations() if trial.result.metrics else []
        records.complete(scored, Table.of_rows(rows) if rows else None)
    else:
        scored = Trial(**vars(place), conditions=conditions_under(plan), opened=False)
        scored.status, scored.standing = trial.state, Standing.UNFINISHED
    scored.swept, scored.objective = True, objective.stored
    return scored


def _workload(
    trials: Sequence[SweepTrial], objective: Objective
) -> tuple[WorkloadSummary, list[dict[str, Any]]]:
    scored = {trial: _as_scored(trial, objective) for trial in trials}
    share_conditions(list(scored.values()))
    main = next(each for each in group_by_conditions(scored.values()) if each.main)
    result = workload_time(main.trials, "rules")
    values = {trial: scored[trial].value(objective) for trial in trials}
    by_point = collections.defaultdict(list)
    for trial in (trial for trial in trials if trial.result):
        by_point[scored[trial].setting].append(objective.badness(values[trial]))
    seeds = None if objective.by_time else result.seeds
    best = result.best if objective.by_time else seeds and seeds.trials[0]

    def rank(trial: SweepTrial) -> tuple[bool, float, float]:
        own, badness = scored[trial], objective.badness(values[trial])
        if objective.by_time:
            return own is not best, counted_s(own, "rules"), badness
        mean = statistics.fmean(by_point[own.setting] if trial.result else [math.inf])
        return not (best and own.setting == best.setting), mean, badness

    ranked = sorted(trials, key=rank)
    studies = {f"study_{n}": n for n in sorted({trial.planned.study for trial in trials})}
    summary = WorkloadSummary(
        time_s=_finite(result.time_s),
        study_times_s=[_finite(result.study_times_s.get(study, math.inf)) for study in studies],
        best_hparams=ranked[0].plan.config.hparams if best else None,
        complete=all(t.standing is not Standing.UNFINISHED or t.reached for t in scored.values()),
        best_value=seeds.mean if seeds else None,
        least_time_s=result.least,
        open_studies=[number for study, number in studies.items() if study in result.open_studies],
        void_reason=main.trials[0].void_reason if result.void else None,
    )
    table = [
        _place(t)
        | {
            "metric": objective.column,
            "value": values[t],
            "steps": t.result and t.result.steps,
            "status": t.state,
            "standing": scored[t].standing.value,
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
    *,
    left_out: Sequence[LeftOut] = (),
    forecast: Rehearsal | None = None,
    data: Sequence[NeededData] = (),
) -> SweepResult:
    groups = collections.defaultdict(list)
    for trial in trials:
        groups[trial.group].append(trial)
    found = {
        name: _workload(own, Objective.of(config, own[0].plan)) for name, own in groups.items()
    }
    plans = [trial.plan for trial in trials]
    rates = costs.rates(config, plans, gpus)
    budgets_h = [t.planned.budget_s * rates[t.workload].device_s / 3600 for t in trials]
    longest_h = [costs.longest_s(t.plan) * rates[t.workload].device_s / 3600 for t in trials]
    share = costs.expected_share(config, plans)
    expected_h = sum(
        min(share * whole, most) for whole, most in zip(budgets_h, longest_h, strict=True)
    )
    return SweepResult(
        workloads={name: summary for name, (summary, _) in found.items()},
        trials=[trial.result for trial in trials if trial.result],
        plan=[
            _place(t) | {"budget_s": t.planned.budget_s, "folder": t.plan.folder} for t in trials
        ],
        gpus_per_trial=gpus,
        worst_case_gpu_hours=sum(budgets_h),
        out=config.out,
        dry_run=config.dry_run,
        stopped_by=stopped_by,
        table=[row for _, table in found.values() for row in table],
        expected_gpu_hours=expected_h,
        expected_hours=max(expected_h / at_once, min(max(longest_h), expected_h)) / gpus,
        assumes_official_pace=[name for name, rate in sorted(rates.items()) if rate.assumed],
        left_out=list(left_out),
        forecast=forecast,
        data=list(data),
        at_once=at_once,
    )
