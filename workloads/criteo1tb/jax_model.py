"""`criteo1tb` in JAX."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn

from algoray.datasets.criteo.lines import FEATURES
from algoray.runner.data import Batch
from algoray.workloads.common.jax_classifier import summed_loss
from algoray.workloads.common.jax_layers import Dropout
from algoray.workloads.common.jax_workload import JaxWorkload
from algoray.workloads.common.workload import Pass
from algoray.workloads.criteo1tb.facts import Dlrm

_BOTTOM_INIT = nn.initializers.glorot_uniform()
_TOP_INIT = nn.initializers.variance_scaling(1.0, "fan_avg", "normal")


def _dense(width: int, kernel_init: Any) -> nn.Dense:
    return nn.Dense(width, kernel_init=kernel_init, bias_init=nn.initializers.normal(width**-0.5))


class _Network(nn.Module):
    model: Dlrm

    @nn.compact
    def __call__(self, inputs: jax.Array, how: Pass) -> jax.Array:
        model = self.model

        def normed(x: jax.Array) -> jax.Array:
            return nn.LayerNorm()(x) if model.use_layer_norm else x

        def layers(x: jax.Array, widths: tuple[int, ...], top: bool) -> jax.Array:
            for depth, width in enumerate(widths):
                y = normed(nn.relu(_dense(width, _TOP_INIT if top else _BOTTOM_INIT)(x)))
                if top and depth == len(widths) - 1:
                    y = Dropout()(y, not how.train, how.dropout_rate)
                x = x + y if model.use_resnet and depth else y
            return x

        dense_BF, buckets_BC = jnp.split(inputs, [model.num_dense_features], 1)
        bottom_BH = layers(dense_BF, model.mlp_bottom_dims, top=False)
        shape = (model.vocab_size, model.embed_dim)
        table_VE = self.param("embedding_table", nn.initializers.uniform(model.table_scale), shape)
        rows_BC = buckets_BC.astype(jnp.int32) % model.vocab_size
        rows_BCE = normed(jnp.asarray(table_VE)[rows_BC])
        if model.use_resnet:
            rest_BP = rows_BCE.reshape(len(inputs), -1)
        else:
            all_BCE = jnp.concatenate([bottom_BH[:, None], rows_BCE], 1)
            left, right = np.triu_indices(all_BCE.shape[1])
            rest_BP = jnp.einsum("bie,bje->bij", all_BCE, all_BCE)[:, left, right]
        top_BH = layers(jnp.concatenate([bottom_BH, rest_BP], 1), model.mlp_top_dims[:-1], top=True)
        return _dense(1, _TOP_INIT)(top_BH)


class Workload(JaxWorkload[Dlrm]):
    output_key = "Dense_7"
    bare_tables = ("embedding_table",)

    def init(self, rng: jax.Array) -> tuple[Any, Any]:
        inputs = jnp.zeros((1, FEATURES))
        return _Network(self.facts.model).init(rng, inputs, Pass())["params"], None

    def forward(
        self, params: Any, batch: Mapping[str, Any], model_state: Any, how: Pass
    ) -> tuple[Any, Any]:
        rngs = {"dropout": how.rng} if how.train else None
        network = _Network(self.facts.model)
        return network.apply({"params": params}, batch["inputs"], how, rngs=rngs), None

    def loss_fn(
        self,
        label_batch: Any,
        logits_batch: Any,
        mask_batch: Any = None,
        label_smoothing: Any = 0.0,
    ) -> dict[str, Any]:
        losses_B = optax.sigmoid_binary_cross_entropy(logits_batch.ravel(), label_batch.ravel())
        return summed_loss(losses_B, None if mask_batch is None else mask_batch.ravel())

    def predict(self, params: Any, model_state: Any, batch: Batch) -> dict[str, Any]:
        logits, _ = self.forward(params, batch, model_state, Pass())
        return {"loss": self.loss_fn(batch["targets"], logits)["per_example"]}
