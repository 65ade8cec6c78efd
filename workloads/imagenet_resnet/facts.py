"""The constants of `imagenet_resnet` and its variants."""

from dataclasses import replace
from typing import Any

from algoray.datasets.imagenet.labels import CLASSES, OFFICIAL_SIZES
from algoray.datasets.imagenet.source import ImageNet
from algoray.runner.facts import Examples, Facts, Kernels, Target
from algoray.runner.spec import LossType
from algoray.workloads.common.imagenet import (
    ATTRIBUTES,
    DIFFERENCES,
    accuracy,
    official_dataset,
    tiny,
)
from algoray.workloads.common.metrics import Means
from algoray.workloads.common.resnet import Sizes

_DATA = ImageNet(eval_train=50_176)
_MODEL = Sizes(CLASSES, (3, 4, 6, 3), bottleneck=True, downsampling_stem=True)


def _shrink(facts: Facts[Sizes]) -> Facts[Sizes]:
    return tiny(facts, replace(facts.model, blocks_per_stage=(1, 1), width=4))


def _attributes(model: Sizes) -> dict[str, Any]:
    switches = {f"use_{name}": model.activation == name for name in ("silu", "gelu")}
    return {**ATTRIBUTES, **switches, "bn_init_scale": model.bn_init_scale}


FACTS = Facts(
    name="imagenet_resnet",
    summary="ResNet-50 on ImageNet",
    target=accuracy(1 - 0.22569, 1 - 0.3440),
    budget_s=49_918,
    eval_period_s=1_996,
    step_hint=195_999,
    batch_size=1_024,
    eval_batch_size=1_024,
    examples=Examples(eval_train=_DATA.eval_train, **OFFICIAL_SIZES),
    loss_type=LossType.SOFTMAX_CROSS_ENTROPY,
    dataset=_DATA,
    metric=Means(),
    model=_MODEL,
    shrink=_shrink,
    differences=DIFFERENCES,
    official_dataset=official_dataset,
    kernels=Kernels(compile_model=True),
    supports_bf16=True,
    reference_step_s={"jax": 0.259, "pytorch": 0.300},
    attributes=_attributes(_MODEL),
)


def _variant(name: str, how: str, target: Target, batch_size: int, **changes: Any) -> Facts[Sizes]:
    model = replace(_MODEL, **changes)
    return replace(
        FACTS,
        name=f"{FACTS.name}_{name}",
        summary=f"{FACTS.summary}, with {how}",
        kind="variant",
        target=target,
        batch_size=batch_size,
        model=model,
        attributes=_attributes(model),
        reference_step_s={},
    )


WORKLOADS = (
    FACTS,
    _variant("silu", "SiLU", accuracy(0.75445, 0.6323), 512, activation="silu"),
    _variant("gelu", "GELU", accuracy(0.76765, 0.6519), 512, activation="gelu"),
    _variant(
        "large_bn_init", "large residuals", accuracy(0.76526, 0.6423), 1_024, bn_init_scale=8.0
    ),
)
