"""The dimensions of the ResNets of `imagenet_resnet` and `cifar`."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

EPSILON = 1e-5
# The part of a running statistic that each update replaces.
MOMENTUM = 0.1


@dataclass(frozen=True)
class Sizes:
    """A ResNet v1.5."""

    classes: int
    blocks_per_stage: tuple[int, ...]
    bottleneck: bool
    # A stride-2 7x7 convolution and a max-pool, rather than one 3x3 convolution.
    downsampling_stem: bool
    width: int = 64
    activation: Literal["relu", "silu", "gelu"] = "relu"
    # The initial scale of each block's last batch norm.
    bn_init_scale: float = 0.0

    def stages(self) -> Iterator[list[list[tuple[int, int, int]]]]:
        """Yield each stage's blocks, a block being its convolutions' (channels, kernel, stride)."""
        for stage, count in enumerate(self.blocks_per_stage):
            width = self.width << stage
            yield [
                [(width, 1, 1), (width, 3, stride), (4 * width, 1, 1)]
                if self.bottleneck
                else [(width, 3, stride), (width, 3, 1)]
                for stride in [2 if stage else 1] + [1] * (count - 1)
            ]
