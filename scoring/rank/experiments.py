"""A folder's trials as experiments: entrants against a baseline, under the same conditions."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from algoray.runner.errors import UsageError, unknown
from algoray.runner.records.conditions import Conditions
from algoray.scoring.objective import Objective, named_objective
from algoray.scoring.rank import fairness
from algoray.scoring.rank.code_versions import split_by_code
from algoray.scoring.rank.comparisons import Comparison, group_by_conditions
from algoray.scoring.rank.differences import (
    Difference,
    Sample,
    StepRatio,
    difference,
    steps_to_match,
)
from algoray.scoring.rank.group import split_frameworks
from algoray.scoring.rank.rows import Row, badness, ran_to_its_end, rows_of, step_cost_s
from algoray.scoring.read.reading import read_results, select
from algoray.scoring.read.trial import Trial
from algoray.scoring.wording import some

_USUAL_BASELINES = ("adamw", "nadamw", "torch.optim.AdamW", "optax.adamw")


@dataclass(frozen=True)
class Question:
    """What the user asks of a folder; None takes what the folder's own `compare` was given."""

    baseline: str | None = None
    group_by: str | None = None
    objective: str | None = None
    objective_mode: str | None = None
    objective_at: str | None = None
    submissions: Sequence[str] = ()
    workloads: Sequence[str] = ()


@dataclass(frozen=True)
class Verdict:
    """One entrant against the baseline. The ratios are the baseline's cost over the entrant's."""

    row: Row
    difference: Difference | None
    in_steps: StepRatio | None = None
    in_time: StepRatio | None = None


@dataclass(frozen=True)
class Experiment:
    name: str
    objective: Objective
    steps: int | None
    baseline: Row
    verdicts: list[Verdict]
    # Each way in which it is less fair than it could be.
    caveats: list[str]

    @property
    def rows(self) -> list[Row]:
        return [*(verdict.row for verdict in self.verdicts), self.baseline]

    @property
    def is_complete(self) -> bool:
        return all(row.is_complete for row in self.rows)


@dataclass(frozen=True)
class Findings:
    experiments: list[Experiment]
    notes: list[str] = field(default_factory=list)


def read_experiments(root: Path, question: Question) -> Findings:
    """Return an experiment for each set of conditions under which several entrants ran."""
    found = read_results(select(root, question.submissions, question.workloads), every_column=True)
    trials = [trial for trial in found.trials if trial.purpose != "superseded"]
    notes = [
        f"{entry.path} was left out: {entry.reason}." for entry in found.skipped if entry.suspect
    ]
    split_frameworks(trials, notes)
    notes += split_by_code(trials)
    for trial in trials:
        trial.conditions = _without_idle_limits(trial)
    recorded = next((trial.comparison for trial in trials if trial.comparison), None)
    if recorded and question.group_by is None:
        question = replace(question, group_by=recorded.group_by)
    if recorded and any(trial.submission == recorded.baseline for trial in trials):
        question = replace(question, baseline=question.baseline or recorded.baseline)
    experiments, alone = [], []
    for comparison in group_by_conditions(trials):
        if all(trial.purpose == "longer" for trial in comparison.trials):
            continue
        if experiment := _experiment(comparison, trials, question):
            experiments.append(experiment)
        elif comparison.begun:
            alone.append(comparison.name)
    if not experiments:
        raise UsageError(
            f"{root} has no two entrants that ran under the same conditions ({some(alone, 4)}). "
            "Run them with the same --step-hint and data, or give --group-by NAME to compare the "
            "values of one hyperparameter."
        )
    if alone:
        notes.append(f"No entrant has the baseline beside it on {some(alone, 4)}.")
    return Findings(sorted(experiments, key=lambda each: (len(each.name), each.name)), notes)


def _without_idle_limits(trial: Trial) -> Conditions:
    """Where the steps are fixed, the ruleset and the budget shape nothing that ran to its end."""
    length = trial.conditions.length
    if not (length.step_hint or length.max_steps):
        return trial.conditions
    return replace(trial.conditions, length=replace(length, ruleset=None, budget_s=None))


def _objective(comparison: Comparison, question: Question) -> Objective:
    target = next((trial.target for trial in comparison.trials if trial.target), None)
    if question.objective or not comparison.objective:
        if target is None:
            raise UsageError(f"No trial of {comparison.name} has begun. Carry on with --resume.")
        found = named_objective(question.objective, target, question.objective_mode, "last")
    else:
        found = comparison.objective
    curves = [trial.curve for trial in comparison.trials if trial.curve]
    if curves and not any(curve.recorded(found.column) for curve in curves):
        columns = [name for name in curves[0].table.columns if "/" in name]
        raise unknown(f"metric of {comparison.name}", found.column, columns)
    return replace(found, at=question.objective_at or found.at)


def _baseline(rows: Sequence[Row], asked: str | None, names: set[str]) -> Row | None:
    def named(name: str) -> Row | None:
        return next((row for row in rows if name in (row.name, row.submission, row.group)), None)

    if asked is None:
        return next(filter(None, map(named, _USUAL_BASELINES)), rows[0])
    if (found := named(asked)) is None and asked not in names:
        raise unknown("baseline", asked, [row.name for row in rows])
    return found


def _experiment(
    comparison: Comparison, everything: Sequence[Trial], question: Question
) -> Experiment | None:
    trials = [trial for trial in comparison.trials if trial.purpose != "longer"]
    if len({trial.submission for trial in trials}) < 2 and not question.group_by:
        return None
    objective = _objective(comparison, question)
    rows = rows_of(trials, objective, question.group_by)
    if len(rows) < 2:
        return None
    baseline = _baseline(rows, question.baseline, {trial.submission for trial in everything})
    if baseline is None:
        return None
    if not any(row.finals for row in rows) and all(row.is_complete for row in rows):
        raise UsageError(
            f"No trial of {comparison.name} ran to the end of its schedule, so their last values "
            "say nothing. Run them with --no-stop-at-target, or rank them with `algoray score`."
        )
    others = [row for row in rows if row is not baseline]
    verdicts = [_verdict(row, baseline, len(others), everything, objective) for row in others]
    verdicts.sort(key=lambda verdict: verdict.row.mean_badness)
    length = trials[0].conditions.length
    name = comparison.name
    if comparison.varied and all(trial.purpose for trial in trials):
        name = f"{comparison.workload} ({comparison.varied})"  # All else is alike in one `compare`.
    return Experiment(
        name=name,
        objective=objective,
        steps=length.max_steps or length.step_hint,
        baseline=baseline,
        verdicts=verdicts,
        caveats=fairness.caveats(rows, [v.difference for v in verdicts], length, objective),
    )


def _verdict(
    row: Row, baseline: Row, entrants: int, everything: Sequence[Trial], objective: Objective
) -> Verdict:
    if not (row.is_complete and baseline.is_complete):
        return Verdict(row, None)
    found = difference(row.sample, baseline.sample, entrants)
    if found is None or not found.is_shown:
        return Verdict(row, found)
    in_steps = _ratio_of_steps(row.sample, baseline, everything, objective)
    costs_s = [step_cost_s(each.finals) for each in (baseline, row)]
    clocks = {trial.conditions.clock.hardware for trial in (*row.finals, *baseline.finals)}
    if in_steps is None or not (costs_s[0] and costs_s[1]) or len(clocks) > 1:
        return Verdict(row, found, in_steps)
    return Verdict(row, found, in_steps, in_steps.times(costs_s[0] / costs_s[1]))


def _ratio_of_steps(
    entrant: Sample, baseline: Row, everything: Sequence[Trial], objective: Objective
) -> StepRatio | None:
    """Find where the baseline's trials of other lengths match the entrant, on the same seeds."""
    first = baseline.finals[0]
    if not (steps := first.conditions.length.step_hint) or first.conditions.length.max_steps:
        return None

    def same_but_length(trial: Trial) -> tuple[Any, ...]:
        conditions = trial.conditions
        length = replace(conditions.length, step_hint=None)
        return trial.submission, trial.setting, conditions.task, conditions.first_weights, length

    runs: dict[float, dict[Any, float]] = defaultdict(dict)
    for trial in everything:
        length = trial.conditions.length.step_hint
        if length and ran_to_its_end(trial) and same_but_length(trial) == same_but_length(first):
            runs[length / steps][trial.seed] = badness(trial, objective)
    seeds = [seed for seed in baseline.sample.by_seed if seed in entrant.by_seed]
    wanted = statistics.fmean(entrant.by_seed[s] for s in seeds) if seeds else entrant.mean
    seeds = seeds or list(baseline.sample.by_seed)
    by_length = {
        length: statistics.fmean(values[seed] for seed in seeds)
        for length, values in runs.items()
        if values.keys() >= set(seeds)
    }
    return steps_to_match(wanted, by_length)
