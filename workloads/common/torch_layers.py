"""PyTorch layers and initialisers that several workloads share."""

import math
from typing import Any

import torch
from torch import nn
from torch.nn import functional

# The standard deviation of a unit normal that is cut at two of them.
_TRUNCATED_STD = 0.87962566103423978


def lecun_normal_(weight: torch.Tensor) -> None:
    """Initialise a weight as Flax does by default; its fan-in is all but the first axis."""
    std = math.sqrt(1 / math.prod(weight.shape[1:])) / _TRUNCATED_STD
    nn.init.trunc_normal_(weight, std=std, a=-2 * std, b=2 * std)


class CustomDropout(nn.Module):
    """Dropout whose rate comes with each call."""

    takes_rate = True

    def forward(self, x: torch.Tensor, p: float) -> torch.Tensor:
        return functional.dropout(x, p, self.training)


class CustomDropout2d(nn.Module):
    """Dropout of whole channels, whose rate comes with each call."""

    takes_rate = True

    def forward(self, x: torch.Tensor, p: float) -> torch.Tensor:
        return functional.dropout2d(x, p, self.training)


class SequentialWithDropout(nn.Sequential):
    """A sequence that hands the rate to its members that have `takes_rate`."""

    takes_rate = True

    def forward(self, x: torch.Tensor, p: float) -> torch.Tensor:  # type: ignore[override]
        for layer in self:
            x = layer(x, p) if getattr(layer, "takes_rate", False) else layer(x)
        return x


def update_batch_norm_fn(module: Any, update_batch_norm: bool) -> None:
    """Freeze or release one batch-norm layer's running averages; other modules are left alone."""
    if not (hasattr(module, "running_mean") and hasattr(module, "momentum")):
        return
    if not update_batch_norm:
        vars(module).setdefault("momentum_backup", module.momentum)
        module.momentum = 0.0
    elif hasattr(module, "momentum_backup"):
        module.momentum = module.momentum_backup
