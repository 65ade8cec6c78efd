"""One sweep from its options to its result, on whatever the options point to."""

import dataclasses
import math
import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack

from algoray.cluster.running import LOG, check_here, launcher_for, to_install, trains_here
from algoray.runner.config import WAIT_S
from algoray.runner.errors import WorkerLostError
from algoray.runner.facts import OFFICIAL_GPUS
from algoray.trials import interrupts
from algoray.trials.console import live_display
from algoray.trials.layout import Layout, Node, choose_layout, counted
from algoray.trials.plan import Plan, read_entry, settle
from algoray.trials.supervision import lay_out
from algoray.trials.sweep.conductor import Conductor, Slot
from algoray.trials.sweep.config import SweepConfig
from algoray.trials.sweep.console import SweepConsole
from algoray.trials.sweep.folders import WorkloadFolders
from algoray.trials.sweep.member import Relay, run_member
from algoray.trials.sweep.planning import Design, design
from algoray.trials.sweep.summary import SweepResult, summarise
from algoray.trials.watch import Launcher


def run_sweep(config: SweepConfig, *, quiet: bool = False) -> SweepResult:
    deadline = time.monotonic() + (config.time_limit or math.inf)
    entry, local = read_entry(config.submission), trains_here(config) and not config.dry_run
    sweep = design(settle(config, entry, local=local), entry, local=local)
    config = sweep.config
    if config.dry_run:
        seed = secrets.randbits(31) if config.seed is None else config.seed
        plans = [plan for workload in sweep.workloads for plan in sweep.plans(workload, seed)]
        return summarise(list(map(Slot, plans)), _gpus(config), dry_run=True)
    with ExitStack() as stack:
        folders = [WorkloadFolders(sweep, workload, stack) for workload in sweep.workloads]
        slots = [Slot(*trial) for workload in folders for trial in workload.read()]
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
            conductor = Conductor(sweep, slots, launcher.board, signals, deadline, say, show)
            _execute(conductor, launcher, layout, at_once)
            if signals.number:
                raise interrupts.Interrupted(signals.number)
            if conductor.starved:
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
    room = 1 if config.in_process else max(layout.side_by_side(nodes), 1)
    at_once = min(room, config.max_concurrent or room, len(plans) * sweep.studies * sweep.trials)
    return dataclasses.replace(layout, threads=max(layout.threads // at_once, 1)), at_once


def _execute(conductor: Conductor, launcher: Launcher, layout: Layout, at_once: int) -> None:
    config = conductor.design.config
    if config.in_process:
        while slot := conductor.next_slot():
            view = Relay(launcher.board, slot.key, conductor.tick)
            conductor.ended(slot, run_member(slot.plan, launcher, layout, view))
        return
    from algoray.cluster import tuning

    if config.scheduler:
        conductor.lags = tuning.successive_halving()
    try:
        tuning.tune_all(conductor, layout, at_once, to_install(config, conductor.design.entry))
    finally:
        conductor.abort()
