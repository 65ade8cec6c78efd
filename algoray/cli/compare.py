"""`algoray compare`."""

import shlex
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from algoray import api
from algoray.cli.options import Repeated, Switch, output_kept_for_json, with_options
from algoray.cli.tables import print_table
from algoray.runner.errors import TrialError, UsageError
from algoray.runner.system.files import strict_json
from algoray.trials.sweep.entrants import NOT_FOR_COMPARE, CompareConfig

if TYPE_CHECKING:
    from algoray.scoring.api import Comparison


@with_options(CompareConfig, without=NOT_FOR_COMPARE)
def compare(
    *workloads: str,
    optimizer: Repeated = None,
    submission: Repeated = None,
    set: Repeated = None,
    search_space: Repeated = None,
    format: Literal["markdown", "latex"] | None = None,
    pdf: Path | None = None,
    config: Path | None = None,
    json: Switch = False,
    **options: Any,
) -> None:
    """Tune optimizers and a baseline equally, and say which is better on fresh seeds.

    Parameters
    ----------
    workloads
        Names from `algoray workloads`, or a folder of results to analyse.
    optimizer
        Such as mine.py:Mine or optax.lion; repeatable.
    submission
        A built-in algorithm, file or folder; repeatable.
    set
        Hold a hyperparameter fixed for all; repeatable.
    search_space
        A file for all entrants, or ENTRANT=FILE for one; repeatable. Default: the rate alone.
    format
        Print only the tables, in this format.
    pdf
        A folder for the figures, each as wide as a paper's column.
    config
        A JSON, YAML or TOML file of these options; flags win over it.
    json
        Print the result as JSON, and nothing else, on standard output.
    """
    if json and format:
        raise UsageError(f"--json and --format {format} contradict each other. Give one.")
    options |= {"optimizer": optimizer, "submission": submission}
    options |= {"search_space": search_space, "set": set}
    with output_kept_for_json(json or bool(format)):
        found = api.compare(workloads or None, pdf=pdf, config=config, **options)
    if json:
        sys.stdout.write(strict_json(found))
    elif found.get("dry_run"):
        _print_plan(found)
    elif format:
        sys.stdout.write(found.table(format))
    else:
        _print_findings(found)
    if failed := found.get("failed"):
        raise TrialError(
            f"{len(failed)} trials failed; see {failed[0]}. --resume tries them again."
        )


def _print_plan(plan: Mapping[str, Any]) -> None:
    print(f"{', '.join(plan['entrants'])} on {', '.join(plan['workloads'])}.")
    least, most = plan["tuning_trials"]
    print(f"Each gets {least} to {most} tuning trials, and then {plan['seeds']} fresh seeds.")
    print("With the baseline's longer schedules, that is {} to {} trials.".format(*plan["trials"]))
    if plan["gpu_hours"]:
        hours = "{:,.3g} to {:,.3g} GPU hours".format(*plan["gpu_hours"])
        print(f"At the official pace they take {hours}, on {plan['gpus_per_trial']:g} GPUs each.")


def _print_findings(found: "Comparison") -> None:
    from algoray.scoring.show import verdicts

    for experiment in found.findings.experiments:
        print(f"\n{verdicts.heading(experiment)}\n")
        print_table(*verdicts.table(experiment))
        print("", *verdicts.sentences(experiment), sep="\n")
        for caveat in found["comparisons"][experiment.name]["caveats"]:
            print(f"Less fair: {caveat}")
    for note in found.get("notes", ()):
        print(f"Note: {note}")
    if found.get("stopped_by"):
        print(f"\n{found['stopped_by']} stopped it. Carry on with --resume.")
    elif out := found.get("out"):
        print(f"\nFor the figures: algoray report {shlex.quote(out)}")
