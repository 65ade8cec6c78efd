"""`algoray sweep`."""

import collections
import json as json_module
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Any

from algoray import api
from algoray.cli.options import Switch, output_kept_for_json, with_options
from algoray.cli.tables import print_table
from algoray.runner.errors import TrialError
from algoray.trials.sweep.config import SweepConfig

if TYPE_CHECKING:
    from algoray.trials.sweep.summary import SweepResult


@with_options(SweepConfig)
def sweep(
    *workloads: str,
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
    hparams
        One point for all trials, in place of a search space.
    config
        A JSON, YAML or TOML file of these options; flags win over it.
    json
        Print the result as JSON, and nothing else, on standard output.
    """
    with output_kept_for_json(json):
        found = api.sweep(workloads or None, hparams=hparams, config=config, **options)
    if json:
        print(found.to_json(), end="")
    else:
        (_print_plan if found.dry_run else _print_times)(found)
    if failed := [trial for trial in found.trials if trial.status == "failed"]:
        raise TrialError(
            f"{len(failed)} of {len(found.plan)} trials failed, and count as misses; see "
            f"{failed[0].folder}. --resume tries them again."
        )


def _point(hparams: dict[str, Any] | None) -> str:
    return json_module.dumps(hparams) if hparams else "-"


def _print_plan(found: "SweepResult") -> None:
    print_table(
        ("workload", "study", "trial", "budget, s", "hyperparameters"),
        (
            (t["workload"], t["study"], t["trial"], f"{t['budget_s']:,g}", _point(t["hparams"]))
            for t in found.plan
        ),
    )
    hours = found.worst_case_gpu_hours
    print(
        f"\n{len(found.plan)} trials. Worst case, with every budget spent: "
        f"{hours / found.gpus_per_trial:,.1f} hours on the clock, which at "
        f"{found.gpus_per_trial} GPUs a trial is {hours:,.1f} GPU hours, plus evaluation."
    )


def _print_times(found: "SweepResult") -> None:
    def seconds(time_s: float | None) -> str:
        return "miss" if time_s is None else f"{time_s:,.2f}"

    print_table(
        ("workload", "time, s", "studies, s", "best hyperparameters"),
        (
            (
                name,
                seconds(each.time_s) + ("" if each.complete else " (not final)"),
                ", ".join(map(seconds, each.study_times_s)),
                _point(each.best_hparams),
            )
            for name, each in found.workloads.items()
        ),
    )
    counts = collections.Counter(trial.status for trial in found.trials)
    if counts:
        print("\nTrials: " + ", ".join(f"{n} {status}" for status, n in counts.items()) + ".")
    if left := len(found.plan) - len(found.trials):
        print(f"{found.stopped_by} came with {left} trials unfinished. Carry on with --resume.")
    else:
        print(f"Score it: algoray score {shlex.quote(found.out)}")
