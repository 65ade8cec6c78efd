"""`criteo1tb` in PyTorch."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from algoray.runner.data import Batch
from algoray.runner.facts import Facts, Setup
from algoray.workloads.common.torch_classifier import summed_loss
from algoray.workloads.common.torch_layers import CustomDropout, SequentialWithDropout
from algoray.workloads.common.torch_workload import TorchWorkload
from algoray.workloads.common.workload import Pass
from algoray.workloads.criteo1tb.facts import Dlrm

_CHUNKS = [f"embedding_chunk_{quarter}" for quarter in range(4)]


class _Block(nn.Module):
    takes_rate = True

    def __init__(self, layers: list[nn.Module], residual: bool) -> None:
        super().__init__()
        self.module = SequentialWithDropout(*layers)
        self.residual = residual

    def forward(self, x: torch.Tensor, p: float) -> torch.Tensor:
        y: torch.Tensor = self.module(x, p)
        return x + y if self.residual else y


def _mlp(model: Dlrm, widths: tuple[int, ...], top: bool) -> SequentialWithDropout:
    members: list[nn.Module] = []
    last = len(widths) - 2
    for depth, (fan_in, width) in enumerate(itertools.pairwise(widths)):
        linear = nn.Linear(fan_in, width)
        (nn.init.xavier_normal_ if top else nn.init.xavier_uniform_)(linear.weight)
        nn.init.normal_(linear.bias, std=math.sqrt(1 / width))
        layers: list[nn.Module] = [linear]
        if hidden := not (top and depth == last):
            layers.append(nn.ReLU(inplace=True))
        if hidden and model.use_layer_norm:
            layers.append(nn.LayerNorm(width, eps=1e-6))
        if top and depth == last - 1:
            layers.append(CustomDropout())
        members += [_Block(layers, hidden and depth > 0)] if model.use_resnet else layers
    return SequentialWithDropout(*members)


class _Network(nn.Module):
    def __init__(self, model: Dlrm) -> None:
        super().__init__()
        self.model = model
        for name in _CHUNKS:
            chunk = torch.empty(model.vocab_size // len(_CHUNKS), model.embed_dim)
            self.register_parameter(name, nn.Parameter(chunk.uniform_(0, model.table_scale)))
        self.bot_mlp = _mlp(model, (model.num_dense_features, *model.mlp_bottom_dims), top=False)
        self.top_mlp = _mlp(model, (model.joined_width, *model.mlp_top_dims), top=True)
        normed = model.use_layer_norm
        self.embed_ln = nn.LayerNorm(model.embed_dim, eps=1e-6) if normed else nn.Identity()

    def forward(self, inputs: torch.Tensor, dropout_rate: float = 0.0) -> Any:
        dense_BF, buckets_BC = inputs.tensor_split([self.model.num_dense_features], 1)
        bottom_BH = self.bot_mlp(dense_BF, dropout_rate)
        # At the official batch size, one copy of the table is less than a look-up in each chunk.
        table_VE = torch.cat([getattr(self, name) for name in _CHUNKS])
        rows_BCE = self.embed_ln(functional.embedding(buckets_BC.long() % len(table_VE), table_VE))
        if self.model.use_resnet:
            rest_BP = rows_BCE.flatten(1)
        else:
            all_BCE = torch.cat([bottom_BH[:, None], rows_BCE], 1)
            count = all_BCE.shape[1]
            left, right = torch.triu_indices(count, count, device=inputs.device)
            rest_BP = (all_BCE @ all_BCE.mT).flatten(1).index_select(1, left * count + right)
        return self.top_mlp(torch.cat([bottom_BH, rest_BP], 1), dropout_rate)


class Workload(TorchWorkload[Dlrm]):
    bare_tables = tuple(_CHUNKS)

    def __init__(self, facts: Facts[Dlrm], setup: Setup) -> None:
        super().__init__(facts, setup)
        model = facts.model
        layer = "4.module.0" if model.use_resnet else "13" if model.use_layer_norm else "9"
        self.output_names = (f"top_mlp.{layer}.weight", f"top_mlp.{layer}.bias")
        # What submissions see of the official PyTorch workload; evaluation goes by the facts.
        self.eval_batch_size = min(facts.eval_batch_size, 8_192)
        self.num_eval_train_examples = 83_279_872

    def build(self) -> nn.Module:
        return _Network(self.facts.model)

    def finish_batch(self, batch: Batch) -> Batch:
        if "weights" in batch:
            return batch
        return {**batch, "weights": torch.ones_like(batch["targets"])}

    def forward(self, model: nn.Module, batch: Mapping[str, Any], how: Pass) -> Any:
        return model(batch["inputs"], how.dropout_rate)

    def loss_fn(
        self,
        label_batch: Any,
        logits_batch: Any,
        mask_batch: Any = None,
        label_smoothing: Any = 0.0,
    ) -> dict[str, Any]:
        losses_B = functional.binary_cross_entropy_with_logits(
            logits_batch.flatten(), label_batch.flatten().to(logits_batch.dtype), reduction="none"
        )
        return summed_loss(losses_B, None if mask_batch is None else mask_batch.flatten())

    def predict(self, params: Any, model_state: Any, batch: Batch) -> dict[str, Any]:
        logits = self.eval_logits(params, batch)
        return {"loss": self.loss_fn(batch["targets"], logits)["per_example"]}
