"""The one reader of a results folder, behind every command that looks at results."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import pydantic

from algoray.runner.errors import unknown
from algoray.runner.records.conditions import ClockKind, Conditions, Standing, Task
from algoray.scoring.objective import Objective
from algoray.scoring.read import records
from algoray.scoring.read.csv_files import column_name, read_tables
from algoray.scoring.read.errors import UnreadableError
from algoray.scoring.read.json_files import read_object
from algoray.scoring.read.layout import Listing, Place, Skipped, list_results, nothing_found
from algoray.scoring.read.measurements import CURVE_COLUMNS, metric_column
from algoray.scoring.read.trial import ComparisonRecord, Trial
from algoray.scoring.versions import base_of, target_of

_MOST_TRIALS = 10_000


@dataclass
class Found:
    """A folder's trials, those that a sweep has yet to start included.

    `search_spaces` holds, for each submission's folder that was swept, the space as it was stored.
    """

    root: Path
    trials: list[Trial]
    skipped: list[Skipped]
    search_spaces: dict[str, dict[str, Any]]


class _SweepRecord(pydantic.BaseModel):
    studies: int
    trials: int
    space: dict[str, Any] | None = pydantic.Field(None, alias="search space")
    budget_s: float | None = None
    time_scale: float | None = None
    objective: Objective | None = None
    # As far as they are known before a trial has opened its data.
    conditions: Conditions | None = None
    comparison: ComparisonRecord | None = None


def select(
    root: Path,
    submissions: Collection[str] = (),
    workloads: Collection[str] = (),
    *,
    variants: bool = False,
) -> Listing:
    """List the named submissions and workloads, or all; with `variants`, theirs come too."""
    listing = list_results(root.expanduser())
    places = [*listing.trials, *listing.sweeps]
    for kind, names in (("submission", submissions), ("workload", workloads)):
        present = {getattr(place, kind) for place in places}
        for name in names if places else ():
            # A workload of the benchmark that nobody ran counts as a miss.
            if name not in present and not (variants and kind == "workload" and target_of(name)):
                raise unknown(kind, name, present)

    def wanted(place: Place) -> bool:
        if submissions and place.submission not in submissions:
            return False
        if not workloads or place.workload in workloads:
            return True
        return variants and base_of(place.workload) in workloads

    listing.trials = list(filter(wanted, listing.trials))
    listing.sweeps = list(filter(wanted, listing.sweeps))
    return listing


def read_results(listing: Listing, *, every_column: bool = False) -> Found:
    """Read the listed trials; a folder without one is an error."""
    skipped = list(listing.skipped)
    opened = [found for place in listing.trials if (found := records.open_trial(place, skipped))]
    planned, spaces = _read_sweeps(listing.sweeps, [each.trial for each in opened], skipped)
    for each in opened if planned else ():
        if plan := planned.pop(each.trial.folder, None):
            each.trial.swept, each.trial.objective = True, plan.objective
    share_conditions([*(each.trial for each in opened), *planned.values()])
    columns = None if every_column else _columns([each.trial for each in opened])
    tables = read_tables((each.evaluations for each in opened if each.evaluations), columns)
    trials = []
    for each in opened:
        try:
            records.complete(each.trial, tables[each.evaluations] if each.evaluations else None)
            trials.append(each.trial)
        except UnreadableError as error:
            skipped.append(Skipped(each.evaluations or each.trial.folder, str(error), True))
    trials += planned.values()
    if not trials:
        raise nothing_found(listing.root, skipped)
    return Found(listing.root, trials, skipped, spaces)


def _columns(trials: list[Trial]) -> set[str]:
    metrics = {trial.target.metric for trial in trials if trial.target}
    objectives = {trial.objective.column for trial in trials if trial.objective}
    return {*CURVE_COLUMNS, *map(metric_column, metrics), *map(column_name, objectives)}


def _read_sweeps(
    sweeps: list[Place], trials: list[Trial], skipped: list[Skipped]
) -> tuple[dict[Path, Trial], dict[str, dict[str, Any]]]:
    """Return the trials that sweeps have planned, by their folders, and the search spaces."""
    planned: dict[Path, Trial] = {}
    spaces = {}
    for sweep in sweeps:
        try:
            record = _SweepRecord.model_validate(read_object(sweep.folder))
            waiting = list(_planned(sweep, record))
            planned |= {trial.folder: trial for trial in waiting}
            for trial in (*trials, *waiting) if record.comparison else ():
                _take_purpose(trial, sweep, record)
            if record.space:
                spaces[sweep.submission] = record.space
        except (UnreadableError, TypeError, ValueError) as error:
            problem = " ".join(str(error).split()[:16])
            reason = f"it does not say which trials are still to run ({problem})"
            skipped.append(Skipped(sweep.folder, reason, suspect=True))
    return planned, spaces


def _take_purpose(trial: Trial, sweep: Place, record: _SweepRecord) -> None:
    """Tell a trial of `algoray compare` what it is for."""
    workload, comparison = sweep.folder.parents[1], record.comparison
    if trial.folder.parent.name != workload.name or trial.folder.parents[2] != workload.parents[1]:
        return
    assert comparison, "only a comparison's record has purposes"
    trial.swept, trial.objective, trial.comparison = True, record.objective, comparison
    trial.purpose = "superseded"
    for purpose in ("tuning", "final", "longer"):
        places = {(f"study_{study}", f"trial_{n}") for study, n in getattr(comparison, purpose)}
        if (trial.study, trial.folder.name) in places:
            trial.purpose = purpose


def _planned(sweep: Place, record: _SweepRecord) -> Iterator[Trial]:
    """Yield every trial of a sweep as a waiting one."""
    trials = record.trials
    # A list is drawn from without replacement, so a short one gives short studies.
    if record.space and "points" in record.space:
        trials = min(trials, len(record.space["points"]))
    if record.studies * trials > _MOST_TRIALS:
        raise ValueError(f"it plans more than {_MOST_TRIALS:,} trials")
    conditions = record.conditions or Conditions(
        Task(sweep.workload, target_of(sweep.workload)),
        clock=ClockKind("given" if record.time_scale else "raw", record.time_scale),
    )
    workload = sweep.folder.parents[1]
    places = list(itertools.product(range(record.studies), range(1, trials + 1)))
    if record.comparison:
        # A waiting trial's conditions are known only where all have the same.
        places = [(0, 1), *record.comparison.final]
    for study, number in places:
        folder = workload.parents[1] / f"study_{study}" / workload.name / f"trial_{number}"
        yield Trial(
            **vars(Place.of(sweep.submission, f"study_{study}", folder)),
            conditions=conditions,
            status="waiting",
            standing=Standing.UNFINISHED,
            opened=False,
            budget_s=record.budget_s,
            swept=True,
            objective=record.objective,
        )


def share_conditions(trials: list[Trial]) -> None:
    """Let each trial that never opened its data take what its siblings found there."""
    families = defaultdict(list)
    for trial in (trial for trial in trials if trial.status):
        families[trial.submission, trial.workload, trial.framework].append(trial)
    for family in families.values():
        known = [trial for trial in family if trial.opened and trial.ruleset]
        known = known or [trial for trial in family if trial.ruleset and trial.target]
        known = list({(t.conditions, t.swept, t.batch_size): t for t in known}.values())
        for trial in family:
            if trial.opened and trial.ruleset and trial.batch_size:
                continue
            siblings = [other for other in known if _may_be_alike(trial, other)]
            siblings = [other for other in siblings if other.swept == trial.swept] or siblings
            if siblings:
                _take_from(trial, siblings)


def _may_be_alike(trial: Trial, other: Trial) -> bool:
    """Say whether the other's options are those that this trial is known to have."""
    if not trial.ruleset:
        return True

    def asked(conditions: Conditions) -> tuple[object, ...]:
        task, warm = conditions.task, conditions.first_weights is not None
        return task.size, task.faults, task.data == "synthetic", conditions.length, warm

    recorded = trial.record is None or trial.record.target
    same_target = not recorded or trial.target == other.target
    return same_target and asked(trial.conditions) == asked(other.conditions)


def _take_from(trial: Trial, siblings: list[Trial]) -> None:
    if not (trial.opened and trial.ruleset):
        usual = siblings[-1].conditions
        # A trial that took steps did so on its own clock.
        has_clock = trial.record is not None and trial.ruleset
        trial.conditions = replace(usual, clock=trial.conditions.clock) if has_clock else usual
        trial.budget_s = trial.budget_s or siblings[0].budget_s
    sizes = {other.batch_size for other in siblings if other.batch_size}
    if not trial.batch_size and len(sizes) == 1:
        trial.batch_size = sizes.pop()
