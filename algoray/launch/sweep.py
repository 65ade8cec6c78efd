"""One sweep from its options to its result, on whatever the options point to."""

import dataclasses
import math
import secrets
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
from algoray.trials.driver.layout import Node, choose_layout, side_by_side
from algoray.trials.driver.monitor import Launcher
from algoray.trials.driver.plan import read_entry, settle
from algoray.trials.messages import Layout, Plan
from algoray.trials.run import lay_out
from algoray.trials.sweep.config import SweepConfig
from algoray.trials.sweep.console import SweepConsole
from algoray.trials.sweep.folders import WorkloadFolders
from algoray.trials.sweep.planning import Design, design
from algoray.trials.sweep.scheduler import SweepScheduler, SweepTrial
from algoray.trials.sweep.summary import SweepResult, summarise
from algoray.trials.sweep.trial import Relay, run_sweep_trial


def run_sweep(config: SweepConfig, *, quiet: bool = False) -> SweepResult:
    deadline = time.monotonic() + (config.time_limit or math.inf)
    entry, local = read_entry(config.submission), trains_here(config) and not config.dry_run
    sweep = design(settle(config, entry, local=local), entry, local=local)
    config = sweep.config
    if config.dry_run:
        seed = secrets.randbits(31) if config.seed is None else config.seed
        plans = [plan for workload in sweep.workloads for plan in sweep.plans(workload, seed)]
        return summarise(list(map(SweepTrial, plans)), _gpus(config), dry_run=True)
    with ExitStack() as stack:
        folders = [WorkloadFolders(sweep, workload, stack) for workload in sweep.workloads]
        slots = [SweepTrial(*trial) for workload in folders for trial in workload.read()]
        if firsts := list({slot.workload: slot.plan for slot in slots if not slot.result}.values()):
            for plan in firsts:
                check_here(plan)
            launcher = stack.enter_context(launcher_for(config, entry, folders[0].store.path / LOG))
            layout, at_once = _share_out(sweep, firsts, launcher)
            for workload in folders:
                workload.begin()
            console = SweepConsole(None if quiet else stack.enter_context(live_display()))
            say, show = (_ignore, _ignore) if quiet else (console.say, console.show)
            left = counted(sum(not slot.result for slot in slots), "trial")
            say(f"Sweeping {left}, up to {at_once} at once, each on {layout}.")
            signals = stack.enter_context(interrupts.caught())
            scheduler = SweepScheduler(sweep, slots, launcher.board, signals, deadline, say, show)
            _execute(scheduler, launcher, layout, at_once)
            if signals.number:
                raise interrupts.Interrupted(signals.number)
            if scheduler.starved:
                raise WorkerLostError(
                    f"No trial could get {layout} within {config.wait_for_nodes or WAIT_S:g} s "
                    "(--wait-for-nodes). Free or add nodes, then carry on with --resume."
                )
    return summarise(slots, _gpus(config))


def _ignore(_: object) -> None:
    pass


def _gpus(config: SweepConfig) -> int:
    """Return the GPUs that a trial would take on machines like the official one."""
    on_gpus = config.model_copy(update={"device": "gpu", "accelerator": None})
    return choose_layout(on_gpus, [Node(1, OFFICIAL_GPUS)] * 64, check=False).devices


def _share_out(sweep: Design, plans: Sequence[Plan], launcher: Launcher) -> tuple[Layout, int]:
    """Return each trial's layout, and how many run at once."""
    config, nodes = sweep.config, launcher.nodes()
    (layout,) = {lay_out(plan, nodes) for plan in plans}
    room = 1 if config.in_process else max(side_by_side(layout, nodes), 1)
    at_once = min(room, config.max_concurrent or room, len(plans) * sweep.studies * sweep.trials)
    return dataclasses.replace(layout, threads=max(layout.threads // at_once, 1)), at_once


def _execute(scheduler: SweepScheduler, launcher: Launcher, layout: Layout, at_once: int) -> None:
    config = scheduler.design.config
    if config.in_process:
        while slot := scheduler.next_trial():
            view = Relay(launcher.board, slot.key, scheduler.tick)
            scheduler.ended(slot, run_sweep_trial(slot.plan, launcher, layout, view))
        return
    from algoray.cluster import tuning

    if config.scheduler:
        scheduler.lags = tuning.successive_halving()
    try:
        tuning.tune_all(scheduler, layout, at_once, to_install(config, scheduler.design.entry))
    finally:
        scheduler.abort()
