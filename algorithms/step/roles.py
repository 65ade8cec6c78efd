"""Which weight is which."""

import re
from collections.abc import Mapping
from typing import Any

WEIGHT_ROLES = ("hidden", "embedding", "output", "norm", "bias")
_NORM_TYPES = ("BATCH_NORM_SCALE", "BATCH_NORM_BIAS", "LAYER_NORM_SCALE", "LAYER_NORM_BIAS")
_BIAS_TYPES = ("BIAS", "ATTENTION_BIAS")


def weight_roles(
    workload: Any, shapes: Mapping[str, tuple[int, ...]], kinds: Mapping[str, str]
) -> dict[str, str]:
    """Return each parameter's role; `kinds` has the name of its `ParameterType`."""
    if (known := getattr(workload, "parameter_roles", None)) is not None:
        return {name: known[name] for name in shapes}
    return _roles_in_official_model(shapes, kinds)


def _roles_in_official_model(
    shapes: Mapping[str, tuple[int, ...]], kinds: Mapping[str, str]
) -> dict[str, str]:
    """Return what the layers' classes give, from what the official runner tells of its models.

    Its types go by names, and its `is_output_params` is wrong or raises on three workloads.
    """
    layer_of = {name: re.sub(r"[./]?[^./]+$", "", name) for name in shapes}
    biases = {name for name in shapes if name.endswith("bias") or kinds[name] in _BIAS_TYPES}
    matrices = [
        name
        for name, shape in shapes.items()
        if len(shape) > 1 and name not in biases and not name.endswith("probe")
    ]
    layers_with_bias = {layer_of[name] for name in biases}
    layers_with_matrix = {layer_of[name] for name in matrices}
    roles = {}
    for name in shapes:
        layer = layer_of[name]
        if name in matrices:
            is_table = kinds[name] == "EMBEDDING" or name.startswith("embedding_chunk")
            is_table = is_table and layer not in layers_with_bias
            roles[name] = "embedding" if is_table else "hidden"
        elif layer not in layers_with_matrix and _is_norm_layer(layer, kinds[name]):
            roles[name] = "norm"
        else:
            roles[name] = "bias"
    if output := _official_output_matrix(matrices):
        roles[output] = "output"
    return roles


def _is_norm_layer(layer: str, kind: str) -> bool:
    return kind in _NORM_TYPES or "norm" in layer.lower() or layer.rpartition(".")[2].isdigit()


def _official_output_matrix(matrices: list[str]) -> str | None:
    if any(name.startswith(("shared_embedding", "embed/", "embed_tokens")) for name in matrices):
        return None  # The language models predict with their embedding table.
    if not any("/" in name for name in matrices):
        # PyTorch lists layers as they were made, and only these were made after the output layer.
        earlier = [name for name in matrices if not name.startswith(("up_transpose", "map."))]
        return earlier[-1] if earlier else None
    dense = [name for name in matrices if re.fullmatch(r"Dense_\d+/kernel", name)]
    last_dense = max(dense, key=lambda name: (len(name), name), default=None)
    candidates = ("head/kernel", last_dense, "Conv_0/kernel")
    return next((name for name in candidates if name in matrices), None)
