"""What submissions import as `random_utils`: the keys of the trial's framework."""

import importlib
from typing import Any

from algoray.runner import frameworks


def _keys() -> Any:
    in_jax = frameworks.active() == "jax"
    return importlib.import_module("jax.random" if in_jax else "algoray.trainers.numpy_keys")


def PRNGKey(seed: int) -> Any:
    return _keys().PRNGKey(seed)


def split(seed: Any, num: int = 2) -> Any:
    return _keys().split(seed, num)


def fold_in(seed: Any, data: int) -> Any:
    return _keys().fold_in(seed, data)
