"""What submissions import as `param_utils`; each function loads only its own framework."""

import importlib
from typing import Any


def _workload(family: str) -> Any:
    return importlib.import_module(f"algoray.workloads.common.{family}_workload")


def jax_param_shapes(params: Any) -> Any:
    return _workload("jax").shapes_of(params)


def jax_param_types(param_shapes: Any) -> Any:
    return _workload("jax").types_of(param_shapes)


def pytorch_param_shapes(model: Any) -> Any:
    return _workload("torch").shapes_of(model)


def pytorch_param_types(param_shapes: Any) -> Any:
    return _workload("torch").types_of(param_shapes)
