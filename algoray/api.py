"""The functions of the public API."""

import importlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

from algoray.runner import frameworks, spec
from algoray.runner.facts import Framework, Size
from algoray.runner.options.config import RunConfig, build_config
from algoray.runner.records.result import Result
from algoray.typed_options import CompareOptions, PathLike, RunOptions, SweepOptions
from algoray.workloads.registry import build_workload, find_facts

if TYPE_CHECKING:
    from algoray.scoring.api import Comparison
    from algoray.trials.sweep.summary import SweepResult


def run(
    workload: str | None = None,
    framework: Framework | None = None,
    submission: PathLike | None = None,
    *,
    config: PathLike | None = None,
    quiet: bool = False,
    **options: Unpack[RunOptions],
) -> Result:
    """Train one trial and return its result; a missed target is a result, not an error.

    The options are the flags of `algoray run`, with underscores. `hparams` is a file or a dict,
    and `optimizer` may be the class or function itself.
    """
    from algoray.launch.run import run_config

    given = _given(options, workload=workload, framework=framework, submission=submission)
    return run_config(build_config(RunConfig, given, config), quiet=quiet)


def sweep(
    workloads: str | Sequence[str] | None = None,
    framework: Framework | None = None,
    submission: PathLike | Sequence[PathLike] | None = None,
    *,
    config: PathLike | None = None,
    quiet: bool = False,
    **options: Unpack[SweepOptions],
) -> "SweepResult":
    """Run the studies of these workloads, or of `all` or `qualification`.

    The options are the flags of `algoray sweep`, with underscores. `search_space` is a file, a
    list of points or a dict of ranges. A trial that fails is among the results, and raises nothing.
    """
    from algoray.launch.sweep import configure, run_sweep
    from algoray.trials.sweep.config import SweepConfig

    given = _given(options, workloads=workloads, framework=framework, submission=submission)
    return run_sweep(configure(given, config, SweepConfig), quiet=quiet)


def compare(
    workloads: PathLike | Sequence[str] | None = None,
    *,
    pdf: PathLike | None = None,
    config: PathLike | None = None,
    quiet: bool = False,
    **options: Unpack[CompareOptions],
) -> "Comparison":
    """Tune entrants and a baseline equally and judge them on fresh seeds, or analyse a folder.

    The options are the flags of `algoray compare`, with underscores.
    """
    from algoray.launch.compare import compare_given

    return compare_given(_given(options, workloads=workloads), config, pdf, quiet=quiet)


def trainable(
    workload: str,
    framework: Framework | None = None,
    submission: PathLike | None = None,
    **options: Unpack[RunOptions],
) -> Callable[[dict[str, Any]], Any]:
    """Return a trainable for your own `tune.Tuner`, whose config is the hyperparameters.

    It reports each evaluation's row, and at the end `status` and `time_to_target_s` as well.
    """
    from algoray.launch.run import trainable_of

    given = _given(options, workload=workload, framework=framework, submission=submission)
    return trainable_of(build_config(RunConfig, {"ruleset": "external", **given}))


@contextmanager
def local_ray() -> Iterator[None]:
    """Be connected to Ray as `run` would be: to `RAY_ADDRESS`, else to a private local one."""
    from algoray.cluster.connection import connected

    with connected():
        yield


def _given(options: Mapping[str, Any], **named: Any) -> dict[str, Any]:
    """Return what was really given, with each `no_x` turned into `x`."""
    given = {name: value for name, value in {**options, **named}.items() if value is not None}
    for name in [name for name in given if name.startswith("no_")]:
        given[name.removeprefix("no_")] = not given.pop(name)
    if "optimizer" in given:
        _name_optimizers(given)
    return given


def _name_optimizers(given: dict[str, Any]) -> None:
    """Replace each class or function by the text that names it."""
    from algoray.algorithms.optimizer_object import framework_of, reference_to

    def named(optimizer: Any) -> Any:
        if isinstance(optimizer, str):
            return optimizer
        if framework := framework_of(optimizer):
            given.setdefault("framework", framework)
        return reference_to(optimizer)

    found = given["optimizer"]
    given["optimizer"] = list(map(named, found)) if type(found) in (list, tuple) else named(found)


def load_workload(
    name: str,
    framework: Framework,
    *,
    size: Size = "full",
    use_specaug: bool = True,
) -> spec.Workload:
    """Return the object that submissions see; it needs neither Ray nor data.

    `use_specaug=False` turns the speech models' SpecAugment off, to compare their outputs.
    """
    facts = find_facts(name, size)
    if not use_specaug and "use_specaug" in facts.attributes:
        facts = replace(facts, attributes={**facts.attributes, "use_specaug": False})
    return build_workload(facts, framework)


def mesh() -> Any:
    """Return this process's global mesh: a JAX `Mesh` or a PyTorch `DeviceMesh`, axis `batch`."""
    family = frameworks.family(frameworks.active())
    return importlib.import_module(f"algoray.trainers.{family}_mesh").mesh()
