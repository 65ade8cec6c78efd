"""`algoray new`."""

import shlex
from pathlib import Path
from typing import Literal

from algoray.algorithms import registry
from algoray.algorithms.starter import write_starter
from algoray.runner.errors import UsageError
from algoray.runner.frameworks import default_framework


def new(name: Path, *, framework: Literal["jax", "pytorch"] | None = None) -> None:
    """Write a short submission to start from, which also runs under the official runner.

    Parameters
    ----------
    name
        A folder for submission.py and a search space, or one file that ends in .py.
    framework
        Default: JAX where it is installed.
    """
    if str(name) in registry.names():
        raise UsageError(f"{name} is a built-in algorithm. Choose another name, such as my_{name}.")
    for path in write_starter(name.expanduser(), framework or default_framework()):
        print(f"Wrote {path}")
    print(f"Try it: algoray run digits --submission {shlex.quote(str(name))}")
