"""`ogbg` in JAX."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from algoray.datasets.ogbg.molecules import TASKS
from algoray.datasets.ogbg.packs import GraphsTuple
from algoray.runner.data import Batch, Share
from algoray.runner.facts import Facts, Setup
from algoray.workloads.common.jax_classifier import summed_loss
from algoray.workloads.common.jax_layers import Dropout
from algoray.workloads.common.jax_workload import JaxWorkload
from algoray.workloads.common.workload import Pass
from algoray.workloads.ogbg.facts import GraphNetwork, require_alike, require_stateless


class _Network(nn.Module):
    model: GraphNetwork

    @nn.compact
    def __call__(self, graphs: GraphsTuple, how: Pass) -> jax.Array:
        model = self.model

        def block(*parts: jax.Array) -> jax.Array:
            x = jnp.concatenate(parts, 1)
            for width in model.hidden_dims:
                x = nn.Dense(width)(x)
                x = getattr(nn, model.activation_fn_name)(nn.LayerNorm()(x))
                x = Dropout()(x, not how.train, how.dropout_rate)
            return x

        slots, size = len(graphs.n_node), len(graphs.nodes)
        node_homes = jnp.repeat(jnp.arange(slots), graphs.n_node, total_repeat_length=size)
        edge_homes = jnp.repeat(
            jnp.arange(slots), graphs.n_edge, total_repeat_length=len(graphs.edges)
        )
        nodes = nn.Dense(model.latent_dim, name="node_embedding")(graphs.nodes)
        edges = nn.Dense(model.latent_dim, name="edge_embedding")(graphs.edges)
        wholes = jnp.zeros((slots, TASKS))
        for _ in range(model.num_message_passing_steps):
            edges = block(edges, nodes[graphs.senders], nodes[graphs.receivers], wholes[edge_homes])
            sent = jax.ops.segment_sum(edges, graphs.senders, size)
            received = jax.ops.segment_sum(edges, graphs.receivers, size)
            nodes = block(nodes, sent, received, wholes[node_homes])
            node_sums = jax.ops.segment_sum(nodes, node_homes, slots)
            wholes = block(node_sums, jax.ops.segment_sum(edges, edge_homes, slots), wholes)
        return nn.Dense(TASKS)(wholes)


class Workload(JaxWorkload[GraphNetwork]):
    def __init__(self, facts: Facts[GraphNetwork], setup: Setup) -> None:
        super().__init__(facts, setup)
        layers = 3 * facts.model.num_message_passing_steps * len(facts.model.hidden_dims)
        self.output_key = f"Dense_{layers}"

    def init(self, rng: jax.Array) -> tuple[Any, Any]:
        graphs = self.facts.dataset.synthetic().train_batch(0, 0, Share(1))["inputs"]
        return _Network(self.facts.model).init(rng, graphs, Pass())["params"], None

    def finish_per_device(self, batch: Batch) -> Batch:
        """Number the nodes within each pack, since under `pmap` a device sees only its own."""
        graphs = batch["inputs"]
        size = graphs.nodes.shape[1]
        local = graphs._replace(senders=graphs.senders % size, receivers=graphs.receivers % size)
        return {**batch, "inputs": local}

    def forward(
        self, params: Any, batch: Mapping[str, Any], model_state: Any, how: Pass
    ) -> tuple[Any, Any]:
        require_stateless(model_state)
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
        require_alike(label_batch, logits_batch, mask_batch)
        mask_GT = jnp.ones_like(logits_batch) if mask_batch is None else mask_batch
        # Officially the smoothing is spread over the tasks, not over a task's two classes.
        labels_GT = optax.smooth_labels(jnp.where(mask_GT, label_batch, 0.0), label_smoothing)
        losses_GT = optax.sigmoid_binary_cross_entropy(logits_batch, labels_GT)
        losses = summed_loss(jnp.where(mask_GT, losses_GT, 0), None)
        return {**losses, "n_valid_examples": mask_GT.sum()}

    def predict(self, params: Any, model_state: Any, batch: Batch) -> dict[str, Any]:
        return {"logits": self.forward(params, batch, None, Pass())[0]}
