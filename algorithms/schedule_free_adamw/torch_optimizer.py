"""Schedule-Free AdamW in PyTorch. Between steps the model holds the average x; within one, y."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from algoray.algorithms.schedule_free_adamw.definition import LEAST_RATE, warmed_up, warmup_of
from algoray.algorithms.step.torch_gradients import local_rows
from algoray.algorithms.torch_base import BuiltInOptimizer


class AveragedAdamW(BuiltInOptimizer):
    # The step may leave out the gradient that it would take before it calls `step`.
    closure_only = True

    def __init__(
        self,
        params: list[Tensor],
        lr: float,
        towards_z: float,
        beta2: float,
        weight_decay: float,
        warmup: int,
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay}
        super().__init__(params, defaults, lambda w: {"z": w.clone(), "v": torch.zeros_like(w)})
        self.towards_z, self.beta2, self.warmup = towards_z, beta2, warmup

    @torch.no_grad()
    def step(self, closure: Callable[[], Any]) -> None:  # type: ignore[override]
        self.steps += 1
        weights = local_rows(list(self.state))
        averages = [weight.clone() for weight in weights]
        fast = local_rows([slots["z"] for slots in self.state.values()])
        torch._foreach_lerp_(weights, fast, self.towards_z)
        closure()
        share, averaging = warmed_up(self.steps, self.warmup, min)
        for group in self.param_groups:
            y, g, z, v = self.columns(group, "z", "v")
            rate = max(group["lr"] * share, LEAST_RATE) * (1 - self.beta2**self.steps) ** 0.5
            torch._foreach_mul_(v, self.beta2)
            torch._foreach_addcmul_(v, g, g, 1 - self.beta2)
            scale = torch._foreach_sqrt(v)
            torch._foreach_add_(scale, 1e-8)
            torch._foreach_addcdiv_(z, g, scale, -rate)
            torch._foreach_add_(z, y, alpha=-rate * group["weight_decay"])
        torch._foreach_copy_(weights, averages)
        torch._foreach_lerp_(weights, fast, averaging)


def schedule_free_adamw(
    params: list[Tensor],
    lr: float,
    one_minus_beta1: float,
    beta2: float,
    weight_decay: float,
    warmup_factor: float,
    total_steps: int,
) -> AveragedAdamW:
    warmup = warmup_of(warmup_factor, total_steps)
    return AveragedAdamW(params, lr, one_minus_beta1, beta2, weight_decay, warmup)
