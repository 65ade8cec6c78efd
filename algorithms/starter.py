"""Writing a short file to start from: a submission, which also runs officially, or a workload."""

import inspect
import json
import re
import string
import symtable
from collections.abc import Mapping
from importlib.util import decode_source
from pathlib import Path

from algoray.algorithms import optimizer
from algoray.algorithms.algorithm import choice, log_range
from algoray.runner.errors import UsageError
from algoray.runner.facts import Framework
from algoray.workloads.registry import base_name, base_names

SEARCH_SPACE = "tuning_search_space.json"
_TEMPLATES = Path(__file__).parent / "templates"
_PARAMETERS = (
    "workload current_param_container current_params_types model_state hyperparameters batch "
    "loss_type optimizer_state eval_results global_step rng train_state=None"
)
_SPACE = {
    "learning_rate": log_range(1e-4, 1e-2),
    "weight_decay": log_range(0.005, 1.0),
    "warmup_factor": choice(0.02, 0.05),
}


def _filled(template: str, **parts: object) -> str:
    return string.Template((_TEMPLATES / f"{template}.py.in").read_text()).substitute(parts)


def _submission(framework: Framework, what: str, make: str, imports: str = "") -> str:
    return _filled(
        framework,
        what=what,
        imports=imports,
        common=_filled("common"),
        make_optimizer=make,
        parameters="\n".join(f"    {name}," for name in _PARAMETERS.split()),
    )


def write_starter(target: Path, framework: Framework) -> list[Path]:
    """Write one file if the target ends in `.py`, else a folder with a search space too."""
    source = _submission(framework, "AdamW", _filled(f"{framework}_adamw"))
    return _write_submission(target, source, _SPACE)


def write_from_optimizer(
    target: Path, framework: Framework, reference: optimizer.Reference, code: bytes | None
) -> list[Path]:
    """Write the built-in step around this optimizer; the code of a file of one's own goes first."""
    name = reference.attribute if code else f"{reference.home}.{reference.attribute}"
    make = _filled(
        f"{framework}_optimizer",
        optimizer=name,
        arguments=inspect.getsource(optimizer.optimizer_arguments),
        warmup_factor=optimizer.ALGORITHM.default["warmup_factor"],
    )
    imports = "import inspect\nimport types\nfrom typing import Any\n"
    if not code and reference.home not in ("optax", "torch.optim"):
        imports += f"import {reference.home}\n"
    source = _submission(framework, reference.attribute, make, imports)
    if code:
        # The written step injects the rate itself, and runs where nothing of ours can check it.
        if b"inject_hyperparams(" in code:
            raise optimizer.rate_in_state(reference.attribute)
        if clashes := _redefined(decode_source(code), reference.attribute, source):
            raise UsageError(
                f"{reference.home} uses {', '.join(clashes)}, which the submission around it "
                "would define again. Choose other names in that file."
            )
        _, _, without_docstring = source.partition("\n")
        source = f"{decode_source(code).rstrip()}\n\n\n# The submission.\n{without_docstring}"
    return _write_submission(target, source, optimizer.ALGORITHM.search_space)


def _redefined(own: str, wanted: str, added: str) -> list[str]:
    """Return the globals that the user's code needs later, and that the added code rebinds."""
    theirs, ours = (symtable.symtable(text, "submission", "exec") for text in (own, added))
    needed, scopes = {wanted}, theirs.get_children()
    for scope in scopes:
        scopes += scope.get_children()
        needed |= {name.get_name() for name in scope.get_symbols() if name.is_global()}
    both = needed.intersection(theirs.get_identifiers(), ours.get_identifiers())
    return [
        name
        for name in sorted(both)
        if ours.lookup(name).is_assigned()
        or (ours.lookup(name).is_imported() and theirs.lookup(name).is_assigned())
    ]


def write_workload(target: Path) -> list[Path]:
    """Write a workload's file, named after the target."""
    target = target if target.suffix == ".py" else target.with_name(f"{target.name}.py")
    name = re.sub(r"[^a-z0-9]+", "_", target.stem.lower())
    if not name[:1].isalpha() or base_name(name) in base_names():
        name = f"my_{name}"
    return _write(target, {target: _filled("workload", name=name)})


def _write_submission(target: Path, source: str, space: object) -> list[Path]:
    if target.suffix == ".py":
        return _write(target, {target: source})
    listed = json.dumps(space, indent=2) + "\n"
    return _write(target, {target / "submission.py": source, target / SEARCH_SPACE: listed})


def _write(target: Path, files: Mapping[Path, str]) -> list[Path]:
    if existing := next((path for path in files if path.exists()), None):
        raise UsageError(f"{existing} exists already. Choose another name.")
    try:
        for path, text in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(
            f"Cannot write {target}: {error.strerror}. Choose another place."
        ) from None
    return list(files)
