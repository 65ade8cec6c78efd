"""`algoray eval`."""

import sys
from typing import Annotated, Any, Literal

from cyclopts import Parameter

from algoray.cli.options import Switch, output_kept_for_json, with_options
from algoray.cli.tables import print_table
from algoray.runner.data import Split
from algoray.runner.options.config import RunConfig, build_config
from algoray.runner.system.files import strict_json
from algoray.trials import evaluating, saved_weights

_SPLITS: dict[str, Split] = {"train": "eval_train", "validation": "validation", "test": "test"}


@with_options(RunConfig, only=("data_dir", "device", "eval_batch_size"))
def evaluate(
    trial: str,
    *,
    split: Annotated[
        list[Literal["train", "validation", "test"]] | None,
        Parameter(consume_multiple=True, negative=()),
    ] = None,
    step: int | None = None,
    json: Switch = False,
    **options: Any,
) -> None:
    """Evaluate a trial's checkpoint, in this process. Nothing in its folder is changed.

    Parameters
    ----------
    trial
        A trial's folder, or one of the checkpoints in it.
    split
        One or more. Default: validation.
    step
        The checkpoint's step. Default: the newest with weights that were prepared for evaluation.
    json
        Print JSON instead of a table.
    """
    splits = [_SPLITS[name] for name in dict.fromkeys(split or ["validation"])]
    with output_kept_for_json(json), saved_weights.found_at(trial, step, to_evaluate=True) as found:
        checked = build_config(RunConfig, {**options, "workload": found.config.workload})
        given = {name: getattr(checked, name) for name in options}
        row = evaluating.evaluate(
            found, splits, given, lambda text: print(f"Warning: {text}", file=sys.stderr)
        )
    if json:
        print(strict_json(row), end="")
    else:
        print_table(("metric", "value"), row.items())
