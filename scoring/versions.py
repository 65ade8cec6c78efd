"""What each version of the benchmark scores: workloads, targets, budgets and counts.

The figures are those of mlcommons/algorithmic-efficiency (tag v0.5.0, commits 2c90454 and
5849117) and mlcommons/submissions_algorithms (commit 12c8e4e).
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Benchmark = Literal["0.5", "0.6", "1.0"]
Ruleset = Literal["external", "self"]
Method = Literal["published", "rules"]
Measure = Literal["seconds", "steps", "examples"]

TRIALS_PER_STUDY: dict[Ruleset, int] = {"external": 5, "self": 1}


@dataclass(frozen=True)
class Target:
    """A value of a validation metric; equality reaches it."""

    metric: str
    value: float
    higher_is_better: bool


_BASE_TARGETS = {
    "criteo1tb": Target("loss", 0.123735, False),
    "fastmri": Target("ssim", 0.723653, True),
    "imagenet_resnet": Target("accuracy", 0.77431, True),
    "imagenet_vit": Target("accuracy", 0.77309, True),
    "librispeech_conformer": Target("wer", 0.085884, False),
    "librispeech_deepspeech": Target("wer", 0.119936, False),
    "ogbg": Target("mean_average_precision", 0.28098, True),
    "wmt": Target("bleu", 30.8491, True),
    "finewebedu_lm": Target("ppl", 22.2995, False),
    "mnist": Target("accuracy", 0.97, True),
    "cifar": Target("accuracy", 0.85, True),
}
_VARIANT_VALUES = {
    "criteo1tb": {"layernorm": 0.123757, "embed_init": 0.129657, "resnet": 0.12415},
    "fastmri": {"model_size": 0.723559, "tanh": 0.71784, "layernorm": 0.723284},
    "imagenet_resnet": {"silu": 0.75445, "gelu": 0.76765, "large_bn_init": 0.76526},
    "imagenet_vit": {"glu": 0.75738, "post_ln": 0.75312, "map": 0.77113},
    "librispeech_conformer": {
        "attention_temperature": 0.109977,
        "layernorm": 0.09731,
        "gelu": 0.094114,
    },
    "librispeech_deepspeech": {
        "tanh": 0.150883,
        "no_resnet": 0.131564,
        "norm_and_spec_aug": 0.14342,
    },
    "ogbg": {"gelu": 0.27771, "silu": 0.282178, "model_size": 0.269446},
    "wmt": {"post_ln": 30.0779, "attention_temp": 29.3379, "glu_tanh": 29.5779},
}
BASE_OF = {f"{base}_{name}": base for base, names in _VARIANT_VALUES.items() for name in names}
TARGETS = _BASE_TARGETS | {
    f"{base}_{name}": Target(
        _BASE_TARGETS[base].metric, value, _BASE_TARGETS[base].higher_is_better
    )
    for base, values in _VARIANT_VALUES.items()
    for name, value in values.items()
}
_DEVELOPMENT_LIMITS = {"mnist": (60, 7_813), "cifar": (3_600, 4_883)}


@dataclass(frozen=True)
class Version:
    """One version's rules; `limits` holds each base workload's budget and step hint."""

    name: Benchmark
    hardware: str
    studies: int
    self_tuning_factor: float
    limits: Mapping[str, tuple[int, int]]
    held_out: tuple[str, ...] = ()

    def budget_s(self, workload: str, ruleset: Ruleset) -> float | None:
        """Return the seconds a trial may spend, or None if this version lacks the workload.

        >>> VERSIONS["1.0"].budget_s("ogbg_gelu", "self")
        16954.5
        """
        limits = self._limits(workload)
        return limits and limits[0] * (self.self_tuning_factor if ruleset == "self" else 1.0)

    def step_hint(self, workload: str) -> int | None:
        """Return the workload's step hint, or None if this version lacks the workload."""
        limits = self._limits(workload)
        return limits and limits[1]

    def _limits(self, workload: str) -> tuple[int, int] | None:
        return self.limits.get(BASE_OF.get(workload, workload)) or _DEVELOPMENT_LIMITS.get(workload)


VERSIONS: dict[str, Version] = {
    "0.5": Version(
        "0.5",
        "8 x V100",
        studies=5,
        self_tuning_factor=3.0,
        limits={
            "criteo1tb": (7_703, 10_666),
            "fastmri": (8_859, 36_189),
            "imagenet_resnet": (63_008, 186_666),
            "imagenet_vit": (77_520, 186_666),
            "librispeech_conformer": (61_068, 80_000),
            "librispeech_deepspeech": (55_506, 48_000),
            "ogbg": (18_477, 80_000),
            "wmt": (48_151, 133_333),
        },
        held_out=(
            "criteo1tb_embed_init",
            "fastmri_tanh",
            "imagenet_resnet_large_bn_init",
            "librispeech_conformer_layernorm",
            "ogbg_model_size",
            "wmt_glu_tanh",
        ),
    ),
    "0.6": Version(
        "0.6",
        "8 x V100",
        studies=3,
        self_tuning_factor=1.5,
        limits={
            "criteo1tb": (7_703, 10_666),
            "fastmri": (4_430, 18_094),
            "imagenet_resnet": (66_159, 195_999),
            "imagenet_vit": (69_768, 167_999),
            "librispeech_conformer": (58_015, 76_000),
            "librispeech_deepspeech": (44_405, 38_400),
            "ogbg": (12_011, 52_000),
            "wmt": (43_336, 120_000),
        },
    ),
    "1.0": Version(
        "1.0",
        "4 x A100 40 GB",
        studies=3,
        self_tuning_factor=1.5,
        limits={
            "criteo1tb": (8_915, 10_666),
            "fastmri": (2_745, 18_094),
            "imagenet_resnet": (49_918, 195_999),
            "imagenet_vit": (64_292, 167_999),
            "librispeech_conformer": (43_680, 76_000),
            "librispeech_deepspeech": (36_949, 38_400),
            "ogbg": (11_303, 52_000),
            "wmt": (16_114, 120_000),
            "finewebedu_lm": (31_967, 72_000),
        },
    ),
}
