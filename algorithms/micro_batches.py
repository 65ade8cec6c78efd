"""The calls with which a submission supports `--micro-batches`."""

from collections.abc import Callable
from typing import Any

__all__ = ["backward", "gradients"]


def backward(workload: Any, model: Any, batch: Any, losses: Callable[[Any, bool], Any]) -> Any:
    """PyTorch: leave the gradients of the global mean loss in the model, and return that loss.

    `losses(batch, update_batch_norm)` returns what `workload.loss_fn` does.
    """
    from algoray.algorithms.step.torch_gradients import backward_pass

    return backward_pass(model, batch, losses, workload.micro_batches)


def gradients(workload: Any, params: Any, batch: Any, rng: Any, losses: Callable[..., Any]) -> Any:
    """JAX, inside `jit`: return the mean loss, the new model state and the gradients.

    `losses(params, batch, rng)` returns what `workload.loss_fn` does, and the new model state.
    """
    from algoray.algorithms.step.jax_gradients import loss_and_gradients

    return loss_and_gradients(params, batch, rng, losses, workload.micro_batches)
