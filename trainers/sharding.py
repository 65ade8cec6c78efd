"""The calls with which a submission supports `--shard`."""

from collections.abc import Callable, Sequence
from typing import Any

from algoray.trainers.shard_mode import mode

__all__ = ["init", "jit", "mode", "optimizer"]


def init(make_state: Callable[..., Any], *args: Any) -> Any:
    """JAX: return `make_state(*args)`, created already split over the mesh."""
    from algoray.trainers import jax_sharding

    return jax_sharding.init(make_state, *args)


def jit(step: Callable[..., Any], static_argnums: Sequence[int] = ()) -> Callable[..., Any]:
    """JAX: compile `step(state, ...) -> (state, extras)`; the state is donated and stays split."""
    from algoray.trainers import jax_sharding

    return jax_sharding.PinnedStep(step, static_argnums)


def optimizer(make: Callable[..., Any], model: Any, **settings: Any) -> Any:
    """PyTorch: return `make(parameters, **settings)`, holding state for this rank's part only."""
    from algoray.trainers import torch_sharding

    return torch_sharding.optimizer(make, model, **settings)
