"""What each parameter of a PyTorch model is, from its layer's class."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from algoray.runner.spec import ParameterType as Type

_CONVOLUTION = nn.modules.conv._ConvNd
_WITH_MATRICES = (nn.Linear, nn.Bilinear, nn.RNNBase, nn.RNNCellBase)
_IN_ATTENTION = {
    "in_proj_weight": Type.ATTENTION_QKV,
    "q_proj_weight": Type.ATTENTION_Q,
    "k_proj_weight": Type.ATTENTION_K,
    "v_proj_weight": Type.ATTENTION_V,
}


def _type_in(layer: nn.Module, slot: str, parameter: torch.Tensor) -> Type:
    """Return a parameter's type; `slot` is the name that the layer's class gives it."""
    if isinstance(layer, nn.Embedding | nn.EmbeddingBag):
        return Type.EMBEDDING
    if isinstance(layer, nn.MultiheadAttention):
        return _IN_ATTENTION.get(slot, Type.ATTENTION_BIAS)
    if isinstance(layer, _CONVOLUTION):
        return Type.CONV_WEIGHT if parameter.ndim > 1 else Type.BIAS
    if isinstance(layer, _WITH_MATRICES):
        return Type.WEIGHT if parameter.ndim > 1 else Type.BIAS
    is_matrix = sum(length > 1 for length in parameter.shape) > 1
    classes = " ".join(kind.__name__ for kind in type(layer).__mro__)
    if isinstance(layer, nn.LayerNorm | nn.RMSNorm) or ("Norm" in classes and not is_matrix):
        if "BatchNorm" in classes:
            return Type.BATCH_NORM_BIAS if slot == "bias" else Type.BATCH_NORM_SCALE
        return Type.LAYER_NORM_BIAS if slot == "bias" else Type.LAYER_NORM_SCALE
    return Type.WEIGHT if is_matrix else Type.BIAS


def types_by_class(model: nn.Module) -> dict[str, Type]:
    """Return each parameter's type; a table that the output layer shares is an embedding."""
    found: dict[torch.Tensor, Type] = {}
    for layer in model.modules():
        for slot, parameter in layer.named_parameters(recurse=False):
            if found.get(parameter) != Type.EMBEDDING:
                found[parameter] = _type_in(layer, slot, parameter)
    return {name: found[parameter] for name, parameter in model.named_parameters()}


def last_layers_names(model: nn.Module, forward: Callable[[], Any]) -> list[str]:
    """Return the parameters of the last layer with a matrix that a forward pass enters."""
    types = types_by_class(model)
    names = {parameter: name for name, parameter in model.named_parameters()}
    entered: list[nn.Module] = []
    hooks = [
        layer.register_forward_pre_hook(lambda layer, _: entered.append(layer))
        for layer in model.modules()
    ]
    try:
        forward()
    finally:
        for hook in hooks:
            hook.remove()
    for layer in reversed(entered):
        own = [names[parameter] for parameter in layer.parameters(recurse=False)]
        if any(types[name] in (Type.WEIGHT, Type.CONV_WEIGHT, Type.EMBEDDING) for name in own):
            # Of the matrices that a model holds itself, the last is taken for its output.
            return own[-1:] if layer is model and len(own) > 2 else own
    return []
