"""From a bundle of files to checked functions."""

import importlib
import inspect
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from algoray.compat.code.bundle import Bundle
from algoray.compat.code.importing import imported
from algoray.compat.code.project import Project, runs_in_place
from algoray.compat.code.traits import REQUIRED, missing_function
from algoray.compat.official_names import OURS, MissingOfficialModuleError
from algoray.runner.errors import UsageError
from algoray.runner.facts import Framework
from algoray.runner.frameworks import family
from algoray.runner.submission import Submission

_BY_POSITION = {
    "get_batch_size": "workload_name",
    "get_eval_batch_size": "workload_name",
    "init_optimizer_state": "workload, model_params, model_state, hyperparameters, rng",
    "data_selection": "workload, input_queue, optimizer_state, current_param_container, "
    "model_state, hyperparameters, global_step, rng",
}
_COMMON = (
    "workload, current_param_container, current_params_types, model_state, hyperparameters, "
    "{}loss_type, optimizer_state, eval_results, global_step, rng"
)
_BY_KEYWORD = {"update_params": _COMMON.format("batch, "), "prepare_for_eval": _COMMON.format("")}


@contextmanager
def module_of(source: Bundle | Project) -> Iterator[ModuleType]:
    """Yield the module of a user's file, run from its copy and in its project."""
    with ExitStack() as stack:
        if isinstance(source, Bundle):
            scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="algoray-project-"))
            source = Project(source, None if runs_in_place(source) else Path(scratch))
        entry = source.bundle.entry
        try:
            module = stack.enter_context(imported(source))
        except MissingOfficialModuleError as error:
            raise UsageError(f"{entry} cannot be imported: {error}") from None
        except ModuleNotFoundError as error:
            raise UsageError(
                f"{entry} needs the module {error.name!r}, which is neither installed nor in its "
                f"folder or in {source.bundle.root} (ModuleNotFoundError). Run from the "
                "project's root, install the module, or list it in a requirements.txt beside the "
                "submission and add --install-requirements."
            ) from None
        except ImportError as error:
            official = {ours: name for name, ours in OURS.items()}.get(error.name or "")
            if official is None:
                raise
            raise UsageError(
                f"{entry} cannot be imported: algoray has its own algoperf.{official}, and "
                f"{str(error).partition(' from ')[0]} from it. Move that into a module of your own."
            ) from None
        yield module


@contextmanager
def loaded(source: Bundle | Project, framework: Framework) -> Iterator[Submission]:
    """Yield the submission's functions, with all that they rely on in place."""
    shims = importlib.import_module(f"algoray.compat.{family(framework)}_shims")
    with shims.applied(), module_of(source) as module:
        yield _checked(module, (source if isinstance(source, Bundle) else source.bundle).entry)


def _checked(module: ModuleType, path: Path) -> Submission:
    if absent := [name for name in REQUIRED if not callable(getattr(module, name, None))]:
        raise missing_function(path, absent)
    functions: dict[str, Any] = {}
    for name, listed in (_BY_POSITION | _BY_KEYWORD).items():
        if (function := getattr(module, name, None)) is None:
            continue
        names = listed.split(", ")
        try:
            signature = inspect.signature(function)
            if name in _BY_POSITION:
                signature.bind(*names)
            else:
                view = name == "update_params" and "train_state" in signature.parameters
                signature.bind(**dict.fromkeys(names + ["train_state"] * view))
        except TypeError as error:
            raise UsageError(
                f"{name} in {path} cannot be called as the benchmark calls it: {error}. "
                f"Give it the parameters ({listed})."
            ) from None
        functions[name] = function
    return Submission(**functions, shard_modes=tuple(getattr(module, "SHARD_MODES", ())))
