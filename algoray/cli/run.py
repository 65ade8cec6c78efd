"""`algoray run`."""

from pathlib import Path
from typing import Any

from algoray import api
from algoray.cli.options import Repeated, Switch, output_kept_for_json, with_options
from algoray.runner.options.config import RunConfig


@with_options(RunConfig, without=("model_sizes",))
def run(
    workload: str | None = None,
    *,
    hparams: Path | None = None,
    set: Repeated = None,
    config: Path | None = None,
    json: Switch = False,
    **options: Any,
) -> None:
    """Train one submission on one workload, on the benchmark's clock.

    Parameters
    ----------
    workload
        One of `algoray workloads`.
    hparams
        A JSON or YAML file with one flat object of hyperparameters.
    set
        One hyperparameter, as in learning_rate=3e-3, over any file's value; repeatable.
    config
        A JSON, YAML or TOML file of these options; flags win over it.
    json
        Print the result as JSON, and nothing else, on standard output.
    """
    from algoray.trials.driver.console import summary

    options |= {"hparams": hparams, "set": set}
    with output_kept_for_json(json):
        result = api.run(workload, config=config, **options)
    print(result.to_json().rstrip() if json else summary(result))
