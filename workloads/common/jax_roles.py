"""What each parameter of a Flax model is, from its layer's class."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
from flax import linen as nn
from jax.extend.core import Var

from algoray.runner.spec import ParameterType as Type

# Each layer's class by its path, in the order in which the layers were last entered.
Layers: TypeAlias = dict[tuple[str, ...], type]
_CONVOLUTIONS = (nn.Conv, nn.ConvLocal, nn.ConvTranspose)
_IN_ATTENTION = {
    "query": Type.ATTENTION_Q,
    "key": Type.ATTENTION_K,
    "value": Type.ATTENTION_V,
    "out": Type.ATTENTION_OUT,
}


@contextlib.contextmanager
def recorded_layers() -> Iterator[Layers]:
    layers: Layers = {}

    def record(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        if context.module.scope is not None and context.method_name != "setup":
            layers.pop(context.module.path, None)
            layers[context.module.path] = type(context.module)
        return method(*args, **kwargs)

    with nn.intercept_methods(record):
        yield layers


def _type_at(keys: tuple[str, ...], shape: tuple[int, ...], layers: Layers) -> Type:
    """Return a parameter's type; its last key is the name that the layer's class gives it."""
    layer, slot = layers.get(keys[:-1], object), keys[-1]
    if issubclass(layer, nn.Embed):
        return Type.EMBEDDING
    if issubclass(layer, _CONVOLUTIONS):
        return Type.BIAS if slot == "bias" else Type.CONV_WEIGHT
    if issubclass(layer, nn.Dense | nn.DenseGeneral | nn.Einsum):
        parent = layers.get(keys[:-2], object)
        if issubclass(parent, nn.MultiHeadDotProductAttention):
            return Type.ATTENTION_BIAS if slot == "bias" else _IN_ATTENTION[keys[-2]]
        return Type.BIAS if slot == "bias" else Type.WEIGHT
    is_matrix = sum(length > 1 for length in shape) > 1
    classes = " ".join(kind.__name__ for kind in layer.__mro__)
    if issubclass(layer, nn.LayerNorm | nn.RMSNorm) or ("Norm" in classes and not is_matrix):
        if "BatchNorm" in classes:
            return Type.BATCH_NORM_BIAS if slot == "bias" else Type.BATCH_NORM_SCALE
        return Type.LAYER_NORM_BIAS if slot == "bias" else Type.LAYER_NORM_SCALE
    return Type.WEIGHT if is_matrix else Type.BIAS


def _keys(path: Any) -> tuple[str, ...]:
    return tuple(str(part.key) for part in path)


def types_by_class(params: Any, layers: Layers) -> Any:
    """Return the tree with a `ParameterType` for each parameter."""
    return jax.tree.map_with_path(lambda path, w: _type_at(_keys(path), w.shape, layers), params)


def by_name(tree: Any) -> dict[str, Any]:
    return {"/".join(_keys(path)): leaf for path, leaf in jax.tree.leaves_with_path(tree)}


def last_layer(types: Mapping[str, Type], layers: Layers) -> str | None:
    """Return the path of the last layer with a matrix that was entered."""
    with_matrix = (Type.WEIGHT, Type.CONV_WEIGHT, Type.EMBEDDING)
    owners = {name.rpartition("/")[0] for name, kind in types.items() if kind in with_matrix}
    return next((path for path in map("/".join, reversed(layers)) if path in owners), None)


def without_gradient(outputs: Callable[[Any], Any], params: Any) -> frozenset[str]:
    """Return the parameters by which the outputs have no derivative."""

    def derivative(point: Any, along: Any) -> Any:
        # Unlike `jvp`, this also differentiates what has a rule for its gradient alone.
        _, pull_back = jax.vjp(outputs, point)
        return pull_back(along)[0]

    jaxpr = jax.make_jaxpr(derivative)(params, jax.eval_shape(outputs, params)).jaxpr
    moved = set(jaxpr.invars[len(jax.tree.leaves(params)) :])
    for equation in jaxpr.eqns:
        if any(isinstance(one, Var) and one in moved for one in equation.invars):
            moved.update(equation.outvars)
    gradients = zip(by_name(params), jaxpr.outvars, strict=True)
    return frozenset(name for name, one in gradients if not (isinstance(one, Var) and one in moved))
