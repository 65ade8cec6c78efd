"""Muon in PyTorch."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from algoray.algorithms.muon.definition import newton_schulz, takes_natural_rule
from algoray.algorithms.nadamw.torch_optimizer import NAdamW
from algoray.algorithms.torch_base import BuiltInOptimizer
from algoray.trainers import torch_sharding


class Muon(BuiltInOptimizer):
    def __init__(
        self,
        params: list[Tensor],
        lr: float,
        momentum: float,
        nesterov: bool,
        weight_decay: float,
        rule: str,
    ) -> None:
        defaults = {"lr": lr, "weight_decay": weight_decay}
        super().__init__(params, defaults, lambda w: {"m": torch.zeros_like(w)})
        self.fresh, self.nesterov, self.rule = 1 - momentum, nesterov, rule

    def _direction(self, u: Tensor) -> Tensor:
        matrix = u.flatten(1)
        if self.rule == "published":
            # The entry iterates in bfloat16, and leaves a kernel's size out of its inputs.
            direction, inputs = newton_schulz(matrix.bfloat16(), torch.norm).to(u), u.shape[1]
        else:
            direction, inputs = newton_schulz(matrix, torch.norm), matrix.shape[1]
        scaled: Tensor = direction.reshape(u.shape) * max(1, len(u) / inputs) ** 0.5
        return scaled

    def update(self, group: Mapping[str, Any]) -> None:
        for weight, w, g, m in zip(group["params"], *self.columns(group, "m"), strict=True):
            m.lerp_(g, self.fresh)
            u = m.lerp(g, self.fresh) if self.nesterov else m
            if torch_sharding.is_split(weight):
                whole = torch_sharding.whole(torch_sharding.split(u, weight.shape))
                direction = torch_sharding.my_rows(self._direction(whole))
            else:
                direction = self._direction(u)
            w.mul_(1 - group["lr"] * group["weight_decay"])
            w.sub_(direction, alpha=group["lr"])


def muon(
    params: list[Tensor],
    lr: float,
    matrix_rate_factor: float,
    momentum: float,
    nesterov: bool,
    matrix_weight_decay: float,
    one_minus_beta1: float,
    beta2: float,
    weight_decay: float,
    rule: str,
    embeddings_by_name: bool,
    names: Mapping[Tensor, str],
    roles: Mapping[Tensor, str],
) -> list[Any]:
    def is_matrix(w: Tensor) -> bool:
        if rule == "published":
            return w.ndim >= 2 and not ("embedding" in names[w] or "embed_tokens" in names[w])
        return takes_natural_rule(names[w], roles[w], w.ndim, embeddings_by_name)

    matrices, rest = [w for w in params if is_matrix(w)], [w for w in params if not is_matrix(w)]
    others: Any
    if rule == "published":
        betas = 1 - one_minus_beta1, beta2
        others = torch.optim.NAdam(
            [{"params": rest}], lr, betas, weight_decay=weight_decay, decoupled_weight_decay=True
        )
    else:
        others = NAdamW(rest, lr, one_minus_beta1, beta2, weight_decay)
    matrix_rate = lr * matrix_rate_factor
    return [others, Muon(matrices, matrix_rate, momentum, nesterov, matrix_weight_decay, rule)]
