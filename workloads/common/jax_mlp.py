"""A classifier with one hidden layer, in JAX."""

from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn

from algoray.workloads.common.jax_classifier import JaxClassifier
from algoray.workloads.common.mlp import Sizes
from algoray.workloads.common.workload import Pass


class _Mlp(nn.Module):
    sizes: Sizes
    activation: Callable[[jax.Array], jax.Array]
    dtype: Any

    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        inputs_BP = inputs.reshape(len(inputs), -1)
        hidden_BH = self.activation(nn.Dense(self.sizes.hidden, dtype=self.dtype)(inputs_BP))
        return nn.Dense(self.sizes.classes, dtype=self.dtype)(hidden_BH).astype(jnp.float32)


class JaxMlp(JaxClassifier[Sizes]):
    output_key = "Dense_1"

    @property
    def _module(self) -> _Mlp:
        sizes = self.facts.model
        return _Mlp(sizes, getattr(jax.nn, sizes.activation), self.dtype)

    def init(self, rng: jax.Array) -> tuple[Any, Any]:
        return self._module.init(rng, jnp.zeros((1, self.facts.model.pixels)))["params"], None

    def forward(
        self, params: Any, batch: Mapping[str, Any], model_state: Any, how: Pass
    ) -> tuple[Any, Any]:
        return self._module.apply({"params": params}, batch["inputs"]), None
