"""Finding built-in algorithms by name: each folder's `definition.py` has an `ALGORITHM`."""

import hashlib
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from algoray.algorithms import optimizer
from algoray.algorithms.algorithm import Algorithm
from algoray.runner.facts import Framework
from algoray.runner.frameworks import family
from algoray.runner.submission import Submission
from algoray.workloads.registry import base_name, find_facts


def names() -> list[str]:
    return sorted(path.parent.name for path in Path(__file__).parent.glob("*/definition.py"))


def find_algorithm(name: str) -> Algorithm:
    """Return a built-in algorithm or, for a dotted name, the one that runs any optimizer."""
    if "." in name:
        return optimizer.ALGORITHM
    found: Algorithm = importlib.import_module(f"algoray.algorithms.{name}.definition").ALGORITHM
    return found


def batch_size(name: str, workload: str) -> int:
    sizes = find_algorithm(name).batch_sizes
    return sizes.get(base_name(workload)) or find_facts(workload).batch_size


def source_sha256(name: str) -> str:
    """Return a hash of the code that makes up the algorithm."""
    here = Path(__file__).parent
    folders = dict.fromkeys([here, here / name, here / find_algorithm(name).rule])
    sources = (path.read_bytes() for folder in folders for path in sorted(folder.glob("*.py")))
    return hashlib.sha256(b"".join(sources)).hexdigest()


def built_in(name: str, framework: Framework, make: Any = None) -> Submission:
    """Return the algorithm's functions, for one trial; `make` is an optimizer from a file."""
    algorithm, prefix = find_algorithm(name), family(framework)
    if algorithm is optimizer.ALGORITHM:
        kind = importlib.import_module(f"algoray.algorithms.{prefix}_optimizer").Step
        step = kind(make or optimizer.installed_optimizer(name))
    else:
        rule = importlib.import_module(f"algoray.algorithms.{algorithm.rule}.{prefix}_rule").Rule()
        step = importlib.import_module(f"algoray.algorithms.{prefix}_step").Step(algorithm, rule)
    draw: Callable[..., Any] = lambda workload, input_queue, *_: next(input_queue)  # noqa: E731
    return Submission(
        get_batch_size=lambda workload: batch_size(name, workload),
        init_optimizer_state=step.init_optimizer_state,
        data_selection=draw,
        update_params=step.update_params,
        prepare_for_eval=getattr(step, "prepare_for_eval", None),
        shard_modes=("optimizer", "full"),
    )
