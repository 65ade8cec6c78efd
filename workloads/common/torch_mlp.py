"""A classifier with one hidden layer, in PyTorch."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from algoray.workloads.common.mlp import Sizes
from algoray.workloads.common.torch_classifier import TorchClassifier
from algoray.workloads.common.workload import Pass


class _Mlp(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.net = nn.Sequential(
            OrderedDict(
                layer1=nn.Linear(sizes.pixels, sizes.hidden),
                activation=nn.ReLU() if sizes.activation == "relu" else nn.Sigmoid(),
                layer2=nn.Linear(sizes.hidden, sizes.classes),
            )
        )

    def forward(self, inputs: torch.Tensor) -> Any:
        return self.net(inputs.flatten(1))


class TorchMlp(TorchClassifier[Sizes]):
    output_names = ("net.layer2.weight", "net.layer2.bias")

    def build(self) -> nn.Module:
        return _Mlp(self.facts.model)

    def forward(self, model: nn.Module, batch: Mapping[str, Any], how: Pass) -> Any:
        return model(batch["inputs"])

    def finish_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        return {**batch, "targets": batch["targets"].long()}
