"""The official workload classes and their table, by which submissions tell workloads apart."""

import functools
from typing import Any, NamedTuple, NoReturn

from algoray.runner import frameworks, spec

# Officially, DeepSpeech's classes derive from the Conformer's, and it has no base of its own.
UNOFFICIAL_MODULE = "workloads.librispeech_deepspeech.workload"
_DEVELOPMENT = ("mnist", "cifar")


class _Names(NamedTuple):
    # What stands before `_jax` and `_pytorch` in the folders' names.
    folder: str
    base: str
    # With a place for a variant's part.
    pattern: str
    variants: dict[str, str]
    # The workload whose classes these derive from.
    parent: str = ""


_WORKLOADS = {
    "mnist": _Names("mnist", "BaseMnistWorkload", "Mnist{}Workload", {}),
    "cifar": _Names("cifar", "BaseCifarWorkload", "Cifar{}Workload", {}),
    "criteo1tb": _Names(
        "criteo1tb",
        "BaseCriteo1TbDlrmSmallWorkload",
        "Criteo1TbDlrmSmall{}Workload",
        {"test": "Test", "layernorm": "LayerNorm", "resnet": "ResNet", "embed_init": "EmbedInit"},
    ),
    "fastmri": _Names(
        "fastmri",
        "BaseFastMRIWorkload",
        "FastMRI{}Workload",
        {"model_size": "ModelSize", "tanh": "Tanh", "layernorm": "LayerNorm"},
    ),
    "finewebedu_lm": _Names("finewebedu_lm", "BaseLmWorkload", "Lm{}Workload", {}),
    "imagenet_resnet": _Names(
        "imagenet",
        "BaseImagenetResNetWorkload",
        "ImagenetResNet{}Workload",
        {"silu": "SiLU", "gelu": "GELU", "large_bn_init": "LargeBNScale"},
    ),
    "imagenet_vit": _Names(
        "imagenet",
        "BaseImagenetVitWorkload",
        "ImagenetVit{}Workload",
        {"glu": "Glu", "post_ln": "PostLN", "map": "Map"},
        parent="imagenet_resnet",
    ),
    "librispeech_conformer": _Names(
        "librispeech",
        "BaseLibrispeechWorkload",
        "LibriSpeechConformer{}Workload",
        {"attention_temperature": "AttentionTemperature", "layernorm": "LayerNorm", "gelu": "Gelu"},
    ),
    "librispeech_deepspeech": _Names(
        "librispeech",
        "BaseDeepspeechLibrispeechWorkload",
        "LibriSpeechDeepSpeech{}Workload",
        {"tanh": "Tanh", "no_resnet": "NoResNet", "norm_and_spec_aug": "NormAndSpecAug"},
        parent="librispeech_conformer",
    ),
    "ogbg": _Names(
        "ogbg",
        "BaseOgbgWorkload",
        "Ogbg{}Workload",
        {"gelu": "Gelu", "silu": "Silu", "model_size": "ModelSize"},
    ),
    "wmt": _Names(
        "wmt",
        "BaseWmtWorkload",
        "WmtWorkload{}",
        {"post_ln": "PostLN", "attention_temp": "AttentionTemp", "glu_tanh": "GLUTanH"},
    ),
}


class _StandIn(type):
    workloads: frozenset[str]
    framework: str | None

    def __instancecheck__(cls, value: Any) -> bool:
        return (
            isinstance(value, spec.Workload)
            and getattr(getattr(value, "facts", None), "name", None) in cls.workloads
            and cls.framework in (None, frameworks.active())
        )

    def __call__(cls, *_: Any, **__: Any) -> NoReturn:
        raise TypeError(
            f"In algoray, {cls.__name__} serves only for isinstance. Use the workload that your "
            "functions are given."
        )


def _family(base: str) -> frozenset[str]:
    """Return the workloads that are instances of this one's class."""
    own = {base, *(f"{base}_{variant}" for variant in _WORKLOADS[base].variants)}
    return frozenset(own.union(*(_family(b) for b, n in _WORKLOADS.items() if n.parent == base)))


def _table() -> dict[str, dict[str, str]]:
    """Return the official `WORKLOADS`."""
    table = {}
    for base, names in _WORKLOADS.items():
        parts = {base: "", **{f"{base}_{name}": part for name, part in names.variants.items()}}
        for workload, part in parts.items():
            table[workload] = {
                "workload_path": f"{base}/{names.folder}",
                "workload_class_name": names.pattern.format(part),
            }
    return table


def _base_workloads() -> list[str]:
    return [base for base in _WORKLOADS if base not in _DEVELOPMENT]


def get_base_workload_name(workload_name: str) -> str:
    """Return the first base workload that is part of the name, else the name.

    >>> get_base_workload_name("wmt_post_ln"), get_base_workload_name("mnist")
    ('wmt', 'mnist')
    """
    return next((base for base in _base_workloads() if base in workload_name), workload_name)


def _stand_ins(members: dict[str, frozenset[str]], framework: str | None) -> dict[str, Any]:
    return {
        name: _StandIn(name, (), {"workloads": workloads, "framework": framework})
        for name, workloads in members.items()
    }


@functools.cache
def _class_modules() -> dict[str, dict[str, Any]]:
    modules: dict[str, dict[str, Any]] = {"workloads": {}}
    for base, names in _WORKLOADS.items():
        base_module = f"workloads.{base}.workload"
        modules[f"workloads.{base}"] = {}
        modules[base_module] = _stand_ins({names.base: _family(base)}, None)
        # A framework's module also offers the classes from which its own derive.
        imported = {} if base_module == UNOFFICIAL_MODULE else modules[base_module]
        members = {names.pattern.format(""): _family(base)}
        for variant, part in names.variants.items():
            members[names.pattern.format(part)] = frozenset({f"{base}_{variant}"})
        if names.parent:
            members[_WORKLOADS[names.parent].pattern.format("")] = _family(names.parent)
        for framework in ("jax", "pytorch"):
            package = f"workloads.{base}.{names.folder}_{framework}"
            modules[package] = {}
            modules[f"{package}.workload"] = imported | _stand_ins(members, framework)
    return modules


def members_of(module: str) -> dict[str, Any] | None:
    """Return what an official module holds, named without its package; None if it is none."""
    if module == "workloads.workloads":
        # Made anew, so that what one trial does to the table does not reach the next.
        return {
            "WORKLOADS": _table(),
            "BASE_WORKLOADS": _base_workloads(),
            "get_base_workload_name": get_base_workload_name,
        }
    return _class_modules().get(module)


def official_names_of_workloads() -> list[str]:
    return sorted(_table())


def give_official_class_name(workload: Any) -> None:
    """Have `type(workload).__name__` say what it does under the official runner."""
    if entry := _table().get(workload.facts.name):
        kind: Any = type(workload)
        workload.__class__ = _subclass(kind, entry["workload_class_name"])


@functools.cache
def _subclass(kind: type, name: str) -> type:
    return type(name, (kind,), {"__module__": kind.__module__})
