"""The gradient of a batch's mean loss in PyTorch, taken whole or in parts."""

import contextlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist


def rank_count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def local_rows(tensors: Sequence[Any]) -> list[torch.Tensor]:
    """Return this rank's part of each tensor, sharing its memory."""
    return [getattr(tensor, "_local_tensor", tensor) for tensor in tensors]


def backward_pass(
    model: torch.nn.Module,
    batch: Any,
    losses: Callable[[Any, bool], Any],
    parts: int,
    create_graph: bool = False,
) -> torch.Tensor:
    """Leave the gradients of the global mean loss, and return that loss."""
    if parts > 1:
        return _backward_in_parts(model, batch, losses, parts)
    found = losses(batch, True)
    summed, count = found["summed"], found["n_valid_examples"]
    if (ranks := rank_count()) == 1:
        loss: torch.Tensor = summed / count
        loss.backward(create_graph=create_graph)
        return loss
    totals = _loss_and_count(found)
    dist.all_reduce(totals)
    # DDP and FSDP divide by the number of ranks again.
    (summed * ranks / totals[1]).backward(create_graph=create_graph)
    return totals[0] / totals[1]


def micro_batch(batch: Any, number: int, parts: int) -> Any:
    """Return one of the batch's equal runs of rows."""
    if parts == 1:
        return batch
    if isinstance(batch, dict):
        return {key: micro_batch(value, number, parts) for key, value in batch.items()}
    if isinstance(batch, tuple | list):
        return type(batch)(micro_batch(value, number, parts) for value in batch)
    return None if batch is None else batch.unflatten(0, (parts, -1))[number]


def _loss_and_count(found: Any) -> torch.Tensor:
    summed = found["summed"].detach()
    return torch.stack([summed, torch.as_tensor(found["n_valid_examples"]).to(summed)])


def _backward_in_parts(
    model: torch.nn.Module, batch: Any, losses: Callable[..., Any], parts: int
) -> torch.Tensor:
    model.zero_grad()  # What was there would be scaled with the sum.
    no_sync = getattr(model, "no_sync", contextlib.nullcontext)

    def part(number: int) -> torch.Tensor:
        # Of several ranks too, only the first one's running statistics last.
        found = losses(micro_batch(batch, number, parts), number == 0)
        found["summed"].backward()
        return _loss_and_count(found)

    with no_sync():
        earlier = [part(number) for number in range(parts - 1)]
    totals = torch.stack([*earlier, part(parts - 1)]).sum(0)
    if (ranks := rank_count()) > 1:
        dist.all_reduce(totals)
    # The count of valid examples is known only now.
    grads = local_rows([w.grad for w in model.parameters() if w.grad is not None])
    torch._foreach_mul_(grads, ranks / totals[1])
    return totals[0] / totals[1]


@contextlib.contextmanager
def derivatives_of_all_ranks(model: Any, weights: Sequence[torch.Tensor]) -> Iterator[None]:
    """Average every derivative over the ranks; DDP would leave the second ones to each rank."""
    if rank_count() == 1:
        yield
        return

    def averaged(derivative: torch.Tensor) -> torch.Tensor:
        total = derivative.detach().clone()
        dist.all_reduce(total)
        # It has the mean's value, and this rank's graph.
        return total / rank_count() + (derivative - derivative.detach())

    hooks = [weight.register_hook(averaged) for weight in weights]
    try:
        with model.no_sync():
            yield
    finally:
        for hook in hooks:
            hook.remove()


@torch.no_grad()
def tensor_norms(tensors: Sequence[torch.Tensor]) -> torch.Tensor:
    """Return each tensor's norm, over all ranks if they share it out."""
    norms = torch.stack([norm.float() for norm in torch._foreach_norm(local_rows(tensors))])
    is_split = [hasattr(tensor, "_local_tensor") for tensor in tensors]
    if not any(is_split):
        return norms
    squares = norms.square()
    for index, split in enumerate(is_split):
        if not split:
            squares[index] /= rank_count()  # Every rank is about to add its copy.
    dist.all_reduce(squares)
    return squares.sqrt()


@contextlib.contextmanager
def twice_differentiable(container: torch.nn.Module, weights: list[Any]) -> Iterator[None]:
    """Let the gradients that are taken in this context be differentiated again."""
    # The cycle of which PyTorch warns is broken after each step.
    warnings.filterwarnings("ignore", r"Using backward\(\) with create_graph=True")
    with contextlib.ExitStack() as stack:
        stack.enter_context(derivatives_of_all_ranks(container, weights))
        # The fused kernels of attention and of recurrent layers have no second derivative.
        attention = torch.nn.attention
        stack.enter_context(attention.sdpa_kernel(attention.SDPBackend.MATH))
        if any(isinstance(module, torch.nn.RNNBase) for module in container.modules()):
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))
        if "_orig_mod" in container._modules:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        yield
