"""`algoray calibrate`."""

from typing import Any

from algoray.cli.options import Notes, Switch, output_kept_for_json, with_options
from algoray.cli.tables import print_table
from algoray.runner.options.config import Options
from algoray.runner.system.files import strict_json

_OPTIONS = (
    *("framework", "out", "data_dir", "local_cache", "synthetic", "size", "precision"),
    *("workers", "devices_per_worker", "device", "nodes", "gpus_per_node", "accelerator"),
    *("in_process", "address", "wait_for_nodes", "frozen_after", "loader_workers"),
    *("loader_placement", "torch_compile", "micro_batches", "gpus_per_trial", "official_faults"),
)


@with_options(Options, only=_OPTIONS)
def calibrate(*workloads: str, json: Switch = False, **options: Any) -> None:
    """Time the baseline's step here, and keep each workload's scale for benchmark seconds.

    Parameters
    ----------
    workloads
        Names from `algoray workloads`, or `all`, or `qualification`.
    json
        Print JSON instead of a table.
    """
    from algoray.launch.bench import calibrate_all

    with output_kept_for_json(json):
        found = calibrate_all(workloads, options, Notes())
    if json:
        rows = [
            {"workload": c.setting["workload"], "scale": c.scale, **c.model_dump()} for c in found
        ]
        print(strict_json(rows), end="")
        return
    print_table(
        ("workload", "measured in", "official step, ms", "step here, ms", "scale"),
        (
            (
                c.setting["workload"],
                c.framework,
                f"{1e3 * c.official_step_s:,.4g}",
                f"{1e3 * c.step_s:,.4g}",
                f"{c.scale:.4g}",
            )
            for c in found
        ),
    )
    print("\nTrials with the same --out and these options check their scale, and then use it.")
