"""`ogbg` in JAX."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import linen as nn

from algoray.datasets.ogbg.molecules import TASKS
from algoray.datasets.ogbg.packs import GraphsTuple, official_packs
from algoray.runner.data import Batch, BatchShard
from algoray.runner.facts import Facts, Setup
from algoray.workloads.common.jax_classifier import summed_loss
from algoray.workloads.common.jax_layers import Dropout
from algoray.workloads.common.jax_workload import JaxWorkload
from algoray.workloads.common.workload import Pass
from algoray.workloads.ogbg.facts import GraphNetwork, require_alike, require_stateless


class _Links:
    """For each row of one kind, a row of another kind in the same pack.

    Indexing pack by pack tells the compiler that no device needs another's rows.
    """

    def __init__(self, places_PN: jax.Array, size: int) -> None:
        self._places_PN, self._size = places_PN, size

    def _each_pack(self, use: Any, rows: jax.Array) -> jax.Array:
        by_pack = rows.reshape(len(self._places_PN), -1, rows.shape[-1])
        return jnp.reshape(jax.vmap(use)(by_pack, self._places_PN), (-1, rows.shape[-1]))

    def fetch(self, rows: jax.Array) -> jax.Array:
        return self._each_pack(lambda own, places: own[places], rows)

    def add_up(self, rows: jax.Array) -> jax.Array:
        return self._each_pack(
            lambda own, places: jax.ops.segment_sum(own, places, self._size), rows
        )


def _links(graphs: GraphsTuple) -> list[_Links]:
    """Return the edges' senders and receivers, and the graphs of the nodes and of the edges."""
    packs = jax.device_count() if official_packs(graphs) == jax.device_count() else 1
    slots, size = len(graphs.n_node) // packs, len(graphs.nodes) // packs

    def homes(counts: jax.Array, rows: int) -> _Links:
        repeat = functools.partial(jnp.repeat, jnp.arange(slots), total_repeat_length=rows // packs)
        return _Links(jax.vmap(repeat)(counts.reshape(packs, -1)), slots)

    ends = (jnp.reshape(end, (packs, -1)) % size for end in (graphs.senders, graphs.receivers))
    return [
        *(_Links(end, size) for end in ends),
        homes(graphs.n_node, len(graphs.nodes)),
        homes(graphs.n_edge, len(graphs.edges)),
    ]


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

        senders, receivers, node_homes, edge_homes = _links(graphs)
        nodes = nn.Dense(model.latent_dim, name="node_embedding")(graphs.nodes)
        edges = nn.Dense(model.latent_dim, name="edge_embedding")(graphs.edges)
        wholes = jnp.zeros((len(graphs.n_node), TASKS))
        for _ in range(model.num_message_passing_steps):
            ends = senders.fetch(nodes), receivers.fetch(nodes)
            edges = block(edges, *ends, edge_homes.fetch(wholes))
            messages = senders.add_up(edges), receivers.add_up(edges)
            nodes = block(nodes, *messages, node_homes.fetch(wholes))
            wholes = block(node_homes.add_up(nodes), edge_homes.add_up(edges), wholes)
        return nn.Dense(TASKS)(wholes)


class Workload(JaxWorkload[GraphNetwork]):
    def __init__(self, facts: Facts[GraphNetwork], setup: Setup) -> None:
        super().__init__(facts, setup)
        layers = 3 * facts.model.num_message_passing_steps * len(facts.model.hidden_dims)
        self.output_key = f"Dense_{layers}"

    def init(self, rng: jax.Array) -> tuple[Any, Any]:
        graphs = self.facts.dataset.synthetic().train_batch(0, 0, BatchShard(1))["inputs"]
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
