"""Run AlgoPerf submissions, unchanged, on anything from a laptop to a Ray cluster."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from algoray.algorithms import micro_batches
    from algoray.api import compare, load_workload, local_ray, mesh, run, sweep, trainable
    from algoray.runner import spec
    from algoray.runner.errors import AlgorayError, TrialError, UsageError
    from algoray.runner.records.result import Result
    from algoray.scoring.api import load_results, report, score
    from algoray.trainers import sharding
    from algoray.trials.saved_weights import load_checkpoint
    from algoray.trials.sweep.summary import SweepResult
    from algoray.trials.worker.user_log import log
    from algoray.workloads.custom.definition import CustomWorkload

__version__ = "0.3.0"
__all__ = [
    "AlgorayError",
    "CustomWorkload",
    "Result",
    "SweepResult",
    "TrialError",
    "UsageError",
    "compare",
    "load_checkpoint",
    "load_results",
    "load_workload",
    "local_ray",
    "log",
    "mesh",
    "micro_batches",
    "report",
    "run",
    "score",
    "sharding",
    "spec",
    "sweep",
    "trainable",
]

# Loaded on first use, so that `algoray --help` imports next to nothing.
_MODULES = {
    "micro_batches": "algoray.algorithms.micro_batches",
    "spec": "algoray.runner.spec",
    "sharding": "algoray.trainers.sharding",
}
_HOMES = {
    "CustomWorkload": "algoray.workloads.custom.definition",
    "AlgorayError": "algoray.runner.errors",
    "TrialError": "algoray.runner.errors",
    "UsageError": "algoray.runner.errors",
    "Result": "algoray.runner.records.result",
    "load_checkpoint": "algoray.trials.saved_weights",
    "load_results": "algoray.scoring.api",
    "log": "algoray.trials.worker.user_log",
    "report": "algoray.scoring.api",
    "score": "algoray.scoring.api",
    "SweepResult": "algoray.trials.sweep.summary",
}


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(_MODULES[name])
    if name in __all__:
        return getattr(importlib.import_module(_HOMES.get(name, "algoray.api")), name)
    raise AttributeError(f"module 'algoray' has no attribute {name!r}")
