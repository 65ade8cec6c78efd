"""NAdamW in PyTorch; without its look ahead it is AdamW."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from algoray.algorithms.torch_base import BuiltInOptimizer


class NAdamW(BuiltInOptimizer):
    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float,
        one_minus_beta1: float,
        beta2: float,
        weight_decay: float,
        looks_ahead: bool = True,
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay}
        super().__init__(params, defaults, lambda w: {k: torch.zeros_like(w) for k in "mv"})
        # The shares of the new gradient in the two moments.
        self.fresh1, self.fresh2 = one_minus_beta1, 1 - beta2
        self.looks_ahead = looks_ahead

    def update(self, group: Mapping[str, Any]) -> None:
        w, g, m, v = self.columns(group, "m", "v")
        torch._foreach_lerp_(m, g, self.fresh1)
        torch._foreach_mul_(v, 1 - self.fresh2)
        torch._foreach_addcmul_(v, g, g, self.fresh2)
        if self.looks_ahead:
            torch._foreach_lerp_(g, m, 1 - self.fresh1)  # The gradient is not needed again.
        direction = g if self.looks_ahead else m
        unbias1 = 1 / (1 - (1 - self.fresh1) ** self.steps)
        # The correction of `v` is moved out of the root, which saves a pass over it.
        root = (1 / (1 - (1 - self.fresh2) ** self.steps)) ** 0.5
        scale = torch._foreach_sqrt(v)
        torch._foreach_add_(scale, 1e-8 / root)
        torch._foreach_mul_(w, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_addcdiv_(w, direction, scale, -group["lr"] * unbias1 / root)


def nadamw(
    params: list[Tensor], lr: float, one_minus_beta1: float, beta2: float, weight_decay: float
) -> NAdamW:
    return NAdamW(params, lr, one_minus_beta1, beta2, weight_decay)


def adamw(
    params: list[Tensor], lr: float, one_minus_beta1: float, beta2: float, weight_decay: float
) -> NAdamW:
    return NAdamW(params, lr, one_minus_beta1, beta2, weight_decay, looks_ahead=False)
