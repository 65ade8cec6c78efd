"""The official workload classes, as far as submissions use them: with `isinstance`."""

import functools
from typing import Any, NamedTuple, NoReturn

from algoray.runner import frameworks, spec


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


@functools.cache
def _modules() -> dict[str, dict[str, type]]:
    def stand_ins(members: dict[str, frozenset[str]], framework: str | None) -> dict[str, type]:
        return {
            name: _StandIn(name, (), {"workloads": workloads, "framework": framework})
            for name, workloads in members.items()
        }

    modules: dict[str, dict[str, type]] = {"workloads": {}}
    for base, names in _WORKLOADS.items():
        modules[f"workloads.{base}"] = {}
        modules[f"workloads.{base}.workload"] = stand_ins({names.base: _family(base)}, None)
        members = {names.pattern.format(""): _family(base)}
        for variant, part in names.variants.items():
            members[names.pattern.format(part)] = frozenset({f"{base}_{variant}"})
        for framework in ("jax", "pytorch"):
            package = f"workloads.{base}.{names.folder}_{framework}"
            modules[package] = {}
            modules[f"{package}.workload"] = stand_ins(members, framework)
    return modules


def classes_in(module: str) -> dict[str, type] | None:
    """Return the classes of an official module, named without its package; None if it is none."""
    return _modules().get(module)


def official_names_of_workloads() -> list[str]:
    return sorted(set().union(*map(_family, _WORKLOADS)))
