"""`algoray bench data` and `algoray bench step`."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Annotated, Any

import cyclopts

from algoray.cli.options import Notes, Repeated, Switch, output_kept_for_json, with_options
from algoray.cli.tables import print_table
from algoray.runner.errors import AlgorayError, UsageError, require_modules
from algoray.runner.options.config import Options, build_config
from algoray.runner.system.files import strict_json

app = cyclopts.App(name="bench", help="Measure the speed of data loading and of steps.")

_DATA_OPTIONS = (
    "data_dir",
    "local_cache",
    "synthetic",
    "size",
    "batch_size",
    "in_process",
    "framework",
    "official_faults",
)
_STEP_OPTIONS = (
    *_DATA_OPTIONS,
    *(
        "micro_batches",
        "submission",
        "optimizer",
        "precision",
        "torch_compile",
        "shard",
        "loader_workers",
        "loader_placement",
    ),
    *("workers", "devices_per_worker", "device", "nodes", "gpus_per_node", "accelerator"),
    *("address", "wait_for_nodes"),
)
_MOST_LOADERS = 256


def _require_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise UsageError(f"--{name.replace('_', '-')} cannot be {value}: it must be above 0.")


@app.command
@with_options(Options, only=_DATA_OPTIONS)
def data(
    workload: str,
    *,
    loader_workers: Annotated[
        list[int] | None, cyclopts.Parameter(consume_multiple=True, negative=())
    ] = None,
    seconds: float = 2.0,
    json: Switch = False,
    **options: Any,
) -> None:
    """Measure on this machine how fast a workload's training batches come.

    Parameters
    ----------
    workload
        One of `algoray workloads`.
    loader_workers
        The counts to time. Default: 0, and for costly batches 1, 2, 4 and so on up to the cores.
    seconds
        The least length of each timing.
    json
        Print JSON instead of a table.
    """
    from algoray.cluster.connection import connected
    from algoray.runner.system.machine import local_cpus
    from algoray.trials.bench import loading
    from algoray.trials.sources import opener, resolve_locations
    from algoray.trials.worker.loaders import LoaderPool, in_child_processes
    from algoray.workloads.registry import find_facts

    _require_positive(seconds=seconds)
    if any(not 0 <= count <= _MOST_LOADERS for count in loader_workers or ()):
        raise UsageError(f"--loader-workers takes counts from 0 to {_MOST_LOADERS}.")
    given = resolve_locations(build_config(Options, options))
    facts = find_facts(workload, given.size, given.official_faults, given.framework)
    require_modules(facts.needs, f"The workload {facts.name}")
    with output_kept_for_json(json), ExitStack() as stack:
        reopen = opener(facts, given)
        pool: LoaderPool = in_child_processes
        counts = loader_workers or loading.default_counts(reopen().costly)
        if any(counts) and not given.in_process:
            stack.enter_context(connected())
            from algoray.cluster.feed import on_ray_data

            pool = on_ray_data
        batch_size = given.batch_size or facts.batch_size
        bench = loading.Bench(facts, batch_size, counts, seconds, pool, Notes().say)
        forms = [bench.measure(*form) for form in loading.forms_of(reopen).items()]
    needed = loading.a100_examples_per_s(facts)
    if json:
        head = {"workload": workload, "batch_size": batch_size, "cores": local_cpus()}
        caches = [dataclasses.asdict(form) for form in forms]
        print(strict_json({**head, "a100_examples_per_s": needed, "caches": caches}), end="")
    else:
        print(f"{workload} at batch size {batch_size:,}, on {local_cpus()} cores")
        _print_loading(forms, needed)


def _print_loading(forms: Sequence[Any], needed: Mapping[str, float]) -> None:
    def auto(form: Any) -> str:
        return f"{form.auto}{' (too slow for them)' if form.auto_keeps_up is False else ''}"

    rows = [
        [f"examples/s with --loader-workers {count}"]
        + [f"{form.examples_per_s[count]:,.0f}" for form in forms]
        for count in forms[0].examples_per_s
    ]
    rows.append(["CPU ms an example", *(f"{form.cpu_ms_per_example:.3g}" for form in forms)])
    rows += [
        [f"cores that feed four A100s ({framework}: {per_s:,.0f} examples/s)"]
        + [f"{form.cores_for_four_a100s[framework]:.2f}" for form in forms]
        for framework, per_s in needed.items()
    ]
    rows.append(["auto would choose" + " for four A100s" * bool(needed), *map(auto, forms)])
    print_table(["cache", *(form.cache for form in forms)], rows)


@app.command
@with_options(Options, only=_STEP_OPTIONS)
def step(
    *workloads: str,
    steps: int = 90,
    warm_up: int = 11,
    seconds: float = 60.0,
    check: Switch = False,
    tolerance: float = 0.25,
    set: Repeated = None,
    json: Switch = False,
    **options: Any,
) -> None:
    """Time workloads' steps after a warm-up, in each installed framework or the one given.

    Parameters
    ----------
    workloads
        Some of `algoray workloads`.
    steps
        The steps to time.
    warm_up
        The steps before them; at least two are taken.
    seconds
        Take fewer steps, in the warm-up and after it, than would last longer than this.
    check
        Fail if PyTorch's time over JAX's is further from 1 than the tolerance.
    tolerance
        A fraction.
    set
        One hyperparameter, as in learning_rate=3e-3; repeatable.
    json
        Print JSON instead of a table.
    """
    from algoray.launch.bench import plan_timings, time_plans
    from algoray.trials.bench.steps import beyond, framework_ratios
    from algoray.trials.worker.step_timing import Length

    _require_positive(steps=steps, warm_up=warm_up, seconds=seconds, tolerance=tolerance)
    if not workloads:
        raise UsageError("No workload is given. Name some; `algoray workloads` lists them.")
    plans = plan_timings(workloads, {**options, "set": set}, both=check)
    rows: list[dict[str, Any]] = []
    try:
        with output_kept_for_json(json):
            for row in time_plans(plans, Length(warm_up, steps, seconds), Notes()):
                rows.append(row)  # One by one, so that a later failure loses none.
    finally:
        ratios = framework_ratios(rows)
        if rows and json:
            print(strict_json({"steps": rows, "pytorch_over_jax": ratios}), end="")
        elif rows:
            _print_steps(rows, ratios)
    if check and (failed := beyond(ratios, tolerance)):
        listed = ", ".join(f"{name} {ratio:.2f}" for name, ratio in failed.items())
        raise AlgorayError(
            f"PyTorch's step time over JAX's is not within {tolerance:.0%} of 1: {listed}."
        )


def _print_steps(rows: Sequence[Mapping[str, Any]], ratios: Mapping[str, float]) -> None:
    def cells(row: Mapping[str, Any]) -> dict[str, str]:
        times = {"step": "step_s", "data wait": "data_wait_s"}
        times["4 x A100"] = "reference_step_s"
        official = row["batch_size"] == row["official_batch_size"]
        return {
            "workload": row["workload"],
            "framework": row["framework"],
            "devices": f"{len(row['devices'])} x {row['devices'][0]}",
            "batch": f"{row['batch_size']:,}{'' if official else '*'}",
            **{
                f"{name} ms": f"{1e3 * row[key]:,.1f}" if row[key] else "-"
                for name, key in times.items()
            },
            **{
                f"{part} ms": f"{1e3 * spent_s:,.1f}"
                if (spent_s := row["step_parts_s"].get(part)) is not None
                else "-"
                for part in ("forward", "backward", "optimizer")
            },
            "state MB": f"{row['optimizer_state_bytes'] / 1e6:,.1f}",
            "hours for step_hint": f"{row['projected_hours']:,.3g}",
            "budget": f"{row['budget_hours']:,.3g}",
        }

    table = [cells(row) for row in rows]
    print_table(list(table[0]), (list(line.values()) for line in table))
    if any(line["batch"].endswith("*") for line in table):
        print("* Not the official batch size, to which the reference and step_hint belong.")
    for workload, ratio in ratios.items():
        print(f"{workload}: PyTorch takes {ratio:.2f} times as long as JAX.")
