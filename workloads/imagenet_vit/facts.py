"""The constants of `imagenet_vit` and its variants."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from algoray.datasets.imagenet.geometry import SIDE
from algoray.datasets.imagenet.labels import OFFICIAL_SIZES
from algoray.datasets.imagenet.source import ImageNet
from algoray.runner.facts import Difference, Examples, Facts, Kernels, Target
from algoray.runner.spec import LossType
from algoray.workloads.common.imagenet import (
    ATTRIBUTES,
    DIFFERENCES,
    TINY_SIDE,
    accuracy,
    official_dataset,
    tiny,
)
from algoray.workloads.common.metrics import Means

EPSILON = 1e-6
_DATA = ImageNet(eval_train=51_200, randaugment_and_mixup=True)


@dataclass(frozen=True)
class Sizes:
    """A vision transformer without a class token."""

    side: int = SIDE
    patch: int = 16
    width: int = 384
    depth: int = 12
    heads: int = 6
    mlp_width: int = 1_536
    use_glu: bool = False
    use_post_layer_norm: bool = False
    use_map: bool = False

    def positions(self) -> NDArray[np.float32]:
        """Return the fixed vector that is added to each token."""
        across = self.side // self.patch
        row_T, column_T = np.divmod(np.arange(across**2), across)
        omega_K = 10_000.0 ** -np.linspace(0, 1, self.width // 4)
        angles = np.outer(column_T, omega_K), np.outer(row_T, omega_K)
        waves = [wave(angle_TK) for angle_TK in angles for wave in (np.sin, np.cos)]
        return np.concatenate(waves, axis=1, dtype=np.float32)


def _shrink(facts: Facts[Sizes]) -> Facts[Sizes]:
    model = replace(facts.model, side=TINY_SIDE, patch=8, width=16, depth=1, heads=2, mlp_width=32)
    return tiny(facts, model)


_DIFFERENCES = (
    *DIFFERENCES,
    Difference(
        "training",
        official="RandAugment's Solarize inverts, and its Contrast pivots on 196",
        ours="RandAugment is that of the PyTorch pipeline",
        framework="jax",
        only_fixed=True,
    ),
    Difference(
        "training",
        official="mixup pairs examples within each of the four GPUs' shares",
        ours="mixup pairs examples across the global batch",
        framework="pytorch",
        only_fixed=True,
    ),
)

FACTS = Facts(
    name="imagenet_vit",
    summary="ViT-S/16 on ImageNet",
    target=accuracy(1 - 0.22691, 1 - 0.3481),
    budget_s=64_292,
    eval_period_s=2_571,
    step_hint=167_999,
    batch_size=1_024,
    eval_batch_size=2_048,
    examples=Examples(eval_train=_DATA.eval_train, **OFFICIAL_SIZES),
    loss_type=LossType.SOFTMAX_CROSS_ENTROPY,
    dataset=_DATA,
    official_dataset=official_dataset,
    metric=Means(),
    model=Sizes(),
    shrink=_shrink,
    differences=_DIFFERENCES,
    kernels=Kernels(compile_model=True, compile_loss=True, jax_memory_fraction=0.8),
    supports_bf16=True,
    reference_step_s={"jax": 0.386, "pytorch": 0.321},
    attributes={
        **ATTRIBUTES,
        "use_glu": False,
        "use_post_layer_norm": False,
        "use_map": False,
        # The official class inherits these from the ResNet's, and does not use them.
        "use_gelu": False,
        "use_silu": False,
        "bn_init_scale": 0.0,
    },
)


def _variant(name: str, how: str, target: Target, **switch: bool) -> Facts[Sizes]:
    return replace(
        FACTS,
        name=f"{FACTS.name}_{name}",
        summary=f"{FACTS.summary}, with {how}",
        kind="variant",
        target=target,
        model=Sizes(**switch),
        attributes={**FACTS.attributes, **switch},
        reference_step_s={},
    )


WORKLOADS = (
    FACTS,
    _variant("glu", "gated MLPs", accuracy(0.75738, 0.6359), use_glu=True),
    _variant("post_ln", "post-norm blocks", accuracy(0.75312, 0.6286), use_post_layer_norm=True),
    _variant("map", "attention pooling", accuracy(0.77113, 0.6523), use_map=True),
)
