"""Finding built-in algorithms by name: each folder's `definition.py` has an `ALGORITHM`."""

import hashlib
import importlib
from collections.abc import Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from algoray.algorithms.algorithm import Algorithm
from algoray.algorithms.migration import migration
from algoray.algorithms.optimizer import installed_optimizer
from algoray.algorithms.step.arguments import merged_point, trials_point
from algoray.algorithms.step.passes import data_selection
from algoray.algorithms.step.recipe import check_hyperparameter
from algoray.algorithms.step.refusal import RefusalError
from algoray.runner.errors import UsageError
from algoray.runner.facts import Framework
from algoray.runner.frameworks import family
from algoray.runner.submission import Submission
from algoray.workloads.registry import base_name, find_facts

_HERE = Path(__file__).parent


def names() -> list[str]:
    return sorted(path.parent.name for path in _HERE.glob("*/definition.py"))


def is_built_in(name: str) -> bool:
    """Tell a built-in algorithm from an optimizer, whose name has a dot."""
    return "." not in name


def find_algorithm(name: str) -> Algorithm:
    found: Algorithm = importlib.import_module(f"algoray.algorithms.{name}.definition").ALGORITHM
    return found


def batch_size(name: str, workload: str) -> int:
    sizes = find_algorithm(name).batch_sizes if is_built_in(name) else {}
    return sizes.get(base_name(workload)) or find_facts(workload).batch_size


def source_sha256(name: str) -> str:
    """Return a hash of our code that makes up the algorithm."""
    folders = [_HERE, _HERE / "step"]
    if is_built_in(name):
        folders += [_HERE / name, _HERE / find_algorithm(name).optimizer.partition(".")[0]]
    files = (path for folder in dict.fromkeys(folders) for path in sorted(folder.glob("*.py")))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def check_point(name: str, framework: Framework, point: Mapping[str, Any]) -> None:
    """Refuse hyperparameters as far as that can be done without importing a framework."""
    try:
        if is_built_in(name):
            find_algorithm(name).point(point, framework, on_benchmark=False)
        elif "learning_rate" in (merged := merged_point({}, point)):
            check_hyperparameter("learning_rate", merged["learning_rate"])
    except RefusalError as error:
        raise UsageError(f"{name}: {error}") from None


def step_module(framework: Framework) -> ModuleType:
    return importlib.import_module(f"algoray.algorithms.step.{family(framework)}_step")


def optimizer_of(name: str, framework: Framework) -> Any:
    """Return the function of a built-in algorithm's optimizer, or an installed optimizer."""
    if not is_built_in(name):
        return installed_optimizer(name)
    folder, _, function = find_algorithm(name).optimizer.partition(".")
    module = f"algoray.algorithms.{folder}.{family(framework)}_optimizer"
    return getattr(importlib.import_module(module), function)


def built_in(name: str, framework: Framework, make: Any = None) -> Submission:
    """Return the one step as a submission; `make` is an optimizer from a file."""
    step, make = step_module(framework), make or optimizer_of(name, framework)
    algorithm = find_algorithm(name) if is_built_in(name) else None

    def init_optimizer_state(
        workload: Any, params: Any, model_state: Any, hyperparameters: Any, rng: Any
    ) -> Any:
        if algorithm:
            on_benchmark = workload.facts.differences is not None
            given = trials_point(workload, make, {}, hyperparameters)
            if workload.default_dropout_rate is None:
                given.setdefault("dropout_rate", None)  # The user's model keeps its own.
            hyperparameters = algorithm.point(given, framework, on_benchmark)
        return step.initial_state(make, {}, workload, params, model_state, hyperparameters)

    return Submission(
        get_batch_size=lambda workload: batch_size(name, workload),
        init_optimizer_state=init_optimizer_state,
        data_selection=data_selection,
        update_params=step.update_params,
        prepare_for_eval=step.prepare_for_eval,
        shard_modes=("optimizer", "full"),
        migration=migration(make, algorithm, framework, init_optimizer_state),
    )
