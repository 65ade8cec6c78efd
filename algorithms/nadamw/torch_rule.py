"""NAdamW's update in PyTorch; without a look-ahead it is AdamW's."""

from collections.abc import Sequence

import torch

from algoray.algorithms.algorithm import Coefficients
from algoray.algorithms.torch_step import BaseRule, Part, columns


class Rule(BaseRule):
    def init(self, name: str, w: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"m": torch.zeros_like(w), "v": torch.zeros_like(w)}

    def update(self, c: Coefficients, parts: Sequence[Part]) -> None:
        w, g, m, v = columns(parts, "m", "v")
        torch._foreach_lerp_(m, g, c["fresh1"])
        torch._foreach_mul_(v, 1 - c["fresh2"])
        torch._foreach_addcmul_(v, g, g, c["fresh2"])
        torch._foreach_lerp_(g, m, 1 - c["look_ahead"])  # The gradient is not needed again.
        # The correction of `v` is moved out of the root, which saves a pass over it.
        root = c["unbias2"] ** 0.5
        scale = torch._foreach_sqrt(v)
        torch._foreach_add_(scale, 1e-8 / root)
        torch._foreach_mul_(w, 1 - c["rate"] * c["decay"])
        torch._foreach_addcdiv_(w, g, scale, -c["rate"] * c["unbias1"] / root)
