"""Flax layers that several workloads share; submissions import them as `jax_utils`."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn


class Dropout(nn.Module):
    """Dropout whose rate may be traced, so that changing it compiles nothing."""

    rate: Any = None
    broadcast_dims: Sequence[int] = ()
    deterministic: bool | None = None
    rng_collection: str = "dropout"
    legacy: bool = False

    @nn.compact
    def __call__(
        self, inputs: Any, deterministic: bool | None = None, rate: Any = None, rng: Any = None
    ) -> Any:
        rate = self.rate if rate is None else rate
        if nn.merge_param("deterministic", self.deterministic, deterministic):
            return inputs
        # The key is drawn first, so that a constant rate of 0 leaves later masks as they are.
        rng = self.make_rng(self.rng_collection) if rng is None else rng
        if isinstance(rate, int | float) and rate == 0:
            return inputs
        shape = list(inputs.shape)
        for axis in self.broadcast_dims:
            shape[axis] = 1
        keep = 1.0 - rate
        kept = jax.random.bernoulli(rng, keep, shape)
        scaled = inputs / jnp.where(keep > 0, keep, 1.0)
        return jnp.where(kept, scaled, 0).astype(inputs.dtype)
