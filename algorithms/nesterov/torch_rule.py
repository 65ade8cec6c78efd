"""The update of SGD with momentum in PyTorch."""

from collections.abc import Sequence

import torch

from algoray.algorithms.algorithm import Coefficients
from algoray.algorithms.torch_step import BaseRule, Part, columns


class Rule(BaseRule):
    def init(self, name: str, w: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"m": torch.zeros_like(w)}

    def update(self, c: Coefficients, parts: Sequence[Part]) -> None:
        w, g, m = columns(parts, "m")
        torch._foreach_add_(g, w, alpha=c["decay"])
        torch._foreach_mul_(m, c["momentum"])
        torch._foreach_add_(m, g)
        if c["of_gradient"]:
            torch._foreach_add_(w, g, alpha=-c["rate"] * c["of_gradient"])
        torch._foreach_add_(w, m, alpha=-c["rate"] * c["of_velocity"])
