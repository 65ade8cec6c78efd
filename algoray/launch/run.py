"""One trial from its options to its result, on whatever the options point to."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from algoray.cluster.connection import connected, is_local
from algoray.compat.siblings import requirements
from algoray.runner.errors import UsageError
from algoray.runner.options.config import Options, RunConfig
from algoray.runner.records.result import Result
from algoray.runner.system import storage
from algoray.trials.driver import console, folder, interrupts, lock
from algoray.trials.driver.layout import Node, this_machine
from algoray.trials.driver.monitor import Launcher, View
from algoray.trials.driver.plan import find_entry, make_plan, settle
from algoray.trials.in_process import InProcess
from algoray.trials.messages import Entry, Plan
from algoray.trials.run import lay_out, supervise
from algoray.trials.sources import open_source

LOG = "ray.log"


def trains_here(options: Options) -> bool:
    """Say whether this machine is all there is, so that what it lacks is an error."""
    return options.in_process or is_local(options.address)


def to_install(options: Options, entry: Entry) -> list[str]:
    if not options.install_requirements:
        return []
    if not (lines := requirements(entry.bundle.entry.parent) if entry.bundle else []):
        raise UsageError(
            f"--install-requirements finds no requirements.txt beside {options.submission}. "
            "Add one, or leave the flag out."
        )
    return lines


@contextmanager
def launcher_for(options: Options, entry: Entry, log: Path | None) -> Iterator[Launcher]:
    if options.in_process:
        yield InProcess(options.framework)
        return
    packages = to_install(options, entry)
    with connected(options.address, log):
        from algoray.cluster.train import OnRay

        yield OnRay(packages)


def known_nodes(options: Options) -> list[Node] | None:
    """Return the nodes, if they are known without connecting to anything."""
    if options.in_process:
        return list(InProcess(options.framework).nodes())
    return [this_machine()] if is_local(options.address) else None


def check_here(plan: Plan) -> None:
    """Refuse now what would otherwise fail only once Ray has started."""
    if nodes := known_nodes(plan.config):
        lay_out(plan, nodes)
        if not plan.config.in_process and not storage.is_remote(plan.config.data_dir or ""):
            open_source(plan.facts, plan.config.model_copy(update={"local_cache": None}))


def plan_trial(config: RunConfig) -> Plan:
    entry, local = find_entry(config), trains_here(config)
    return make_plan(settle(config, entry, local=local), entry, local=local)


def run_plan(plan: Plan, *, quiet: bool = False) -> Result:
    """Run a trial, unless it is finished already."""
    with lock.locked(plan.folder) as held, ExitStack() as stack:
        plan, finished = folder.admit(plan, held.store)
        if finished:
            if not quiet:
                console.Console(plan).say(f"{plan.folder} is finished already.")
            return finished
        check_here(plan)
        stack.callback(_push_log, held.store)
        launcher = stack.enter_context(launcher_for(plan.config, plan.entry, held.store.path / LOG))
        layout = lay_out(plan, launcher.nodes())
        view: View = console.Quiet()
        if not quiet:
            view = console.Console(plan, stack.enter_context(console.live_display()))
        view.say(f"Training {plan.name} on {plan.config.workload} in {plan.framework}: {layout}.")
        signals = stack.enter_context(interrupts.caught())
        return supervise(plan, held, launcher, layout, view, signals)


def _push_log(store: storage.Store) -> None:
    with suppress(OSError):
        store.push(LOG)
