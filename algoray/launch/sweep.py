"""One sweep from its options to its result, on whatever the options point to."""

import dataclasses
import functools
import time
from collections.abc import Sequence
from contextlib import ExitStack

from algoray.launch.run import LOG, check_here, launcher_for, to_install, trains_here
from algoray.runner.errors import WorkerLostError
from algoray.runner.facts import OFFICIAL_GPUS
from algoray.runner.options.config import WAIT_S
from algoray.runner.wording import counted
from algoray.trials.driver import interrupts
from algoray.trials.driver.console import live_display
from algoray.trials.driver.layout import Node, choose_layout, lay_out, side_by_side
from algoray.trials.driver.monitor import Launcher
from algoray.trials.driver.plan import find_entry, settle
from algoray.trials.messages import Layout, Plan
from algoray.trials.sweep.config import SweepConfig
from algoray.trials.sweep.console import QuietSweep, SweepConsole
from algoray.trials.sweep.folders import WorkloadFolders
from algoray.trials.sweep.planning import Design, design
from algoray.trials.sweep.scheduler import Search, SweepScheduler
from algoray.trials.sweep.summary import SweepResult, summarise
from algoray.trials.sweep.trial import Relay, SweepTrial, run_sweep_trial

_COUNT_NODES_EVERY_S = 2.0


def run_sweep(config: SweepConfig, *, quiet: bool = False) -> SweepResult:
    began = time.monotonic()
    entry, local = find_entry(config), trains_here(config) and not config.dry_run
    sweep = design(settle(config, entry, local=local), entry, local=local)
    config, search = sweep.config, _search(sweep)
    if config.dry_run:
        plans = [plan for workload in sweep.workloads for plan in sweep.plans(workload)]
        return summarise(list(map(SweepTrial, plans)), _gpus(config), dry_run=True)
    with ExitStack() as stack:
        folders = [WorkloadFolders(sweep, workload, stack) for workload in sweep.workloads]
        trials = [trial for workload in folders for trial in workload.trials]
        if not (
            firsts := list({t.planned.workload: t.plan for t in trials if not t.result}.values())
        ):
            return summarise(trials, _gpus(config))
        for plan in firsts:
            check_here(plan)
        launcher = stack.enter_context(launcher_for(config, entry, folders[0].store.path / LOG))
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
            layout.devices,
            began,
            search,
        )
        if config.in_process:
            _run_in_turn(scheduler, launcher, layout)
        else:
            from algoray.cluster.tuning import tune_all

            tune_all(scheduler, sweep, layout, to_install(config, entry))
    if signals.number:
        raise interrupts.Interrupted(signals.number)
    if scheduler.stopped_by == "nodes":
        raise WorkerLostError(
            f"No trial could get {layout} within {config.wait_for_nodes or WAIT_S:g} s "
            "(--wait-for-nodes). Free or add nodes, then carry on with --resume."
        )
    return summarise(trials, _gpus(config), stopped_by=scheduler.stopped_by)


def _search(sweep: Design) -> Search | None:
    config = sweep.config
    if not (config.search or config.scheduler):
        return None
    from algoray.cluster import search

    search.check(config.search, config.scheduler)
    return search.Searchers(sweep) if config.search else None


def _gpus(config: SweepConfig) -> int:
    """Return the GPUs that a trial would take on machines like the official one."""
    on_gpus = config.model_copy(update={"device": "gpu", "accelerator": None})
    return choose_layout(on_gpus, [Node(1, OFFICIAL_GPUS)] * 64, check=False).devices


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
        relay = Relay(launcher.mailbox, scheduler.address, trial.key, lambda _: scheduler.tick())
        relay.tell(run_sweep_trial(trial.plan, launcher, layout, relay))
        scheduler.tick()
