"""The constants of `fastmri` and its variants."""

from dataclasses import dataclass, replace
from typing import Any

from algoray.datasets.fastmri import kspace
from algoray.datasets.fastmri.batches import EVAL_TRAIN, KneeScans
from algoray.datasets.fastmri.preparing import OFFICIAL_SLICES
from algoray.runner.facts import Difference, Examples, Facts, Kernels, Target
from algoray.runner.spec import LossType
from algoray.workloads.common import differences
from algoray.workloads.common.metrics import Means

_MASKS = {"center_fractions": (kspace.CENTER_FRACTION,), "accelerations": (kspace.ACCELERATION,)}


@dataclass(frozen=True)
class UNet:
    """The network, under the names of the official workload's attributes."""

    num_channels: int = 32
    num_pool_layers: int = 4
    use_tanh: bool = False
    use_layer_norm: bool = False

    @property
    def widths(self) -> list[int]:
        """The channels of each level above the bottom."""
        return [self.num_channels << level for level in range(self.num_pool_layers)]


def _shrink(facts: Facts[UNet]) -> Facts[UNet]:
    model = replace(facts.model, num_channels=facts.model.num_channels // 4, num_pool_layers=1)
    return replace(
        facts,
        model=model,
        attributes=_MASKS | vars(model),
        dataset=KneeScans(side=32, eval_limit=64),
        batch_size=8,
        eval_batch_size=32,
        budget_s=20,
        eval_period_s=5,
        step_hint=200,
    )


_DIFFERENCES = (
    Difference(
        "training",
        official="training files are taken in the file system's order",
        ours="training files are sorted by name",
    ),
    Difference(
        "training",
        official="dropout_rate is ignored",
        ours="dropout_rate is applied, which slows the baseline's progress",
        framework="jax",
        only_fixed=True,
    ),
)

FACTS = Facts(
    name="fastmri",
    summary="U-Net on fastMRI's knee scans",
    target=Target("ssim", validation=0.723653, test=0.740633, higher_is_better=True),
    budget_s=2_745,
    eval_period_s=110,
    step_hint=18_094,
    batch_size=32,
    eval_batch_size=256,
    examples=Examples(eval_train=EVAL_TRAIN, **OFFICIAL_SLICES),
    loss_type=LossType.MEAN_ABSOLUTE_ERROR,
    dataset=KneeScans(),
    metric=Means(),
    model=UNet(),
    shrink=_shrink,
    differences=_DIFFERENCES,
    kernels=Kernels(compile_model=True, compile_loss=True),
    reference_step_s={"jax": 0.277, "pytorch": 0.376},
    attributes=_MASKS | vars(UNet()),
)


def _variant(name: str, summary: str, targets: tuple[float, float], **model: Any) -> Facts[UNet]:
    return replace(
        FACTS,
        name=f"fastmri_{name}",
        summary=f"fastmri with {summary}",
        kind="variant",
        target=Target("ssim", *targets, higher_is_better=True),
        model=UNet(**model),
        attributes={**FACTS.attributes, **model},
    )


WORKLOADS = (
    FACTS,
    replace(
        _variant(
            "model_size",
            "fewer, wider levels",
            (0.723559, 0.740726),
            num_channels=64,
            num_pool_layers=3,
        ),
        differences=(*_DIFFERENCES, replace(differences.OUTPUT_LAYER, framework="pytorch")),
    ),
    _variant("tanh", "tanh", (0.717840, 0.734505), use_tanh=True),
    _variant("layernorm", "layer norms", (0.723284, 0.739996), use_layer_norm=True),
)
