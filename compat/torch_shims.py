"""Collectives that published submissions use and Gloo lacks, so that they also run on CPUs."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist

from algoray.runner.system.patches import patched
from algoray.trainers import torch_mesh


class _Done:
    """Stands for a collective that has finished already."""

    def wait(self, timeout: Any = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def get_future(self) -> torch.futures.Future[list[Any]]:
        future: torch.futures.Future[list[Any]] = torch.futures.Future()
        future.set_result([])
        return future


@torch.no_grad()
def _all_gather(
    tensor_list: Sequence[torch.Tensor],
    tensor: torch.Tensor,
    group: Any = None,
    async_op: bool = False,
) -> _Done | None:
    mine = tensor.clone(memory_format=torch.contiguous_format)
    for rank, target in enumerate(tensor_list):
        sends = rank == dist.get_rank(group)
        received = mine if sends else torch.empty(target.shape, dtype=target.dtype)
        dist.broadcast(received, group=group, group_src=rank)
        target.copy_(received.view_as(target))
    return _Done() if async_op else None


@torch.no_grad()
def _reduce_scatter(
    output: torch.Tensor,
    input_list: Sequence[torch.Tensor],
    op: Any = dist.ReduceOp.SUM,
    group: Any = None,
    async_op: bool = False,
) -> _Done | None:
    parts = [part.clone(memory_format=torch.contiguous_format) for part in input_list]
    for part in parts:
        dist.all_reduce(part, op, group)
    output.copy_(parts[dist.get_rank(group)].view_as(output))
    return _Done() if async_op else None


@contextmanager
def applied() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings())
        # Every published submission makes this call, and its user can do nothing about it.
        warnings.filterwarnings("ignore", r".*torch\.distributed\.nn.*", FutureWarning)
        if torch_mesh.device().type == "cpu":
            # NCCL takes tensors of unequal shapes in both; Gloo refuses them.
            stack.enter_context(patched(dist, "all_gather", _all_gather))
            stack.enter_context(patched(dist, "reduce_scatter", _reduce_scatter))
        yield
