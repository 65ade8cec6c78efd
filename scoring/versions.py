"""What each version of the benchmark scores: workloads, budgets and counts.

Targets, and the budgets of version 1.0, are the workloads' own facts. The older figures are those
of mlcommons/algorithmic-efficiency (tag v0.5.0 and commit 2c90454).
"""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from algoray.runner.errors import UsageError
from algoray.runner.facts import Facts
from algoray.runner.facts import Ruleset as Ruleset
from algoray.runner.records.conditions import Target as Target

Benchmark = Literal["0.5", "0.6", "1.0"]
Method = Literal["published", "rules"]
Measure = Literal["seconds", "steps", "examples"]

TRIALS_PER_STUDY: dict[Ruleset, int] = {"external": 5, "self": 1}
_FIRST_EIGHT = (
    *("criteo1tb", "fastmri", "imagenet_resnet", "imagenet_vit"),
    *("librispeech_conformer", "librispeech_deepspeech", "ogbg", "wmt"),
)


@functools.cache
def built_in_facts(workload: str) -> Facts[Any] | None:
    """Return the facts of a workload that comes with algoray; no user's code is run."""
    from algoray.workloads import registry  # It is slow to import, and `--help` needs none of it.

    if registry.base_name(workload) not in registry.base_names() or workload.endswith(".py"):
        return None
    try:
        return registry.find_facts(workload)
    except UsageError:
        return None


@functools.cache
def target_of(workload: str) -> Target | None:
    """Return a built-in workload's validation target."""
    if (facts := built_in_facts(workload)) is None:
        return None
    return Target(facts.target.metric, facts.target.validation, facts.target.higher_is_better)


@functools.cache
def base_of(workload: str) -> str | None:
    """Return the workload of which this is a variant, if it is one."""
    from algoray.workloads import registry

    facts = built_in_facts(workload)
    return registry.base_name(workload) if facts and facts.kind == "variant" else None


@dataclass(frozen=True)
class Version:
    """One version's rules; `limits` holds the budgets and step hints that are not today's."""

    name: Benchmark
    hardware: str
    studies: int
    self_tuning_factor: float
    workloads: tuple[str, ...]
    limits: Mapping[str, tuple[int, int]] = field(default_factory=dict)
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
        facts, base = built_in_facts(workload), base_of(workload) or workload
        if facts is None or (facts.kind != "development" and base not in self.workloads):
            return None
        return self.limits.get(base, (facts.budget_s, facts.step_hint))


VERSIONS: dict[str, Version] = {
    "0.5": Version(
        "0.5",
        "8 x V100",
        studies=5,
        self_tuning_factor=3.0,
        workloads=_FIRST_EIGHT,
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
        workloads=_FIRST_EIGHT,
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
        workloads=(*_FIRST_EIGHT, "finewebedu_lm"),
    ),
}
