"""ResNets in PyTorch, under the official parameter names."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from algoray.workloads.common.resnet import EPSILON, MOMENTUM, Sizes
from algoray.workloads.common.torch_images import TorchImageClassifier
from algoray.workloads.common.torch_layers import lecun_normal_, update_batch_norm_fn
from algoray.workloads.common.workload import Pass

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": functools.partial(nn.ReLU, inplace=True),
    "silu": nn.SiLU,
    "gelu": functools.partial(nn.GELU, approximate="tanh"),
}


def _conv(channels_in: int, channels: int, kernel: int, stride: int) -> nn.Conv2d:
    conv = nn.Conv2d(channels_in, channels, kernel, stride, padding=kernel // 2, bias=False)
    lecun_normal_(conv.weight)
    return conv


def _norm(channels: int, scale: float = 1.0) -> nn.BatchNorm2d:
    norm = nn.BatchNorm2d(channels, EPSILON, MOMENTUM)
    nn.init.constant_(norm.weight, scale)
    return norm


class Block(nn.Module):
    def __init__(
        self, sizes: Sizes, channels_in: int, convolutions: Sequence[tuple[int, int, int]]
    ) -> None:
        super().__init__()
        self.depth = len(convolutions)
        channels = channels_in
        for k, (width, kernel, stride) in enumerate(convolutions, 1):
            self.add_module(f"conv{k}", _conv(channels, width, kernel, stride))
            self.add_module(f"bn{k}", _norm(width, sizes.bn_init_scale if k == self.depth else 1))
            channels = width
        self.act_fnc = _ACTIVATIONS[sizes.activation]()
        self.downsample: nn.Module = nn.Identity()
        stride = max(stride for _, _, stride in convolutions)
        if stride > 1 or channels != channels_in:
            self.downsample = nn.Sequential(
                OrderedDict(conv=_conv(channels_in, channels, 1, stride), bn=_norm(channels))
            )

    def forward(self, x: torch.Tensor) -> Any:
        y = x
        for k in range(1, self.depth + 1):
            y = getattr(self, f"bn{k}")(getattr(self, f"conv{k}")(y))
            y = self.act_fnc(y if k < self.depth else y + self.downsample(x))
        return y


class ResNet(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes = sizes
        channels = sizes.width
        self.conv1 = _conv(3, channels, *((7, 2) if sizes.downsampling_stem else (3, 1)))
        self.bn1 = _norm(channels)
        self.act_fnc = _ACTIVATIONS[sizes.activation]()
        for number, blocks in enumerate(sizes.stages(), 1):
            stage = nn.Sequential()
            for convolutions in blocks:
                stage.append(Block(sizes, channels, convolutions))
                channels = convolutions[-1][0]
            self.add_module(f"layer{number}", stage)
        self.fc = nn.Linear(channels, sizes.classes)
        nn.init.normal_(self.fc.weight, std=0.01)
        nn.init.zeros_(self.fc.bias)

    def forward(self, x: torch.Tensor) -> Any:
        x = self.act_fnc(self.bn1(self.conv1(x)))
        if self.sizes.downsampling_stem:
            x = functional.max_pool2d(x, 3, stride=2, padding=1)
        for number in range(1, len(self.sizes.blocks_per_stage) + 1):
            x = getattr(self, f"layer{number}")(x)
        return self.fc(x.mean((2, 3)))


class TorchResNet(TorchImageClassifier[Sizes]):
    """A ResNet whose batch statistics are each rank's own."""

    output_names = ("fc.weight", "fc.bias")

    def build(self) -> nn.Module:
        return ResNet(self.facts.model)

    def shard_units(self, model: nn.Module) -> Sequence[nn.Module]:
        return [module for module in model.modules() if isinstance(module, Block)]

    def forward(self, model: nn.Module, batch: Mapping[str, Any], how: Pass) -> Any:
        if how.train:
            for module in model.modules():
                if isinstance(module, nn.BatchNorm2d):
                    update_batch_norm_fn(module, how.update_batch_norm)
        elif how.update_batch_norm:
            raise ValueError("Batch norm cannot be updated in EVAL mode.")
        return model(batch["inputs"])
