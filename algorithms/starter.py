"""Writing a file to start from: a submission, which also runs officially, or a workload."""

import ast
import importlib
import json
import re
import string
import symtable
from collections.abc import Mapping
from importlib.util import decode_source
from pathlib import Path
from typing import Any

from algoray.algorithms.algorithm import choice, log_range
from algoray.algorithms.optimizer import Reference, installed_optimizer
from algoray.algorithms.step.arguments import OptimizerCall, merged_point
from algoray.algorithms.step.refusal import RefusalError
from algoray.algorithms.step_source import step_source
from algoray.runner.errors import UsageError
from algoray.runner.facts import Framework
from algoray.workloads.registry import all_facts, base_name, base_names, find_facts

SEARCH_SPACE = "tuning_search_space.json"
_TEMPLATES = Path(__file__).parent / "templates"
_ADAMW = {"jax": "optax.adamw", "pytorch": "torch.optim.AdamW"}
_ADAMW_DEFAULTS = {"learning_rate": 2e-3, "weight_decay": 0.1, "warmup_factor": 0.02}
_ADAMW_SPACE = {
    "learning_rate": log_range(1e-4, 1e-2),
    "weight_decay": log_range(0.005, 1.0),
    "warmup_factor": choice(0.02, 0.05),
}
_CODING_LINE = re.compile(r"\A((?:.*\n)??[ \t\f]*#.*?coding[:=][ \t]*)[-\w.]+")


def _filled(template: str, **parts: object) -> str:
    return string.Template((_TEMPLATES / f"{template}.py.in").read_text()).substitute(parts)


def _as_lines(values: Mapping[str, Any], indent: str) -> str:
    entries = "".join(f'{indent}    "{name}": {value!r},\n' for name, value in values.items())
    return f"{{\n{entries}{indent}}}" if values else "{}"


def _submission(
    framework: Framework, optimizer: str, defaults: Mapping[str, Any], module: str | None = None
) -> str:
    step = step_source(framework)
    # The official runner asks for a variant's base if it is not listed.
    sizes = {
        facts.name: facts.batch_size
        for facts in all_facts()
        if facts.kind != "variant"
        or facts.batch_size != find_facts(base_name(facts.name)).batch_size
    }
    head = _filled(
        "submission",
        optimizer=optimizer,
        defaults=_as_lines(defaults, ""),
        batch_sizes=_as_lines(sizes, "    "),
    )
    imports = step.imports
    if module and module not in ("optax", "torch.optim"):
        imports += f"\nimport {module}"
    return f"{imports}\n\n{head}\n\n{step.definitions}\n"


def write_starter(
    target: Path, framework: Framework, defaults: Mapping[str, Any] = {}
) -> list[Path]:
    """Write AdamW: one file if the target ends in `.py`, else a folder with a search space too."""
    if defaults:
        _checked_call(installed_optimizer(_ADAMW[framework]), framework, defaults)
    source = _submission(framework, _ADAMW[framework], merged_point(_ADAMW_DEFAULTS, defaults))
    return _write_submission(target, source, _ADAMW_SPACE)


def _checked_call(make: Any, framework: Framework, defaults: Mapping[str, Any]) -> OptimizerCall:
    """Return how the step will call the optimizer, or refuse the defaults as it would."""
    try:
        call = OptimizerCall(make, merged_point({}, defaults), framework == "pytorch")
        call.recipe()
    except RefusalError as error:
        raise UsageError(str(error)) from None
    return call


def _space_around_own_rate(make: Any, framework: Framework, call: OptimizerCall) -> Any:
    if call.rate_name is None:
        return [{}]
    rate = call.peak
    if rate is None and framework == "pytorch":
        base = importlib.import_module("algoray.algorithms.torch_base")
        rate = base.rate_of_first_group(make, call.arguments)
    rate = rate or (1.0 if "linesearch" in call.defaults else 1e-3)
    return {"learning_rate": log_range(float(f"{rate / 10:.6g}"), float(f"{rate * 10:.6g}"))}


def write_from_optimizer(
    target: Path,
    framework: Framework,
    reference: Reference,
    make: Any,
    code: bytes | None,
    defaults: Mapping[str, Any],
) -> list[Path]:
    """Write the step around this optimizer; the code of a file of one's own goes first."""
    space = _space_around_own_rate(make, framework, _checked_call(make, framework, defaults))
    if code is None:
        name = f"{reference.home}.{reference.attribute}"
        return _write_submission(
            target, _submission(framework, name, defaults, reference.home), space
        )
    source = _submission(framework, reference.attribute, defaults)
    # The copy is written as UTF-8, whatever the original declares.
    own = _CODING_LINE.sub(r"\1utf-8", decode_source(code))
    if clashes := _redefined(own, reference.attribute, source):
        raise UsageError(
            f"{reference.home} uses {', '.join(clashes)}, which the submission around it "
            "would define again. Choose other names in that file."
        )
    return _write_submission(target, f"{own.rstrip()}\n\n\n{source}", space)


def _imported(source: str) -> dict[str, str]:
    """Return what each name that the file imports stands for."""
    found = {}
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            for alias in node.names:
                package = alias.name.partition(".")[0]
                found[alias.asname or package] = alias.name if alias.asname else package
        elif isinstance(node, ast.ImportFrom):
            # These two modules have the same classes.
            module = "typing" if node.module == "collections.abc" else node.module
            found |= {a.asname or a.name: f"{module}.{a.name}" for a in node.names}
    return found


def _redefined(own: str, wanted: str, added: str) -> list[str]:
    """Return the globals that the user's code needs later, and that the added code rebinds."""
    theirs, ours = (symtable.symtable(text, "submission", "exec") for text in (own, added))
    needed, scopes = {wanted}, theirs.get_children()
    for scope in scopes:
        scopes += scope.get_children()
        needed |= {name.get_name() for name in scope.get_symbols() if name.is_global()}
    their_imports, our_imports = _imported(own), _imported(added)

    def is_bound(table: symtable.SymbolTable, name: str) -> bool:
        if name not in table.get_identifiers():
            return False
        return table.lookup(name).is_assigned() or table.lookup(name).is_imported()

    return [
        name
        for name in sorted(needed)
        if is_bound(theirs, name)
        and is_bound(ours, name)
        and their_imports.get(name, "theirs") != our_imports.get(name, "ours")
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
