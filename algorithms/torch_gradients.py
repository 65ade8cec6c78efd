"""The gradient of a batch's mean loss in PyTorch, taken whole or in parts."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from algoray.runner.data import each_array
from algoray.trainers import torch_mesh, torch_sharding


def backward(
    model: nn.Module, batch: Any, losses: Callable[[Any, bool], Any], parts: int
) -> Tensor:
    """Leave the gradients of the global mean loss, and return that loss."""
    if parts > 1:
        return _in_parts(model, batch, losses, parts)
    found = losses(batch, True)
    summed, count = found["summed"], found["n_valid_examples"]
    if (workers := torch_mesh.workers()) == 1:
        loss: Tensor = summed / count
        loss.backward()
        return loss
    totals = _totals(found)
    dist.all_reduce(totals)
    (summed * workers / totals[1]).backward()  # DDP and FSDP divide by the workers again.
    return totals[0] / totals[1]


def micro_batch(batch: Any, number: int, parts: int) -> Any:
    """Return one of the batch's equal runs of rows."""
    return each_array(lambda array: array.unflatten(0, (parts, -1))[number], batch)


def _totals(found: Any) -> Tensor:
    summed = found["summed"].detach()
    return torch.stack([summed, found["n_valid_examples"].to(summed.dtype)])


def _in_parts(model: nn.Module, batch: Any, losses: Callable[..., Any], parts: int) -> Tensor:
    model.zero_grad()  # What was there would be scaled with the sum.
    no_sync = getattr(model, "no_sync", contextlib.nullcontext)

    def part(number: int) -> Tensor:
        # Of several ranks too, only the first one's running statistics last.
        found = losses(micro_batch(batch, number, parts), number == 0)
        found["summed"].backward()
        return _totals(found)

    with no_sync():
        earlier = [part(number) for number in range(parts - 1)]
    totals = torch.stack([*earlier, part(parts - 1)]).sum(0)
    if (workers := torch_mesh.workers()) > 1:
        dist.all_reduce(totals)
    # The count of valid examples is known only now.
    grads = [torch_sharding.local(p.grad) for p in model.parameters() if p.grad is not None]
    torch._foreach_mul_(grads, workers / totals[1])
    return totals[0] / totals[1]
