"""SGD with momentum in PyTorch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from algoray.algorithms.torch_base import BuiltInOptimizer


class Sgd(BuiltInOptimizer):
    def __init__(
        self, params: list[Tensor], lr: float, momentum: float, decay: float, looks_ahead: bool
    ) -> None:
        defaults = {"lr": lr, "weight_decay": decay}
        super().__init__(params, defaults, lambda w: {"m": torch.zeros_like(w)})
        self.momentum, self.looks_ahead = momentum, looks_ahead

    def update(self, group: Mapping[str, Any]) -> None:
        w, g, m = self.columns(group, "m")
        torch._foreach_add_(g, w, alpha=group["weight_decay"])
        torch._foreach_mul_(m, self.momentum)
        torch._foreach_add_(m, g)
        if self.looks_ahead:
            torch._foreach_add_(w, g, alpha=-group["lr"])
        of_velocity = self.momentum if self.looks_ahead else 1.0
        torch._foreach_add_(w, m, alpha=-group["lr"] * of_velocity)


def nesterov(params: list[Tensor], lr: float, one_minus_beta1: float, weight_decay: float) -> Sgd:
    return Sgd(params, lr, 1 - one_minus_beta1, weight_decay, looks_ahead=True)


def heavy_ball(params: list[Tensor], lr: float, one_minus_beta1: float, weight_decay: float) -> Sgd:
    return Sgd(params, lr, 1 - one_minus_beta1, weight_decay, looks_ahead=False)
