"""Schedule-Free AdamW in PyTorch. Between steps the model holds the average x; within one, y."""

from collections.abc import Sequence

import torch

from algoray.algorithms.algorithm import Coefficients
from algoray.algorithms.torch_step import BaseRule, Part, columns


class Rule(BaseRule):
    probes = True

    def init(self, name: str, w: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"z": w.clone(), "v": torch.zeros_like(w)}

    def probe(self, c: Coefficients, parts: Sequence[Part]) -> None:
        w, _, z = columns(parts, "z")
        self._x = [x.clone() for x in w]
        torch._foreach_lerp_(w, z, c["towards_z"])

    def update(self, c: Coefficients, parts: Sequence[Part]) -> None:
        w, g, z, v = columns(parts, "z", "v")
        torch._foreach_mul_(v, 1 - c["fresh2"])
        torch._foreach_addcmul_(v, g, g, c["fresh2"])
        scale = torch._foreach_sqrt(v)
        torch._foreach_add_(scale, 1e-8)
        torch._foreach_addcdiv_(z, g, scale, -c["rate"])
        torch._foreach_add_(z, w, alpha=-c["rate"] * c["decay"])
        torch._foreach_copy_(w, self._x)
        torch._foreach_lerp_(w, z, c["averaging"])
        del self._x
