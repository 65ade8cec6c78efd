"""Spreading a module over the ranks: DDP, optimizer state split under it, or FSDP2."""

import copy
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from algoray.trainers import torch_mesh
from algoray.trainers.shard_mode import mode

# For each module under FSDP, a copy from before, whose parameters take no memory.
_outlines: weakref.WeakKeyDictionary[nn.Module, nn.Module] = weakref.WeakKeyDictionary()


def bare(container: nn.Module) -> nn.Module:
    """Return the module inside the compile and DDP wrappers."""
    container = container._modules.get("_orig_mod") or container
    return container.module if isinstance(container, DistributedDataParallel) else container


def is_split(tensor: torch.Tensor) -> bool:
    """Say whether this is a DTensor, without the slow import of that class."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Any) -> torch.Tensor:
    """Return this rank's part of a tensor, sharing its memory."""
    part: torch.Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def whole(tensor: Any) -> torch.Tensor:
    """Return all of a tensor; for a split one, every rank must call this."""
    full: torch.Tensor = tensor.full_tensor() if is_split(tensor) else tensor
    return full


def my_rows(tensor: torch.Tensor) -> torch.Tensor:
    """Return a view of the rows that fall to this rank when the first axis is split."""
    rows = -(-len(tensor) // dist.get_world_size())
    return tensor[dist.get_rank() * rows :][:rows]


def split(rows: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """Return the DTensor of that shape of which this rank holds these rows."""
    from torch.distributed.tensor import DTensor, Shard

    stride = torch.empty(shape, device="meta").stride()
    return DTensor.from_local(
        rows, torch_mesh.mesh(), [Shard(0)], shape=torch.Size(shape), stride=stride
    )


def distribute(model: nn.Module, units: Sequence[nn.Module]) -> nn.Module:
    """Return the container that submissions get for a module on its device."""
    if mode() == "full":
        return _fully_shard(model, units)
    if torch_mesh.workers() == 1:
        return model
    device = torch_mesh.device()
    return DistributedDataParallel(model, device_ids=[device] if device.type == "cuda" else None)


def _fully_shard(model: nn.Module, units: Sequence[nn.Module]) -> nn.Module:
    from torch.distributed.fsdp import fully_shard

    empty = {id(p): nn.Parameter(p.detach().to("meta")) for p in model.parameters()}
    _outlines[model] = copy.deepcopy(model, empty)
    # FSDP cannot split a parameter without axes, so those are averaged as DDP would.
    scalars = {p for p in model.parameters() if p.ndim == 0}
    for scalar in scalars:
        scalar.register_post_accumulate_grad_hook(_average_gradient)
    for unit in (*units, model):
        fully_shard(
            unit, mesh=torch_mesh.mesh(), reshard_after_forward=True, ignored_params=scalars
        )
    return model


def _average_gradient(parameter: Any) -> None:
    dist.all_reduce(parameter.grad, dist.ReduceOp.AVG)


def unsharded(container: nn.Module) -> nn.Module:
    """Return a module that runs without collectives, so that ranks may evaluate unevenly."""
    model = bare(container)
    if (outline := _outlines.get(model)) is None:
        return model
    values: dict[int, Any] = {
        id(empty): nn.Parameter(whole(model.get_parameter(name).detach()))
        for name, empty in outline.named_parameters()
    }
    values |= {id(old): model.get_buffer(name) for name, old in outline.named_buffers()}
    return copy.deepcopy(outline, values)


def owned(parameter: torch.Tensor) -> torch.Tensor:
    """Return the tensor that this rank's optimizer updates, sharing the parameter's memory."""
    if mode() != "optimizer" or parameter.ndim == 0:
        return parameter
    return split(my_rows(parameter.detach()), parameter.shape)


def hand_over(parameters: Sequence[torch.Tensor], parts: Sequence[torch.Tensor]) -> None:
    """Give the tensors that `owned` returned their rows of the parameters' gradients."""
    for parameter, part in zip(parameters, parts, strict=True):
        if part is not parameter:
            grad = parameter.grad
            part.grad = None if grad is None else split(my_rows(grad), grad.shape)


@torch.no_grad()
def publish(parameters: Sequence[torch.Tensor]) -> None:
    """Give every rank the rows that the others have updated."""
    if mode() != "optimizer":
        return
    workers = dist.get_world_size()
    pending: list[Any] = []
    for parameter in parameters:
        if parameter.ndim and len(parameter) % workers == 0 and parameter.is_contiguous():
            rows = my_rows(parameter).clone()
            pending.append(dist.all_gather_into_tensor(parameter.detach(), rows, async_op=True))
        elif parameter.ndim:
            parameter.copy_(whole(owned(parameter)))
    for work in pending:
        work.wait()


def optimizer(make: Callable[..., Any], model: nn.Module, **settings: Any) -> Any:
    """Return an optimizer over the model that keeps state only for this rank's rows."""
    parameters = list(model.parameters())
    if mode() == "none":
        return make(parameters, **settings)
    parts = [owned(parameter) for parameter in parameters]
    # Fused kernels refuse a mixture of split and plain tensors.
    groups = [[part for part in parts if is_split(part) == kind] for kind in (True, False)]
    made = make([{"params": group} for group in groups if group], **settings)
    if mode() == "optimizer":
        pairs = [pair for pair in zip(parameters, parts, strict=True) if pair[0] is not pair[1]]
        zero_parts = made.zero_grad

        def begin(_: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            hand_over(parameters, parts)
            if not callable(closure := args[1] if len(args) > 1 else kwargs.get("closure")):
                return None

            def on_whole_weights() -> Any:
                publish(parameters)  # The optimizer may have moved its rows since the last call.
                loss = closure()
                hand_over(parameters, parts)
                return loss

            if len(args) > 1:
                return (args[0], on_whole_weights, *args[2:]), kwargs
            return args, {**kwargs, "closure": on_whole_weights}

        def finish(*_: Any) -> None:
            for _parameter, part in pairs:
                part.grad = None
            publish(parameters)

        def zero_grad(set_to_none: bool = True) -> None:
            zero_parts(set_to_none)
            model.zero_grad(set_to_none)

        made.register_step_pre_hook(begin)
        made.register_step_post_hook(finish)
        made.zero_grad = zero_grad
    return made
