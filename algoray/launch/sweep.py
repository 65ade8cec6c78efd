"""One sweep from its options to its result, on whatever the options point to."""

import dataclasses
import functools
import hashlib
import os
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, TypeVar

from algoray.launch.run import LOG, check_here, known_nodes, launcher_for, to_install, trains_here
from algoray.runner.errors import UsageError, WorkerLostError
from algoray.runner.facts import OFFICIAL_GPUS
from algoray.runner.options.config import WAIT_S, build_config, read_options
from algoray.runner.options.hyperparameters import read_assignments
from algoray.runner.system import storage
from algoray.runner.wording import counted
from algoray.trials import varied
from algoray.trials.driver import interrupts
from algoray.trials.driver.console import live_display
from algoray.trials.driver.layout import Node, choose_layout, lay_out, side_by_side
from algoray.trials.driver.monitor import Launcher
from algoray.trials.driver.planning import find_submission, resolve_options
from algoray.trials.messages import Layout
from algoray.trials.plan import Plan, SubmissionSource
from algoray.trials.sweep.config import SweepConfig
from algoray.trials.sweep.console import QuietSweep, SweepConsole
from algoray.trials.sweep.folders import WorkloadFolders, was_swept
from algoray.trials.sweep.hour_limit import HourLimit, LeftOut
from algoray.trials.sweep.needed_data import NeededData, needed_data
from algoray.trials.sweep.objective import Objective
from algoray.trials.sweep.planning import SweepPlan, plan_sweep
from algoray.trials.sweep.rehearsal import plan_hours
from algoray.trials.sweep.scheduler import Search, SweepScheduler
from algoray.trials.sweep.summary import SweepResult, summarise
from algoray.trials.sweep.trial import Relay, SweepTrial, run_sweep_trial

_COUNT_NODES_EVERY_S = 2.0
Config = TypeVar("Config", bound=SweepConfig)
# The name of some trials in the tables, to their sweep and workload.
_Groups = Mapping[str, tuple[SweepPlan, str]]


def configure(
    given: Mapping[str, Any], file: str | os.PathLike[str] | None, model: type[Config]
) -> list[Config]:
    """Return a configuration for each submission and optimizer that is named."""
    kinds, stored = ("submission", "optimizer"), read_options(file, model)
    source = given if any(kind in given for kind in kinds) else stored
    named = [(kind, each) for kind in kinds for each in _listed(source.get(kind))]
    fixed = read_assignments(stored.get("set")) | read_assignments(given.get("set"))
    shared = {k: v for k, v in {**stored, **given, "set": fixed}.items() if k not in kinds}
    return [build_config(model, {**shared, kind: each}) for kind, each in named] or [
        build_config(model, shared)
    ]


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def resolved_submissions(configs: Sequence[Config]) -> list[tuple[Config, SubmissionSource, bool]]:
    """Return each one's resolved options, its submission, and whether this machine will train."""
    submissions = [find_submission(config) for config in configs]
    local = trains_here(configs[0]) and not configs[0].dry_run
    # A built-in algorithm runs in either framework, and takes that of the others.
    own = [
        resolve_options(c, e, local=local).framework
        for c, e in zip(configs, submissions, strict=True)
        if e.bundle or e.optimizer
    ]
    alike: dict[str, Any] = {"framework": own[0]} if own else {}
    found = [
        (resolve_options(config.changed(**alike), submission, local=local), submission, local)
        for config, submission in zip(configs, submissions, strict=True)
    ]
    names = [config.name or submission.name for config, submission, _ in found]
    if len(set(names)) < len(names):
        raise UsageError(
            f"Two submissions would share a folder: {', '.join(names)}. "
            "Leave --name out, rename one, or sweep them one at a time."
        )
    return found


def packages_of(sweeps: Sequence[SweepPlan]) -> list[str]:
    own = (each for each in sweeps if each.submission.bundle)
    return [line for each in own for line in to_install(each.config, each.submission)]


def run_sweep(configs: Sequence[SweepConfig], *, quiet: bool = False) -> SweepResult:
    began = time.monotonic()
    sweeps = [plan_sweep(c, each, local=local) for c, each, local in resolved_submissions(configs)]
    config, search = sweeps[0].config, _search(sweeps[0].config)
    groups = {
        f"{d.name}/{w}" if len(sweeps) > 1 else w: (d, w) for d in sweeps for w in d.workloads
    }
    data = needed_data(config, sweeps[0].workloads, visible=_sees_data(config))
    if config.dry_run:
        return _dry_run(config, groups, data)
    # With all the hours that it needs, a sweep is after a whole score, and refuses to lack data.
    unprepared = {w: d for w, d in data.items() if config.max_gpu_hours and d.prepared is False}
    if len(unprepared) == len(sweeps[0].workloads):
        raise _nothing_prepared(config, groups, unprepared)
    with ExitStack() as stack:
        # Submissions get one seed, so that they are compared on the same weights and batches.
        leading: dict[str, WorkloadFolders] = {}
        opened = {}
        # One that joins a resumed sweep takes the seed of those that are there already.
        for name in sorted(groups, key=lambda name: not was_swept(*groups[name])):
            each, workload = groups[name]
            if workload in unprepared:
                each = dataclasses.replace(each, local=False)  # Nor are its packages needed yet.
            opened[name] = WorkloadFolders(each, workload, stack, name, leading.get(workload))
            leading.setdefault(workload, opened[name])
            if workload in unprepared and opened[name].replaces:
                raise UsageError(
                    f"--overwrite would remove the trials of {name}, which cannot be run again, "
                    f"since its data is not prepared in {config.data_dir}. Prepare it, give "
                    "--data-dir, or leave that workload out."
                )
        folders = [opened[name] for name in groups]
        trials = [trial for workload in folders for trial in workload.trials]
        gpus, at_once = likely_hardware(config)
        if firsts := _first_plans(folders, unprepared):
            for plan in firsts:
                Objective.of(config, plan)
                check_here(plan)
            log = folders[0].store.path / LOG
            launcher = stack.enter_context(launcher_for(config, packages_of(sweeps), log))
            scheduler = _run(sweeps, folders, launcher, began, quiet, search, None, unprepared)
            stopped_by, limit = scheduler.stopped_by, scheduler.limit
        else:
            stopped_by = None
            limit = (
                HourLimit(config, trials, gpus, unprepared).with_results() if unprepared else None
            )
    left_out = limit.left_out() if limit and stopped_by != "--time-limit" else []
    if left_out and not stopped_by:
        stopped_by = "--max-gpu-hours" if any(not each.data for each in left_out) else "data"
    return summarise(config, trials, gpus, at_once, stopped_by, left_out=left_out)


def _sees_data(config: SweepConfig) -> bool:
    """Say whether it matters which data is prepared, and can be told from here."""
    wanted = config.dry_run or config.max_gpu_hours is not None
    return wanted and (trains_here(config) or storage.is_remote(config.data_dir or ""))


def _unbegun(name: str, sweep: SweepPlan, workload: str) -> list[SweepTrial]:
    plans = dataclasses.replace(sweep, local=False).plans(workload)
    return [SweepTrial(plan, group=varied.group_name(name, plan)) for plan in plans]


def _dry_run(config: SweepConfig, groups: _Groups, data: Mapping[str, NeededData]) -> SweepResult:
    gpus, at_once = likely_hardware(config)
    trials, held_s = [], 0.0
    for name, (each, workload) in groups.items():
        if config.max_gpu_hours and config.resume and was_swept(each, workload):
            with ExitStack() as stack:
                folders = WorkloadFolders(each, workload, stack, name)
            trials += folders.trials
            held_s += folders.device_time.held_s
        else:
            trials += _unbegun(name, each, workload)
    left_out: list[LeftOut] = []
    forecast, wanted = None, trials
    if config.max_gpu_hours:
        limit = HourLimit(config, trials, gpus).with_results()
        limit.hold(held_s)
        forecast, left_out = plan_hours(limit.chooser, trials)
        likely = {each.workload for each in forecast.trials}
        wanted = [trial for trial in trials if trial.group in likely]
    needed = dict.fromkeys(data[trial.workload] for trial in wanted if trial.workload in data)
    return summarise(
        config, trials, gpus, at_once, left_out=left_out, forecast=forecast, data=list(needed)
    )


def _nothing_prepared(
    config: SweepConfig, groups: _Groups, unprepared: Mapping[str, NeededData]
) -> UsageError:
    trials = [trial for name, group in groups.items() for trial in _unbegun(name, *group)]
    left_out = HourLimit(config, trials, likely_hardware(config)[0], unprepared).left_out()
    return UsageError(
        f"No workload's data is prepared in {config.data_dir}. Prepare some, or give --data-dir; "
        "--dry-run shows which fit into the hours." + "".join(f"\n  {each}" for each in left_out)
    )


def _first_plans(folders: Sequence[WorkloadFolders], unprepared: Collection[str]) -> list[Plan]:
    """Return a plan for each group that has trials left, and the data for them."""
    left = (trial for workload in folders for trial in workload.trials if not trial.result)
    return list({t.group: t.plan for t in left if t.workload not in unprepared}.values())


def run_trials(
    sweeps: Sequence[SweepPlan],
    folders: Sequence[WorkloadFolders],
    launcher: Launcher,
    began: float,
    *,
    quiet: bool,
    plan_more: Callable[[], None] | None = None,
) -> str | None:
    """Run the trials that are left, and return the option that stopped them early, if one did."""
    return _run(sweeps, folders, launcher, began, quiet, None, plan_more, {}).stopped_by


def _run(
    sweeps: Sequence[SweepPlan],
    folders: Sequence[WorkloadFolders],
    launcher: Launcher,
    began: float,
    quiet: bool,
    search: Search | None,
    plan_more: Callable[[], None] | None,
    unprepared: Mapping[str, NeededData],
) -> SweepScheduler:
    config, trials = sweeps[0].config, [trial for each in folders for trial in each.trials]
    left = sum(not trial.result and trial.workload not in unprepared for trial in trials)
    layout, at_once = _share_out(config, _first_plans(folders, unprepared), launcher, left)
    devices, limit, what = layout.devices * layout.gpu_share, None, "Sweeping"
    if plan_more:
        what = "Starting with"
    elif config.max_gpu_hours:
        limit, what = HourLimit(config, trials, devices, unprepared), "Choosing among"
    with ExitStack() as stack:
        view = QuietSweep() if quiet else SweepConsole(stack.enter_context(live_display()))
        view.say(f"{what} {counted(left, 'trial')}, up to {at_once} at once, each on {layout}.")
        signals = stack.enter_context(interrupts.caught())

        @functools.lru_cache(1)
        def room(_: float) -> int:
            return _room(config, layout, launcher.nodes(config))

        scheduler = SweepScheduler(
            config,
            folders,
            launcher.mailbox,
            signals,
            view,
            lambda: room(time.monotonic() // _COUNT_NODES_EVERY_S),
            devices,
            began,
            search,
            plan_more,
            limit,
        )
        for each in limit.left_out() if limit and unprepared else ():
            if each.data:
                view.say(f"Leaving out {each}")
        if config.in_process:
            _run_in_turn(scheduler, launcher, layout)
        elif not scheduler.finished:
            from algoray.cluster.tuning import tune_all

            # No other sweep under this root has the name at the same time.
            digest = hashlib.sha256(f"{[(d.name, d.workloads) for d in sweeps]}".encode())
            name = f"{sweeps[0].name}-{config.framework}-{digest.hexdigest()[:8]}"
            tune_all(scheduler, name, layout, packages_of(sweeps))
    way_on = _way_on(config, folders)
    if signals.number:
        raise interrupts.Interrupted(signals.number, f"Stopped. {way_on}")
    if scheduler.mistake:
        raise scheduler.mistake
    if scheduler.stopped_by == "nodes":
        raise WorkerLostError(
            f"No trial could get {layout} within {config.wait_for_nodes or WAIT_S:g} s "
            f"(--wait-for-nodes). Free or add nodes. {way_on}"
        )
    has_failed = any(trial.state == "failed" for trial in scheduler.trials)
    if any(each.replaces for each in folders) and not has_failed:
        raise UsageError(f"{scheduler.stopped_by or '--max-gpu-hours'} is too low. {way_on}")
    return scheduler


def _way_on(config: SweepConfig, folders: Sequence[WorkloadFolders]) -> str:
    if kept := dict.fromkeys(each.name for each in folders if each.replaces):
        return (
            f"No new trial of {', '.join(kept)} has taken a step, so the earlier trials are still "
            "there. To replace them, give --overwrite again."
        )
    if config.keep_checkpoints:
        return "Carry on with --resume."
    return "--resume keeps the finished trials, and starts the others again from step 0."


def _search(config: SweepConfig) -> Search | None:
    if not (config.search or config.scheduler):
        return None
    from algoray.cluster import search

    search.check(config.search, config.scheduler)
    return search.Searchers(config) if config.search else None


def likely_hardware(config: SweepConfig) -> tuple[float, int]:
    """Return a trial's GPUs and the trials at once: here, else on one machine like the official."""
    on_gpus = config.changed(device="gpu", accelerator=None)
    here = [node for node in known_nodes(config) or () if node.gpus]
    layout = choose_layout(on_gpus, here or [Node(1, OFFICIAL_GPUS)] * 64, check=False)
    at_once = _room(config, layout, here) if here else config.max_concurrent or 1
    return layout.devices * layout.gpu_share, at_once


def _room(config: SweepConfig, layout: Layout, nodes: Sequence[Node]) -> int:
    room = 1 if config.in_process else max(side_by_side(layout, nodes), 1)
    return min(room, config.max_concurrent or room)


def _share_out(
    config: SweepConfig, plans: Sequence[Plan], launcher: Launcher, left: int
) -> tuple[Layout, int]:
    """Return each trial's layout, and how many run at once at first."""
    nodes = launcher.nodes(config)
    (layout,) = {lay_out(plan, nodes) for plan in plans}
    at_once = min(_room(config, layout, nodes), left)
    return dataclasses.replace(layout, threads=max(layout.threads // at_once, 1)), at_once


def _run_in_turn(scheduler: SweepScheduler, launcher: Launcher, layout: Layout) -> None:
    while trial := scheduler.next_trial():
        relay = Relay(launcher.mailbox, scheduler.name, trial.key, lambda _: scheduler.tick())
        relay.tell(run_sweep_trial(trial.plan, launcher, layout, relay))
        scheduler.tick()
