"""One comparison from its options to its trials, on whatever the options point to."""

import functools
import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from algoray.algorithms import registry as algorithms
from algoray.launch.run import LOG, check_here, launcher_for
from algoray.launch.sweep import (
    configure,
    likely_hardware,
    packages_of,
    resolved_submissions,
    run_trials,
)
from algoray.runner.errors import UsageError
from algoray.runner.options.config import build_config, read_options
from algoray.runner.system import storage
from algoray.scoring.api import Comparison, PathLike, analyse
from algoray.scoring.rank.experiments import Findings, Question
from algoray.trials import varied
from algoray.trials.driver.console import Quiet
from algoray.trials.driver.layout import lay_out
from algoray.trials.driver.monitor import Launcher
from algoray.trials.plan import Plan, has_official_pace
from algoray.trials.run import run_job
from algoray.trials.sweep import comparing, costs, entrants
from algoray.trials.sweep.compared_folders import TUNING_STUDY, ComparedFolders, ComparedPlan
from algoray.trials.sweep.comparing import ComparisonPlanner, Lane
from algoray.trials.sweep.entrants import CompareConfig, Entry
from algoray.trials.sweep.folders import was_swept
from algoray.trials.sweep.objective import Objective
from algoray.trials.sweep.planning import expand_workloads
from algoray.trials.worker.own_rate import own_rate
from algoray.workloads.registry import find_facts

# Times come from the cost of a step between evaluations, which no compilation is part of.
_IMPLIED = {"ruleset": "external", "stop_at_target": False, "time_scale": "off"}
_UNLESS_GIVEN = {"compile_cache": True}

_ABOUT_A_FOLDER = ("baseline", "group_by", "objective", "objective_at", "objective_mode")

_Entries = dict[tuple[str, str], list[Entry]]


def compare_given(
    given: Mapping[str, Any], file: PathLike | None, pdf: PathLike | None, *, quiet: bool
) -> Comparison:
    """Run the comparison that the options describe, or analyse the folder that they name."""
    given = read_options(file, CompareConfig) | dict(given)
    if (root := _folder_in(given)) is not None:
        return analyse(root, _question_about_folder(given), pdf)
    began, sweeps = time.monotonic(), _plan_entrants(given)
    config = sweeps[-1].config
    assert isinstance(config, CompareConfig), "the plans were made from one"
    entries = _entries(sweeps, config)
    if config.dry_run:
        return Comparison(Findings([]), **_dry_run(sweeps, config, entries))
    failed, stopped_by = _run(sweeps, config, entries, began, quiet)
    names = [sweep.name for sweep in sweeps]
    workloads = [find_facts(workload).name for workload in sweeps[0].workloads]
    ending = {"out": config.out, "failed": failed, "stopped_by": stopped_by}
    try:
        return analyse(config.out, Question(submissions=names, workloads=workloads), pdf, **ending)
    except UsageError:
        if not (failed or stopped_by):
            raise
        return Comparison(Findings([]), **ending)


def _folder_in(given: Mapping[str, Any]) -> str | None:
    named: Any = given.get("workloads") or []
    named = [named] if isinstance(named, str | os.PathLike) else named
    if len(named) != 1 or given.keys() & {"optimizer", "submission"}:
        return None
    location = os.fspath(named[0])
    return location if storage.is_remote(location) or Path(location).expanduser().is_dir() else None


def _question_about_folder(given: Mapping[str, Any]) -> Question:
    asked = {name: value for name, value in given.items() if name != "workloads"}
    if others := sorted(asked.keys() - set(_ABOUT_A_FOLDER)):
        raise UsageError(
            f"--{others[0].replace('_', '-')} is for trials that are to run, and a folder's trials "
            "are only analysed. Leave it out, or name a workload and --optimizer."
        )
    config = build_config(CompareConfig, dict(given) | {"workloads": ()})
    return Question(**{name: getattr(config, name) for name in asked})


def _plan_entrants(given: Mapping[str, Any]) -> list[ComparedPlan]:
    """Return a plan for each entrant, with the baseline's last."""
    if refused := [name for name in entrants.NOT_FOR_COMPARE if name in given]:
        raise UsageError(
            f"compare does not take --{refused[0].replace('_', '-')}: it runs every trial to the "
            "end of a schedule whose length --step-hint sets. Leave it out, or use `algoray sweep`."
        )
    if given.get("eval_splits") == "none":
        raise UsageError("--eval-splits none would leave nothing to compare. Leave it out.")
    shared = _UNLESS_GIVEN | dict(given) | _IMPLIED
    named = (
        configure(shared, None, CompareConfig) if given.keys() & {"submission", "optimizer"} else []
    )
    alone = {name: value for name, value in shared.items() if name != "optimizer"}
    baseline = given.get("baseline", CompareConfig.model_fields["baseline"].default)
    (last,) = configure(alone | {"submission": baseline}, None, CompareConfig)
    configs = [*(config for config in named if config.submission != last.submission), last]
    if len(configs) < 2 and not last.group_by:
        raise UsageError(
            f"There is nothing to compare with {baseline}. Give --optimizer or --submission, or "
            "name a folder of results."
        )
    resolved = resolved_submissions(configs)
    workloads, name = expand_workloads(last.workloads), resolved[-1][1].name
    return [
        ComparedPlan(
            config, submission, workloads, last.seeds + 1, 1, None, local, name, last.group_by
        )
        for config, submission, local in resolved
    ]


def _entries(sweeps: Sequence[ComparedPlan], config: CompareConfig) -> _Entries:
    spaces = entrants.spaces_of(config.search_space, sweeps)
    found: _Entries = {}
    for workload in sweeps[0].workloads:
        names = varied.condition_names(find_facts(workload, config.size))
        points = entrants.condition_points(spaces.values(), names, config.set)
        group_by = None if config.group_by in names else config.group_by
        for sweep in sweeps:
            found[sweep.name, workload] = [
                entry
                for conditions in points
                for entry in entrants.entries_of(
                    spaces[sweep.name], conditions, group_by, config.set
                )
            ]
        rows = sum(len(found[sweep.name, workload]) for sweep in sweeps) // len(points)
        if config.group_by and rows == len(sweeps):
            raise UsageError(
                f"--group-by {config.group_by} would make no rows: a search space must list "
                "several of its values, and a batch size or a model's size gets comparisons "
                "of its own."
            )
    return found


def _first_plan(sweep: ComparedPlan, workload: str, entry: Entry) -> Plan:
    """Return the plan of the entry's starting point; making it checks that point."""
    for point in (entry.start | part for axis in entry.axes for part in axis.values):
        sweep.plan_of(sweep.config_of(workload, (TUNING_STUDY, 1), point, 0))
    return sweep.plan_of(sweep.config_of(workload, (TUNING_STUDY, 1), entry.start, 0))


def _dry_run(
    sweeps: Sequence[ComparedPlan], config: CompareConfig, entries: _Entries
) -> dict[str, Any]:
    """Return the fewest and the most trials that it can take, and their GPU hours."""
    most = entrants.most_trials(config.trials, [e for own in entries.values() for e in own])
    searches = [entry.search(1.0) for own in entries.values() for entry in own]
    least = min(max(len(search.needed([])) for search in searches), most)
    longer = comparing.FIRST_LENGTH + comparing.LONGEST_LENGTH + comparing.SHORTER_LENGTH
    gpus, _ = likely_hardware(config)
    has_pace = all(has_official_pace(config, find_facts(name)) for name in sweeps[0].workloads)
    trials, hours = [0, 0], [0.0, 0.0]
    for sweep in sweeps:
        for workload in sweep.workloads:
            for entry in entries[sweep.name, workload]:
                is_baseline = sweep is sweeps[-1]
                each_h = costs.examples_s(_first_plan(sweep, workload, entry)) * gpus / 3600
                trials[0] += least + config.seeds
                trials[1] += most + config.seeds * (4 if is_baseline else 1)
                hours[0] += each_h * (least + config.seeds)
                hours[1] += each_h * (most + config.seeds * (1 + longer if is_baseline else 1))
    return {
        "dry_run": True,
        "entrants": [sweep.name for sweep in sweeps],
        "workloads": list(sweeps[0].workloads),
        "tuning_trials": [least, most],
        "seeds": config.seeds,
        "trials": trials,
        "gpus_per_trial": gpus,
        "gpu_hours": hours if has_pace else None,
    }


def _run(
    sweeps: Sequence[ComparedPlan],
    config: CompareConfig,
    entries: _Entries,
    began: float,
    quiet: bool,
) -> tuple[list[str], str | None]:
    """Return the folders of the trials that failed, and the option that stopped it, if one did."""
    workloads = sweeps[0].workloads
    firsts = {
        (sweep.name, workload): [
            _first_plan(sweep, workload, e) for e in entries[sweep.name, workload]
        ]
        for sweep in sweeps
        for workload in workloads
    }
    plans = [plan for own in firsts.values() for plan in own]
    for plan in plans:
        Objective.of(config, plan)
        check_here(plan)
    with ExitStack() as stack:
        folders = _open_folders(sweeps, stack)

        @functools.cache
        def launcher() -> Launcher:
            log = folders[0].store.path / LOG
            return stack.enter_context(launcher_for(config, packages_of(sweeps), log))

        lanes = []
        for own in folders:
            key = own.name, own.workload
            for entry, plan in zip(entries[key], firsts[key], strict=True):
                rate = _own_rate(entry, plan, own, launcher) if entry.needs_own_rate else None
                shared = varied.condition_names(plan.facts)
                conditions = {n: v for n, v in entry.identity.items() if n in shared}
                objective = Objective.of(config, plan)
                lanes.append(Lane(own, entry.search(rate), objective, conditions))
        most = entrants.most_trials(config.trials, [e for own in entries.values() for e in own])
        planner = ComparisonPlanner(lanes, sweeps[-1].name, config.seeds, most)
        planner.plan()
        stopped_by = None
        if any(trial.result is None for own in folders for trial in own.trials):
            stopped_by = run_trials(
                sweeps, folders, launcher(), began, quiet=quiet, plan_more=planner.plan
            )
    ended = (trial for own in folders for trial in own.trials)
    return [trial.plan.folder for trial in ended if trial.state == "failed"], stopped_by


def _open_folders(sweeps: Sequence[ComparedPlan], stack: ExitStack) -> list[ComparedFolders]:
    """Hold every entrant's folders; one that joins a resumed comparison takes the others' seed."""
    opened: dict[tuple[str, str], ComparedFolders] = {}
    for workload in sweeps[0].workloads:
        leader = None
        for sweep in sorted(sweeps, key=lambda sweep: not was_swept(sweep, workload)):
            group = f"{sweep.name} on {workload}"
            opened[sweep.name, workload] = own = ComparedFolders(
                sweep, workload, stack, group, leader
            )
            leader = leader or own
            if own.seed != leader.seed:
                raise UsageError(
                    f"The trials of {own.name} and {leader.name} have different seeds, so they "
                    "cannot be paired. Give another --out, or start again with --overwrite."
                )
    return [opened[sweep.name, workload] for workload in sweeps[0].workloads for sweep in sweeps]


def _own_rate(
    entry: Entry, plan: Plan, folders: ComparedFolders, launcher: Callable[[], Launcher]
) -> float | None:
    """Return the rate at the middle of the entrant's grid."""
    for trial in folders.trials:
        point = trial.plan.config.hparams or {}
        is_own = trial.planned.study == TUNING_STUDY and entry.identity.items() <= point.items()
        if is_own and isinstance(rate := point.get(entrants.RATE), float):
            return rate  # The grid must stay where it began.
    submission = plan.submission
    if submission.uses_our_step and algorithms.is_built_in(submission.name):
        return float(algorithms.find_algorithm(submission.name).default[entrants.RATE])
    layout = lay_out(plan, launcher().nodes(plan.config))
    return run_job(functools.partial(own_rate, plan), launcher(), layout, plan.config, Quiet())
