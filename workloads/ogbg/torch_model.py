"""`ogbg` in PyTorch."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from algoray.datasets.ogbg.molecules import ATOM_CODES, BOND_CODES, TASKS
from algoray.datasets.ogbg.packs import GraphsTuple
from algoray.runner.data import Batch
from algoray.workloads.common.torch_classifier import summed_loss
from algoray.workloads.common.torch_layers import (
    CustomDropout,
    SequentialWithDropout,
    lecun_normal_,
)
from algoray.workloads.common.torch_workload import TorchWorkload
from algoray.workloads.common.workload import Pass
from algoray.workloads.ogbg.facts import GraphNetwork, require_alike, require_stateless

_ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "relu": nn.ReLU,
    "gelu": functools.partial(nn.GELU, "tanh"),
    "silu": nn.SiLU,
}


def _dense(fan_in: int, width: int) -> nn.Linear:
    layer = nn.Linear(fan_in, width)
    lecun_normal_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


def _block(model: GraphNetwork, fan_in: int) -> SequentialWithDropout:
    layers = OrderedDict[str, nn.Module]()
    for depth, width in enumerate(model.hidden_dims):
        layers[f"dense_{depth}"] = _dense(fan_in, width)
        layers[f"norm_{depth}"] = nn.LayerNorm(width, eps=1e-6)
        layers[f"activation_{depth}"] = _ACTIVATIONS[model.activation_fn_name]()
        layers[f"dropout_{depth}"] = CustomDropout()
        fan_in = width
    return SequentialWithDropout(layers)


def _sums(rows: Tensor, homes: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, rows.shape[1]).index_add_(0, homes, rows)


class _Round(nn.Module):
    def __init__(self, model: GraphNetwork, width: int, whole_width: int) -> None:
        super().__init__()
        hidden = model.hidden_dims[-1]
        self.update_edge_fn = _block(model, 3 * width + whole_width)
        self.update_node_fn = _block(model, width + 2 * hidden + whole_width)
        self.update_global_fn = _block(model, 2 * hidden + whole_width)

    def forward(
        self, states: Sequence[Tensor], links: Sequence[Tensor], rate: float
    ) -> Sequence[Tensor]:
        nodes, edges, wholes = states
        senders, receivers, node_homes, edge_homes = links
        # The gradient of `index_select` is far quicker than that of square brackets.
        ends = [nodes.index_select(0, end) for end in (senders, receivers)]
        joined = torch.cat([edges, *ends, wholes.index_select(0, edge_homes)], 1)
        edges = self.update_edge_fn(joined, rate)
        messages = [_sums(edges, end, len(nodes)) for end in (senders, receivers)]
        joined = torch.cat([nodes, *messages, wholes.index_select(0, node_homes)], 1)
        nodes = self.update_node_fn(joined, rate)
        totals = _sums(nodes, node_homes, len(wholes)), _sums(edges, edge_homes, len(wholes))
        return nodes, edges, self.update_global_fn(torch.cat([*totals, wholes], 1), rate)


class _Network(nn.Module):
    def __init__(self, model: GraphNetwork) -> None:
        super().__init__()
        hidden = model.hidden_dims[-1]
        self.node_embedder = _dense(ATOM_CODES, model.latent_dim)
        self.edge_embedder = _dense(BOND_CODES, model.latent_dim)
        self.graph_network = nn.ModuleList(
            _Round(model, hidden, hidden) if step else _Round(model, model.latent_dim, TASKS)
            for step in range(model.num_message_passing_steps)
        )
        self.decoder = _dense(hidden, TASKS)

    def forward(self, graphs: GraphsTuple, dropout_rate: float = 0.0) -> Any:
        nodes, edges = self.node_embedder(graphs.nodes), self.edge_embedder(graphs.edges)
        links = (
            graphs.senders,
            graphs.receivers,
            # Without its size, the host would wait for the device to count.
            torch.repeat_interleave(graphs.n_node, output_size=len(nodes)),
            torch.repeat_interleave(graphs.n_edge, output_size=len(edges)),
        )
        states = nodes, edges, nodes.new_zeros(len(graphs.n_node), TASKS)
        for step in self.graph_network:
            states = step(states, links, dropout_rate)
        return self.decoder(states[2])


class Workload(TorchWorkload[GraphNetwork]):
    output_names = ("decoder.weight", "decoder.bias")

    def build(self) -> nn.Module:
        return _Network(self.facts.model)

    def shard_units(self, model: nn.Module) -> Sequence[nn.Module]:
        return [module for module in model.modules() if isinstance(module, _Round)]

    def finish_batch(self, batch: Batch) -> Batch:
        graphs = batch["inputs"]
        size = len(graphs.nodes)
        # A rank numbers the nodes of its own pack.
        graphs = graphs._replace(
            senders=graphs.senders.long() % size,
            receivers=graphs.receivers.long() % size,
            n_node=graphs.n_node.long(),
            n_edge=graphs.n_edge.long(),
        )
        return {**batch, "inputs": graphs, "weights": batch["weights"].bool()}

    def model_fn(
        self,
        params: Any,
        augmented_and_preprocessed_input_batch: Mapping[str, Any],
        model_state: Any,
        *how: Any,
        **named: Any,
    ) -> tuple[Any, Any]:
        require_stateless(model_state)
        return super().model_fn(params, augmented_and_preprocessed_input_batch, None, *how, **named)

    def forward(self, model: nn.Module, batch: Mapping[str, Any], how: Pass) -> Any:
        return model(batch["inputs"], how.dropout_rate)

    def loss_fn(
        self,
        label_batch: Any,
        logits_batch: Any,
        mask_batch: Any = None,
        label_smoothing: Any = 0.0,
    ) -> dict[str, Any]:
        require_alike(label_batch, logits_batch, mask_batch)
        mask_GT = torch.ones_like(logits_batch) if mask_batch is None else mask_batch
        known_GT = mask_GT.bool()
        labels_GT = torch.where(known_GT, label_batch, 0.0)
        # Officially the smoothing is spread over the tasks, not over a task's two classes.
        labels_GT = (1 - label_smoothing) * labels_GT + label_smoothing / labels_GT.shape[1]
        losses_GT = functional.binary_cross_entropy_with_logits(
            logits_batch, labels_GT, reduction="none"
        )
        losses = summed_loss(torch.where(known_GT, losses_GT, 0), None)
        return {**losses, "n_valid_examples": mask_GT.sum()}

    def predict(self, params: Any, model_state: Any, batch: Batch) -> dict[str, Any]:
        return {"logits": self.eval_logits(params, batch)}
