"""`algoray sweep`."""

import collections
import json as json_module
import shlex
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from algoray import api
from algoray.cli.options import Repeated, Switch, output_kept_for_json, with_options
from algoray.cli.tables import print_table, shown_state
from algoray.runner.errors import TrialError
from algoray.runner.wording import counted
from algoray.trials.sweep.config import SweepConfig

if TYPE_CHECKING:
    from algoray.trials.sweep.needed_data import NeededData
    from algoray.trials.sweep.rehearsal import Rehearsal
    from algoray.trials.sweep.summary import SweepResult, WorkloadSummary


@with_options(SweepConfig)
def sweep(
    *workloads: str,
    submission: Repeated = None,
    optimizer: Repeated = None,
    set: Repeated = None,
    hparams: Path | None = None,
    config: Path | None = None,
    json: Switch = False,
    **options: Any,
) -> None:
    """Run the studies and trials that a score needs, each within its budget.

    Parameters
    ----------
    workloads
        Names from `algoray workloads`, or `all`, or `qualification`.
    submission
        A built-in algorithm, or a submission's file or folder; repeatable. Default: nadamw.
    optimizer
        An optimizer for the built-in step, such as my_file.py:MyAdam or optax.lion; repeatable.
    set
        One hyperparameter for every point, as in weight_decay=0.1; repeatable.
    hparams
        One point for all trials, in place of a search space.
    config
        A JSON, YAML or TOML file of these options; flags win over it.
    json
        Print the result as JSON, and nothing else, on standard output.
    """
    options |= {"submission": submission, "optimizer": optimizer, "set": set, "hparams": hparams}
    with output_kept_for_json(json):
        found = api.sweep(workloads or None, config=config, **options)
    if json:
        print(found.to_json(), end="")
    else:
        (_print_plan if found.dry_run else _print_results)(found)
    if failed := [trial for trial in found.trials if trial.status == "failed"]:
        raise TrialError(
            f"{len(failed)} of {len(found.plan)} trials failed; see "
            f"{failed[0].folder}. --resume tries them again."
        )


def _points(rows: Sequence[Mapping[str, Any]]) -> tuple[list[str], Callable[[Any], list[str]]]:
    """Return the names of the hyperparameters that vary, and what gives a point's cells."""
    points = [row["hparams"] or {} for row in rows]
    names = dict.fromkeys(name for point in points for name in point)
    varying = [name for name in names if any(p.get(name) != points[0].get(name) for p in points)]
    return varying, lambda point: [_cell((point or {}).get(name)) for name in varying]


def _cell(value: Any) -> str:
    return "-" if value is None else f"{value:.5g}" if isinstance(value, float) else str(value)


def _print_trials(rows: Sequence[Mapping[str, Any]], columns: Mapping[str, str]) -> None:
    names, cells = _points(rows)
    place = ["submission"] * (len({row["submission"] for row in rows}) > 1) + [
        "workload",
        "study",
        "trial",
    ]
    print_table(
        [*place, *names, *columns.values()],
        (
            [*(row[k] for k in place), *cells(row["hparams"]), *(_cell(row[k]) for k in columns)]
            for row in rows
        ),
    )


def _print_plan(found: "SweepResult") -> None:
    if found.forecast:
        _print_forecast(found, found.forecast)
    else:
        rows = [t | {"budget_s": f"{t['budget_s']:,g}"} for t in found.plan]
        _print_trials(rows, {"budget_s": "budget, s"})
    _print_data(found.data)
    print(
        f"\nThe whole sweep has {len(found.plan)} trials, each on {_gpus(found.gpus_per_trial)}. "
        "Starting and evaluating come on top of these hours, and count against a limit.\n"
        f"Worst case, with every budget spent: {found.worst_case_gpu_hours:,.1f} GPU hours.\n"
        f"Expected, for a submission like the published ones: "
        f"{found.expected_gpu_hours:,.1f} GPU hours, "
        f"in {found.expected_hours:,.1f} hours with {found.at_once} at once."
    )
    if assumed := found.assumes_official_pace:
        where = "" if len(assumed) >= len(found.workloads) else f" on {', '.join(assumed)}"
        print(
            f"This assumes the official pace for each card{where}, that of an A100. For this "
            "hardware's, run `algoray calibrate` first."
        )


def _gpus(count: float) -> str:
    return "1 GPU" if count == 1 else f"{count:g} GPUs"


def _print_forecast(found: "SweepResult", forecast: "Rehearsal") -> None:
    cards = found.gpus_per_trial * found.at_once
    print(
        f"{forecast.gpu_hours:,.4g} GPU hours are left, which is {forecast.gpu_hours / cards:,.4g} "
        f"hours on {_gpus(cards)}."
    )
    if forecast.trials:
        print("These trials are likely to run. Each result may change which comes next.\n")
        print_table(
            ("workload", "study", "trial", "GPU hours", "chance that it runs"),
            (
                (t.workload, t.study, t.trial, f"{t.gpu_hours:.3g}", f"{t.chance:.0%}")
                for t in forecast.trials
            ),
        )
    else:
        print(f"No trial is {'likely to end within them' if found.left_out else 'left to run'}.")
    if forecast.score_widths and forecast.place_widths:
        (score_now, score), (places_now, places) = forecast.score_widths, forecast.place_widths
        print(
            f"\nAfter them, the estimate's 90% interval will be about {score:.2f} of a score and "
            f"{places:.0f} places wide. Now it is {score_now:.2f} and {places_now:.0f}."
        )
    _print_left_out(found, "Likely to be left out")


def _print_data(data: Sequence["NeededData"]) -> None:
    from algoray.datasets.disk import gigabytes

    def sizes(*sizes_gb: float) -> list[str]:
        return [gigabytes(1e9 * size) for size in sizes_gb]

    if not data:
        return
    print()
    print_table(
        ("data set", "download", "cache", "to prepare it"),
        (
            (d.name, *sizes(d.download_gb, d.disk_gb), "prepared" if d.prepared else d.command)
            for d in data
        ),
    )
    if missing := [each for each in data if not each.prepared]:
        download_gb, disk_gb = sum(d.download_gb for d in missing), sum(d.disk_gb for d in missing)
        most_gb = download_gb + disk_gb + max(each.unpacked_gb for each in missing)
        download, disk, most = sizes(download_gb, disk_gb, most_gb)
        print(f"Still to download: {download}. Disk: {disk}, and up to {most} while preparing.")


def _print_left_out(found: "SweepResult", title: str) -> None:
    if found.left_out:
        print(f"\n{title}:", *(f"  {each}" for each in found.left_out), sep="\n")


def _print_results(found: "SweepResult") -> None:
    def seconds(time_s: float | None, final: bool = True) -> str:
        if time_s is None:
            return "miss" if final else "open"
        return f"{time_s:,.2f}" if final else f"≤ {time_s:,.2f}"

    def time(each: "WorkloadSummary") -> str:
        if each.void_reason:
            return f"none: {each.void_reason}"
        if each.time_s is None and each.least_time_s:
            return f"> {each.least_time_s:,.2f}"
        return seconds(each.time_s, each.least_time_s is None)

    def studies(each: "WorkloadSummary") -> str:
        times_s = enumerate(() if each.void_reason else each.study_times_s)
        return ", ".join(seconds(time_s, n not in each.open_studies) for n, time_s in times_s)

    metrics = {row["metric"] for row in found.table}
    metric = metrics.pop() if len(metrics) == 1 else "value"
    rows = [row | {"status": shown_state(row["status"], row["standing"])} for row in found.table]
    _print_trials(rows, {"value": metric, "steps": "steps", "status": "status"})
    ranked = any(each.best_value is not None for each in found.workloads.values())
    print()
    print_table(
        ("workload", "time, s", "studies, s", *[f"mean {metric}"] * ranked, "best hyperparameters"),
        (
            (
                name,
                time(each) + ("" if each.complete else " (not final)"),
                studies(each),
                *[_cell(each.best_value)] * ranked,
                json_module.dumps(each.best_hparams) if each.best_hparams else "-",
            )
            for name, each in found.workloads.items()
        ),
    )
    counts = collections.Counter(shown_state(t.status, t.standing.value) for t in found.trials)
    if counts:
        print("\nTrials: " + ", ".join(f"{n} {status}" for status, n in counts.items()) + ".")
    _print_left_out(found, "Left out")
    score = f"algoray score {shlex.quote(found.out)}"
    if not (left := len(found.plan) - len(found.trials)):
        print(f"Score it: {score}")
        return
    if found.stopped_by == "data":
        print("The rest of the sweep lacks its data. Prepare that, and carry on with --resume.")
    else:
        way = "a higher limit and --resume" if found.left_out else "--resume"
        unfinished = counted(left, "trial")
        print(f"{found.stopped_by} stopped it with {unfinished} unfinished. Carry on with {way}.")
    if any(each.share_of_doubt is not None for each in found.left_out):
        print(f"Estimate its place: {score} --against leaderboard")
