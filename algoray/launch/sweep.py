"""One sweep from its options to its result, on whatever the options point to."""

import dataclasses
import functools
import hashlib
import os
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

from algoray.launch.run import LOG, check_here, known_nodes, launcher_for, to_install, trains_here
from algoray.runner.errors import UsageError, WorkerLostError
from algoray.runner.facts import OFFICIAL_GPUS
from algoray.runner.options.config import WAIT_S, build_config, read_options
from algoray.runner.options.hyperparameters import read_assignments
from algoray.runner.wording import counted
from algoray.trials.driver import interrupts
from algoray.trials.driver.console import live_display
from algoray.trials.driver.layout import Node, choose_layout, lay_out, side_by_side
from algoray.trials.driver.monitor import Launcher
from algoray.trials.driver.planning import find_submission, resolve_options
from algoray.trials.messages import Layout
from algoray.trials.plan import Plan
from algoray.trials.sweep.config import SweepConfig
from algoray.trials.sweep.console import QuietSweep, SweepConsole
from algoray.trials.sweep.folders import WorkloadFolders, was_swept
from algoray.trials.sweep.objective import Objective
from algoray.trials.sweep.planning import SweepPlan, plan_sweep
from algoray.trials.sweep.scheduler import Search, SweepScheduler
from algoray.trials.sweep.summary import SweepResult, summarise
from algoray.trials.sweep.trial import Relay, SweepTrial, run_sweep_trial

_COUNT_NODES_EVERY_S = 2.0


def configure(given: Mapping[str, Any], file: str | os.PathLike[str] | None) -> list[SweepConfig]:
    """Return a configuration for each submission and optimizer that is named."""
    kinds, stored = ("submission", "optimizer"), read_options(file, SweepConfig)
    source = given if any(kind in given for kind in kinds) else stored
    named = [(kind, each) for kind in kinds for each in _listed(source.get(kind))]
    fixed = read_assignments(stored.get("set")) | read_assignments(given.get("set"))
    shared = {k: v for k, v in {**stored, **given, "set": fixed}.items() if k not in kinds}
    return [build_config(SweepConfig, {**shared, kind: each}) for kind, each in named] or [
        build_config(SweepConfig, shared)
    ]


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


def _plan_sweeps(configs: Sequence[SweepConfig]) -> list[SweepPlan]:
    submissions = [find_submission(config) for config in configs]
    local = trains_here(configs[0]) and not configs[0].dry_run
    # A built-in algorithm runs in either framework, and takes that of the others.
    own = [
        resolve_options(c, e, local=local).framework
        for c, e in zip(configs, submissions, strict=True)
        if e.bundle or e.optimizer
    ]
    alike: dict[str, Any] = {"framework": own[0]} if own else {}
    sweeps = [
        plan_sweep(
            resolve_options(config.changed(**alike), submission, local=local),
            submission,
            local=local,
        )
        for config, submission in zip(configs, submissions, strict=True)
    ]
    if len({each.name for each in sweeps}) < len(sweeps):
        raise UsageError(
            f"Two submissions would share a folder: {', '.join(each.name for each in sweeps)}. "
            "Leave --name out, rename one, or sweep them one at a time."
        )
    return sweeps


def run_sweep(configs: Sequence[SweepConfig], *, quiet: bool = False) -> SweepResult:
    began, sweeps = time.monotonic(), _plan_sweeps(configs)
    config, search = sweeps[0].config, _search(sweeps[0].config)
    groups = {
        f"{d.name}/{w}" if len(sweeps) > 1 else w: (d, w) for d in sweeps for w in d.workloads
    }
    if config.dry_run:
        trials = [
            SweepTrial(plan, group=name) for name, (d, w) in groups.items() for plan in d.plans(w)
        ]
        return summarise(config, trials, *_likely_hardware(config))
    with ExitStack() as stack:
        # Submissions get one seed, so that they are compared on the same weights and batches.
        leading: dict[str, WorkloadFolders] = {}
        opened = {}
        # One that joins a resumed sweep takes the seed of those that are there already.
        for name in sorted(groups, key=lambda name: not was_swept(*groups[name])):
            each, workload = groups[name]
            opened[name] = WorkloadFolders(each, workload, stack, name, leading.get(workload))
            leading.setdefault(workload, opened[name])
        folders = [opened[name] for name in groups]
        trials = [trial for workload in folders for trial in workload.trials]
        if not (firsts := list({t.group: t.plan for t in trials if not t.result}.values())):
            return summarise(config, trials, *_likely_hardware(config))
        for plan in firsts:
            Objective.of(config, plan)
            check_here(plan)
        packages = [
            line
            for each in sweeps
            if each.submission.bundle
            for line in to_install(each.config, each.submission)
        ]
        launcher = stack.enter_context(launcher_for(config, packages, folders[0].store.path / LOG))
        left = sum(not trial.result for trial in trials)
        layout, at_once = _share_out(config, firsts, launcher, left)
        view = QuietSweep() if quiet else SweepConsole(stack.enter_context(live_display()))
        view.say(f"Sweeping {counted(left, 'trial')}, up to {at_once} at once, each on {layout}.")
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
            layout.devices * layout.gpu_share,
            began,
            search,
        )
        if config.in_process:
            _run_in_turn(scheduler, launcher, layout)
        else:
            from algoray.cluster.tuning import tune_all

            # No other sweep under this root has the name at the same time.
            digest = hashlib.sha256(f"{[(d.name, d.workloads) for d in sweeps]}".encode())
            name = f"{sweeps[0].name}-{config.framework}-{digest.hexdigest()[:8]}"
            tune_all(scheduler, name, layout, packages)
    if signals.number:
        raise interrupts.Interrupted(signals.number, f"Stopped. {_way_on(config)}")
    if scheduler.mistake:
        raise scheduler.mistake
    if scheduler.stopped_by == "nodes":
        raise WorkerLostError(
            f"No trial could get {layout} within {config.wait_for_nodes or WAIT_S:g} s "
            "(--wait-for-nodes). Free or add nodes, then carry on with --resume."
        )
    return summarise(config, trials, *_likely_hardware(config), scheduler.stopped_by)


def _way_on(config: SweepConfig) -> str:
    if config.keep_checkpoints:
        return "Carry on with --resume."
    return "--resume keeps the finished trials, and starts the others again from step 0."


def _search(config: SweepConfig) -> Search | None:
    if not (config.search or config.scheduler):
        return None
    from algoray.cluster import search

    search.check(config.search, config.scheduler)
    return search.Searchers(config) if config.search else None


def _likely_hardware(config: SweepConfig) -> tuple[float, int]:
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
