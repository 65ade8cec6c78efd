"""The benchmark's rules for a parameter's type, which go by parts of its name."""

from collections.abc import Sequence

from algoray.runner.spec import ParameterType as Type

_BATCH_NORM = (Type.BATCH_NORM_SCALE, Type.BATCH_NORM_BIAS)
_LAYER_NORM = (Type.LAYER_NORM_SCALE, Type.LAYER_NORM_BIAS)


def _first(name: str, *cases: tuple[bool, Type]) -> Type:
    for applies, kind in cases:
        if applies:
            return kind
    raise ValueError(f"The parameter {name!r} fits none of the benchmark's types.")


def pytorch_type(name: str) -> Type:
    """Return the type of a parameter, given its dotted name on the bare module.

    >>> pytorch_type("layer1.0.bn1.weight").name
    'BATCH_NORM_SCALE'
    """

    def has(*parts: str) -> bool:
        return any(part in name for part in parts)

    if has("bn", "norm", "ln"):
        scale, bias = _BATCH_NORM if has("bn") else _LAYER_NORM
        return _first(name, (has("weight", "scale"), scale), (has("bias"), bias))
    if has("conv"):
        return Type.BIAS if has("bias") else Type.CONV_WEIGHT
    if has("embed") and has("weight"):
        return Type.EMBEDDING
    if has("attn", "attention"):
        return _first(
            name,
            (has("bias"), Type.ATTENTION_BIAS),
            (has("in_proj", "qkv"), Type.ATTENTION_QKV),
            (has("kv_proj"), Type.ATTENTION_KV),
            (has("k_proj", "key"), Type.ATTENTION_K),
            (has("q_proj", "query"), Type.ATTENTION_Q),
            (has("v_proj", "value"), Type.ATTENTION_V),
            (has("out") and has("weight"), Type.ATTENTION_OUT),
            (has("scale"), Type.WEIGHT),
        )
    return Type.BIAS if has("bias") else Type.WEIGHT


def flax_type(keys: Sequence[str]) -> Type:
    """Return the type of a parameter, given the keys that lead to it.

    >>> flax_type(["Conv_0", "kernel"]).name
    'CONV_WEIGHT'
    """
    name = "/".join(keys)
    path, _, leaf = name.lower().rpartition("/")
    for marks, (scale, bias) in (
        (("batchnorm", "bn"), _BATCH_NORM),
        (("layernorm", "ln"), _LAYER_NORM),
    ):
        if any(mark in path for mark in marks):
            return _first(name, (leaf == "scale", scale), (leaf == "bias", bias))
    kernel = leaf == "kernel"
    if "conv" in path:
        return Type.BIAS if "bias" in leaf else Type.CONV_WEIGHT
    if "embedding" in leaf or ("embedding" in path and kernel):
        return Type.EMBEDDING
    if "attention" in path:
        return _first(
            name,
            (leaf == "bias", Type.ATTENTION_BIAS),
            (kernel and "key" in path, Type.ATTENTION_K),
            (kernel and "query" in path, Type.ATTENTION_Q),
            (kernel and "value" in path, Type.ATTENTION_V),
            (kernel and "out" in path, Type.ATTENTION_OUT),
            ("scale" in leaf, Type.WEIGHT),
            ("in_proj_weight" in leaf, Type.ATTENTION_QKV),
        )
    return Type.BIAS if "bias" in leaf else Type.WEIGHT


def role_of(kind: Type, is_output: bool) -> str:
    """Return the role of a parameter whose type has come from its layer's class."""
    if kind == Type.EMBEDDING:
        return "embedding"
    if kind in (*_BATCH_NORM, *_LAYER_NORM):
        return "norm"
    if kind in (Type.BIAS, Type.ATTENTION_BIAS):
        return "bias"
    return "output" if is_output else "hidden"
