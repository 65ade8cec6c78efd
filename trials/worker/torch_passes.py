"""A PyTorch step's passes by themselves, and the size of its state."""

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import torch

from algoray.algorithms.step.passes import training_losses
from algoray.algorithms.step.torch_gradients import backward_pass, local_rows
from algoray.runner.trainer import State

# The one step keeps batches and, during an evaluation, the model here too.
_NOT_STATE = ("workload", "recent_batches", "training_weights", "training_buffers")


def state_bytes(state: State) -> int:
    def memory(tensor: torch.Tensor) -> int:
        return local_rows([tensor])[0].untyped_storage().data_ptr()

    counted = {memory(tensor) for tensor in state.params.parameters()}
    seen: set[int] = set()
    total, pending = 0, [state.optimizer]
    while pending:
        if id(value := pending.pop()) in seen or isinstance(value, torch.nn.Module | type):
            continue
        seen.add(id(value))
        if isinstance(value, torch.Tensor):
            if value.layout == torch.strided and memory(value) not in counted:
                counted.add(memory(value))
                total += value.numel() * value.element_size()
        elif isinstance(value, dict):
            pending += value.values()
        elif isinstance(value, list | tuple | deque):
            pending += value
        elif hasattr(value, "__dict__") and not (callable(value) or hasattr(value, "__spec__")):
            pending += [held for name, held in vars(value).items() if name not in _NOT_STATE]
    return total


def pass_timer(
    workload: Any,
    recipe: Mapping[str, Any],
    state: State,
    batch: Any,
    timed: Callable[[Callable[[], Any]], float],
) -> Callable[[], tuple[float, float]]:
    """Return the function that gives the seconds of a forward and of a backward pass."""
    model = state.params.train()
    buffers = [buffer.clone() for buffer in model.buffers()]

    def measure() -> tuple[float, float]:
        forward_times: list[float] = []

        def losses(rows: Any, update_batch_norm: bool) -> Any:
            found = []
            arguments = workload, recipe, model, rows, None, None, update_batch_norm
            forward_times.append(timed(lambda: found.append(training_losses(*arguments)[0])))
            return found[0]

        both_s = timed(lambda: backward_pass(model, batch, losses, workload.micro_batches))
        model.zero_grad()
        with torch.no_grad():
            for buffer, earlier in zip(model.buffers(), buffers, strict=True):
                buffer.copy_(earlier)
        return sum(forward_times), both_s - sum(forward_times)

    return measure
