"""`algoray new`."""

import os
import re
import shlex
from pathlib import Path
from typing import Literal

from algoray.algorithms import registry, starter
from algoray.algorithms.optimizer import installed_optimizer, member, parse_reference
from algoray.algorithms.optimizer_source import read_source
from algoray.cli.options import Repeated, Switch
from algoray.compat.code.loading import module_of
from algoray.runner.errors import UsageError
from algoray.runner.facts import Framework
from algoray.runner.frameworks import default_framework
from algoray.runner.options.hyperparameters import Point, read_assignments


def new(
    name: Path,
    *,
    framework: Literal["jax", "pytorch"] | None = None,
    from_optimizer: str | None = None,
    set: Repeated = None,
    workload: Switch = False,
) -> None:
    """Write a submission to start from, which also runs under the official runner.

    Parameters
    ----------
    name
        A folder for submission.py and a search space, or one file that ends in .py.
    framework
        Default: the optimizer's, else JAX where it is installed.
    from_optimizer
        Write out what --optimizer runs: my_file.py:MyAdam, torch.optim.AdamW or optax.lion.
    set
        A hyperparameter that holds under self-tuning, as in learning_rate=3e-3; repeatable.
    workload
        Write a workload of your own instead, with a model for each framework.
    """
    target = name.expanduser()
    defaults = read_assignments(set)
    if workload and (from_optimizer or defaults):
        raise UsageError("--from-optimizer and --set are for a submission. Leave --workload out.")
    if workload:
        written = starter.write_workload(target)
        command = ["algoray", "run", str(written[0])]
    elif str(name) in registry.names():
        raise UsageError(f"{name} is a built-in algorithm. Choose another name, such as my_{name}.")
    else:
        if from_optimizer:
            written = _from_optimizer(target, from_optimizer, framework, defaults)
        else:
            written = starter.write_starter(target, framework or default_framework(), defaults)
        command = ["algoray", "run", "digits", "--submission", str(name)]
    for path in written:
        print(f"Wrote {path}")
    print(f"Try it: {shlex.join(command)}")


def _from_optimizer(
    target: Path, text: str, asked: Framework | None, defaults: Point
) -> list[Path]:
    if not (reference := parse_reference(text)):
        raise UsageError(
            f"--from-optimizer cannot be {text!r}. Give my_file.py:MyAdam, or an installed one "
            "such as torch.optim.AdamW."
        )
    source = read_source(reference)
    if not (framework := asked or source.framework):
        raise UsageError(f"It is unclear which framework {text} is for. Add --framework.")
    if source.framework not in (None, framework):
        raise UsageError(f"{text} is written for {source.framework}. Leave --framework out.")
    if not (bundle := source.bundle):
        make = installed_optimizer(source.name)
        return starter.write_from_optimizer(target, framework, reference, make, None, defaults)
    # One with a dotted name is imported by that name, as an installed one is.
    code = bundle.code[bundle.entry] if reference.in_file else None
    with module_of(bundle) as module:
        make = member(module, reference.attribute, reference.home)
        written = starter.write_from_optimizer(target, framework, reference, make, code, defaults)
    imported = sorted(os.path.relpath(path) for path in bundle.code if path != bundle.entry)
    if imported and reference.in_file:
        print(
            f"Not copied, though {reference.home} imports them: {', '.join(imported)}. "
            "Keep them in the folder from which you run the submission, or paste them into it."
        )
    if code and re.search(rb"^\s*(import|from) algoray\b", code, re.MULTILINE):
        print(f"{reference.home} imports algoray, which the official runner lacks. Take that out.")
    return written
