"""Giving averaged weights batch statistics of their own, in PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

# So large that a batch's own statistics vanish beside it.
_LARGE_STATISTIC = 2.0**40


def running_statistics(model: torch.nn.Module) -> list[torch.Tensor]:
    found = model.named_buffers()
    return [buffer for name, buffer in found if name.endswith(("running_mean", "running_var"))]


@torch.no_grad()
def refresh_statistics(
    model: torch.nn.Module, batches: Sequence[Any], forward: Callable[[Any], Any]
) -> None:
    """Replace the running statistics by their mean over these batches.

    A layer keeps some share of its old values, which one pass from very large ones shows.
    """
    statistics = running_statistics(model)
    old = [buffer.clone() for buffer in statistics]
    for buffer in statistics:
        buffer.fill_(_LARGE_STATISTIC)
    forward(batches[-1])
    kept = [buffer / _LARGE_STATISTIC for buffer in statistics]
    for buffer in statistics:
        buffer.zero_()
    for batch in batches:
        forward(batch)
    for buffer, share, earlier in zip(statistics, kept, old, strict=True):
        # A frozen layer keeps all of them.
        buffer.copy_(torch.where(share < 1, buffer / (1 - share ** len(batches)), earlier))


def generators_kept(device: torch.device) -> Any:
    """Return a context after which dropout draws what it would have drawn without it."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])
