"""`algoray check`."""

import dataclasses
import functools
import multiprocessing
import sys
import tempfile
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from algoray.algorithms.starter import SEARCH_SPACE
from algoray.cli.options import Switch, with_options
from algoray.cli.tables import print_table
from algoray.cluster.connection import connected
from algoray.launch.run import check_here, run_plan
from algoray.runner.errors import TrialError
from algoray.runner.options.config import RunConfig, build_config
from algoray.runner.system.environment import environment
from algoray.runner.system.files import strict_json
from algoray.runner.system.meter import meter
from algoray.trials import checking
from algoray.trials.driver.layout import this_machine
from algoray.trials.driver.planning import first_point, make_plan, read_submission, resolve_options
from algoray.trials.plan import Plan
from algoray.workloads.registry import base_names

_OPTIONS = ("framework", "ruleset", "seed", "device", "devices_per_worker", "shard", "jax_style")


@with_options(RunConfig, only=(*_OPTIONS, "workers", "precision", "torch_compile", "compile_cache"))
def check(
    submission: str,
    *,
    workloads: Annotated[
        list[str] | None, Parameter(consume_multiple=True, negative=(), alias="--workload")
    ] = None,
    hparams: Path | None = None,
    search_space: Path | None = None,
    official: Switch = False,
    json: Switch = False,
    **options: Any,
) -> None:
    """Take a few steps, an evaluation and a resume on every workload, tiny and on generated data.

    Parameters
    ----------
    submission
        A built-in algorithm's name, or a submission's file or folder.
    workloads
        Only these.
    hparams
        The hyperparameters. Default: the first point of --search-space, else as in `algoray run`.
    search_space
        A search space, of which the first point is tried.
    official
        Also say what would not run under the official runner.
    json
        Print JSON instead of a table.
    """
    names = [name for item in workloads or base_names() for name in item.split(",")]
    with tempfile.TemporaryDirectory(prefix="algoray-check-") as out:
        given = {"submission": submission, "hparams": hparams, "out": out, **options}
        plans = _plans(list(dict.fromkeys(names)), given, search_space)
        style = "JAX with pmap" if plans[0].pmap else plans[0].framework
        print(f"Checking {plans[0].name} ({style}).", file=sys.stderr)
        verdicts = list(_verdicts(plans) if plans[0].config.in_process else _on_ray(plans))
        if official:
            verdicts.append(checking.check_official(plans[0], verdicts))
    if json:
        print(strict_json([dataclasses.asdict(verdict) for verdict in verdicts]), end="")
    else:
        print_table(
            ("workload", "result", "seconds", "loss", "note"),
            (
                (
                    v.workload,
                    v.status,
                    f"{v.seconds:.1f}",
                    f"{v.loss:.4g}" if v.loss else "",
                    v.note,
                )
                for v in verdicts
            ),
        )
    if failed := [verdict for verdict in verdicts if verdict.status == "failed"]:
        raise TrialError(
            f"{len(failed)} of {len(verdicts)} checks failed. On {failed[0].workload}:\n"
            f"{failed[0].error}"
        )


def _plans(workloads: Sequence[str], given: dict[str, Any], space_file: Path | None) -> list[Plan]:
    submission = read_submission(given["submission"])
    if given["hparams"] is None and given.get("ruleset") != "self":
        # Unless these say otherwise, the ruleset and the point are those that `run` would take.
        if not space_file and submission.bundle and given.get("ruleset") == "external":
            space_file = next(submission.bundle.entry.parent.glob(SEARCH_SPACE), None)
        given["hparams"] = space_file and first_point(space_file)
    defaults = {"seed": 0, **({} if given["hparams"] is None else {"ruleset": "external"})}
    values = {**defaults, **given, **checking.SETTINGS}
    values["in_process"] = str(given.get("workers", 1)) == "1"
    configs = [build_config(RunConfig, {**values, "workload": name}) for name in workloads]
    return [
        make_plan(resolve_options(config, submission, local=True), submission, local=False)
        for config in configs
    ]


def _on_ray(plans: Sequence[Plan]) -> Iterator[checking.Verdict]:
    """Check one workload after the other, on several workers of Ray."""
    check_here(plans[0])
    with connected(), meter("Workloads checked", len(plans)) as advance:
        for plan in plans:
            yield checking.check_workload(plan, functools.partial(run_plan, quiet=True))
            advance(1)


def _verdicts(plans: Sequence[Plan]) -> Iterator[checking.Verdict]:
    machine = this_machine()
    on_gpu = machine.gpus and plans[0].config.device != "cpu"
    processes = 1 if on_gpu else min(machine.cpus, len(plans))
    spawn = multiprocessing.get_context("spawn")
    with (
        environment({"OMP_NUM_THREADS": 1}),
        ProcessPoolExecutor(processes, spawn, checking.keep_quiet) as pool,
        meter("Workloads checked", len(plans)) as advance,
    ):
        futures = [pool.submit(checking.check_workload, plan) for plan in plans]
        try:
            for plan, future in zip(plans, futures, strict=True):
                try:
                    yield future.result()
                except BrokenProcessPool:
                    why = "A checking process died. To see why, use `algoray run --in-process`."
                    yield checking.Verdict(plan.config.workload, "failed", note=why, error=why)
                advance(1)
        finally:
            for child in multiprocessing.active_children():
                child.kill()
