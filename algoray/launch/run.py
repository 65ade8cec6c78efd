"""One trial from its options to its result, on whatever the options point to."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from algoray.cluster.connection import connected, is_local
from algoray.compat.code.import_resolver import requirements
from algoray.runner.errors import AlgorayError, UsageError
from algoray.runner.options.config import Options, RunConfig
from algoray.runner.records.result import Result
from algoray.runner.system import storage
from algoray.trials import varied
from algoray.trials.driver import console
from algoray.trials.driver.layout import Node, lay_out, this_machine
from algoray.trials.driver.monitor import Launcher
from algoray.trials.driver.planning import (
    find_submission,
    make_plan,
    numbered,
    resolve_options,
    workload_folder,
)
from algoray.trials.folder.trial_folder import next_free_number
from algoray.trials.in_process import InProcess
from algoray.trials.plan import Plan, SubmissionSource
from algoray.trials.run import run_trial
from algoray.trials.sources import open_source

LOG = "ray.log"


def trains_here(options: Options) -> bool:
    """Say whether this machine is all there is, so that what it lacks is an error."""
    return options.in_process or is_local(options.address)


def to_install(options: Options, submission: SubmissionSource) -> list[str]:
    if not options.install_requirements:
        return []
    if not (lines := requirements(submission.bundle.entry.parent) if submission.bundle else []):
        raise UsageError(
            f"--install-requirements finds no requirements.txt beside {options.submission}. "
            "Add one, or leave the flag out."
        )
    return lines


@contextmanager
def launcher_for(options: Options, packages: Sequence[str], log: Path | None) -> Iterator[Launcher]:
    if options.in_process:
        yield InProcess()
        return
    with connected(options.address, log):
        from algoray.cluster.train import OnRay

        yield OnRay(packages)


def known_nodes(options: Options) -> list[Node] | None:
    """Return the nodes, if they are known without connecting to anything."""
    if options.in_process:
        return list(InProcess().nodes(options))
    return [this_machine()] if is_local(options.address) else None


def check_here(plan: Plan) -> None:
    """Refuse now what would otherwise fail only once Ray has started."""
    if nodes := known_nodes(plan.config):
        lay_out(plan, nodes)
        if not plan.config.in_process and not storage.is_remote(plan.config.data_dir or ""):
            open_source(plan.facts, plan.config.changed(local_cache=None))


def plan_trial(config: RunConfig, *, varies: bool = True) -> Plan:
    """Without `varies`, a point's `batch_size` and model sizes are plain hyperparameters."""
    submission, local = find_submission(config), trains_here(config)
    resolved = resolve_options(config, submission, local=local)
    return make_plan(
        varied.with_conditions(resolved) if varies else resolved, submission, local=local
    )


def run_config(config: RunConfig, *, quiet: bool = False) -> Result:
    plan = plan_trial(config)
    if config.trial != "next":
        return run_plan(plan, quiet=quiet)
    if plan.config.resume or plan.config.overwrite:
        raise UsageError("--trial next makes a new trial. Leave --resume and --overwrite out.")
    with next_free_number(workload_folder(plan.config, plan.name)) as number:
        return run_plan(numbered(plan, number), quiet=quiet)


def run_plan(plan: Plan, *, quiet: bool = False) -> Result:
    """Run a trial, unless it is finished already."""
    with ExitStack() as stack:
        view = (
            console.Quiet()
            if quiet
            else console.Console(plan, stack.enter_context(console.live_display()))
        )
        return run_trial(plan, _connect, view)


@contextmanager
def _connect(plan: Plan, store: storage.Store) -> Iterator[Launcher]:
    check_here(plan)
    try:
        with launcher_for(
            plan.config, to_install(plan.config, plan.submission), store.path / LOG
        ) as launcher:
            yield launcher
    finally:
        with suppress(OSError, AlgorayError), storage.no_retry():
            store.push(LOG)


def trainable_of(config: RunConfig) -> Callable[[dict[str, Any]], Any]:
    from algoray.cluster.trainable import make_trainable

    if config.in_process or config.address:
        raise UsageError("A trainable runs on its Tuner's Ray. Leave in_process and address out.")
    template = plan_trial(config)
    data_dir = Path(template.config.data_dir)
    bundles = {role: one.without_unused_secrets(data_dir) for role, one in template.bundles.items()}
    template = template.with_bundles(bundles)
    return make_trainable(template, to_install(config, template.submission))
