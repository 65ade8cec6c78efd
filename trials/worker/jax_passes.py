"""A JAX step's passes by themselves, and the size of its state."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from algoray.algorithms.step.jax_gradients import loss_and_gradients, mean_loss
from algoray.algorithms.step.passes import training_losses
from algoray.runner.trainer import State


def state_bytes(state: State) -> int:
    own = state.optimizer
    if isinstance(own, tuple) and isinstance(own[0], dict) and "training" in own[0]:
        # The one step keeps batches and, during an evaluation, the model here too.
        own = {k: v for k, v in own[0].items() if k not in ("training", "recent_batches")}
    arrays = (leaf for leaf in jax.tree.leaves(own) if isinstance(leaf, jax.Array | np.ndarray))
    return sum(array.nbytes for array in arrays)


def pass_timer(
    workload: Any,
    recipe: Mapping[str, Any],
    state: State,
    batch: Any,
    timed: Callable[[Callable[[], Any]], float],
) -> Callable[[], tuple[float, float]]:
    """Return the function that gives the seconds of a forward and of a backward pass."""

    def compiled(function: Callable[..., Any]) -> Callable[[], Any]:
        @jax.jit
        def run(params: Any, model_state: Any, batch: Any, rng: Any) -> Any:
            def losses(point: Any, rows: Any, key: Any) -> Any:
                return training_losses(workload, recipe, point, rows, model_state, key, True)

            return function(params, batch, rng, losses, workload.micro_batches)

        return lambda: run(state.params, state.model, batch, np.zeros(2, np.uint32))

    forward, both = compiled(mean_loss), compiled(loss_and_gradients)

    def measure() -> tuple[float, float]:
        forward_s = timed(forward)
        return forward_s, timed(both) - forward_s

    return measure
