"""Muon's update in PyTorch."""

from collections.abc import Sequence

import torch

from algoray.algorithms.algorithm import Coefficients
from algoray.algorithms.muon.definition import orthogonalised, takes_muon
from algoray.algorithms.nadamw import torch_rule as nadamw
from algoray.algorithms.torch_step import Part
from algoray.trainers import torch_sharding


class Rule(nadamw.Rule):
    def init(self, name: str, w: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"m": torch.zeros_like(w)} if takes_muon(name, w.ndim) else super().init(name, w)

    def update(self, c: Coefficients, parts: Sequence[Part]) -> None:
        if others := [part for part in parts if not takes_muon(part.name, part.w.ndim)]:
            super().update(c, others)
        for part in parts:
            if not takes_muon(part.name, part.w.ndim):
                continue
            m = part.state["m"].lerp_(part.g, c["matrix_fresh"])
            ahead = m.lerp(part.g, c["matrix_look_ahead"])
            if part.split_shape:
                ahead = torch_sharding.whole(torch_sharding.split(ahead, part.split_shape))
            direction = orthogonalised(ahead.flatten(1)).reshape(ahead.shape)
            if part.split_shape:
                direction = torch_sharding.my_rows(direction)
            part.w.mul_(1 - c["matrix_rate"] * c["matrix_decay"])
            part.w.sub_(direction, alpha=c["matrix_rate"])
