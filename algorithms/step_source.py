"""The one step's files, joined into a text that needs nothing of algoray's."""

import ast
import sys
from dataclasses import dataclass
from pathlib import Path

from algoray.runner.facts import Framework
from algoray.runner.frameworks import family

_FOLDER = Path(__file__).parent / "step"
_PACKAGE = "algoray.algorithms.step."


@dataclass(frozen=True)
class StepSource:
    imports: str
    definitions: str


def step_source(framework: Framework) -> StepSource:
    modules: set[str] = set()
    members: dict[str, set[str]] = {}
    bodies: dict[str, str] = {}

    def add(name: str) -> None:
        if name in bodies:
            return
        text = (_FOLDER / f"{name}.py").read_text()
        tree = ast.parse(text)
        imports = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
        for node in imports:
            if isinstance(node, ast.Import):
                modules.add(ast.unparse(node))
            elif (module := node.module or "").startswith(_PACKAGE):
                add(module.removeprefix(_PACKAGE))
            else:
                # All that the step takes from the runner is `spec`.
                module = "algoperf" if module == "algoray.runner" else module
                members.setdefault(module, set()).update(alias.name for alias in node.names)
        rest = "\n".join(text.splitlines()[imports[-1].end_lineno :]).strip()
        bodies[name] = f"# {ast.get_docstring(tree)}\n\n\n{rest}"

    add(f"{family(framework)}_step")
    lines = sorted(modules)
    lines += [f"from {name} import {', '.join(sorted(members[name]))}" for name in sorted(members)]
    standard = [line for line in lines if line.split()[1].split(".")[0] in sys.stdlib_module_names]
    others = [line for line in lines if line not in standard]
    return StepSource("\n".join([*standard, "", *others]), "\n\n\n".join(bodies.values()))
