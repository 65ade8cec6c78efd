"""`finewebedu_lm` in PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from algoray.runner.data import Batch
from algoray.workloads.common.torch_classifier import summed_loss
from algoray.workloads.common.torch_workload import TorchWorkload
from algoray.workloads.common.workload import Pass
from algoray.workloads.finewebedu_lm.facts import EPSILON, Decoder

# Evaluation holds the logits of this many tokens at a time, or they would take 13 GB a device.
_EVAL_TOKENS = 8_192


def _linear(fan_in: int, width: int, std: float) -> nn.Linear:
    layer = nn.Linear(fan_in, width, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


def _rotated_unit(x_BTHK: Tensor, rotations: Tensor) -> Tensor:
    (a, b), (cos, sin) = x_BTHK.float().unflatten(-1, (-1, 2)).unbind(-1), rotations.unbind(-1)
    x_BTHK = torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)
    lengths: Tensor = torch.linalg.vector_norm(x_BTHK, dim=-1, keepdim=True)
    return x_BTHK / (lengths + EPSILON)


class _Attention(nn.Module):
    def __init__(self, model: Decoder) -> None:
        super().__init__()
        self.heads = model.heads
        self.attn_scale = nn.Parameter(torch.tensor(model.attention_scale))
        self.w_qkv = _linear(model.width, 3 * model.width, model.init_std)
        self.w_out = _linear(model.width, model.width, model.residual_std)

    def forward(self, x_BTD: Tensor, rotations: Tensor) -> Any:
        query, key, value = self.w_qkv(x_BTD).unflatten(-1, (3, self.heads, -1)).unbind(2)
        # The fused kernel takes only a constant scale, so the learned one goes into the queries.
        query = self.attn_scale * _rotated_unit(query, rotations)
        key = _rotated_unit(key, rotations)
        query, key, value = (part.to(value.dtype).transpose(1, 2) for part in (query, key, value))
        mixed = functional.scaled_dot_product_attention(
            query, key, value, is_causal=True, scale=1.0
        )
        return self.w_out(mixed.transpose(1, 2).flatten(2))


class _Mlp(nn.Module):
    def __init__(self, model: Decoder) -> None:
        super().__init__()
        self.fc1 = _linear(model.width, 2 * model.hidden, model.init_std)
        self.fc2 = _linear(model.hidden, model.width, model.residual_std)

    def forward(self, x_BTD: Tensor) -> Any:
        return self.fc2(functional.glu(self.fc1(x_BTD)))


class _Block(nn.Module):
    def __init__(self, model: Decoder) -> None:
        super().__init__()
        self.attn = _Attention(model)
        self.attn_norm = nn.RMSNorm(model.width, EPSILON)
        self.mlp = _Mlp(model)
        self.mlp_norm = nn.RMSNorm(model.width, EPSILON)

    def forward(self, x_BTD: Tensor, rotations: Tensor) -> Any:
        x_BTD = x_BTD + self.attn(self.attn_norm(x_BTD), rotations)
        return x_BTD + self.mlp(self.mlp_norm(x_BTD))


class _Network(nn.Module):
    freqs_cis: Tensor

    def __init__(self, model: Decoder) -> None:
        super().__init__()
        table_VD = torch.empty(model.vocabulary, model.width).normal_(std=model.init_std)
        self.embed_tokens = nn.Embedding.from_pretrained(table_VD, freeze=False)
        self.layers = nn.ModuleList(_Block(model) for _ in range(model.layers))
        self.out_norm = nn.RMSNorm(model.width, EPSILON)
        self.lm_head = nn.Linear(model.width, model.vocabulary, bias=False, device="meta")
        self.lm_head.weight = self.embed_tokens.weight
        self.register_buffer("freqs_cis", torch.from_numpy(model.rotations()), persistent=False)

    def forward(self, tokens_BT: Tensor) -> Any:
        x_BTD = self.embed_tokens(tokens_BT)
        for layer in self.layers:
            x_BTD = layer(x_BTD, self.freqs_cis[:, : tokens_BT.shape[1]])
        return self.lm_head(self.out_norm(x_BTD))


class Workload(TorchWorkload[Decoder]):
    output_names = ("embed_tokens.weight", "lm_head.weight")

    def build(self) -> nn.Module:
        return _Network(self.facts.model)

    def shard_units(self, model: nn.Module) -> Sequence[nn.Module]:
        return [module for module in model.modules() if isinstance(module, _Block)]

    def finish_batch(self, batch: Batch) -> Batch:
        return {**batch, "targets": batch["targets"].long()}

    def forward(self, model: nn.Module, batch: Mapping[str, Any], how: Pass) -> Any:
        inputs = batch["inputs"]
        return model(inputs.argmax(-1) if inputs.ndim == 3 else inputs)

    def loss_fn(
        self,
        label_batch: Any,
        logits_batch: Any,
        mask_batch: Any = None,
        label_smoothing: Any = 0.0,
    ) -> dict[str, Any]:
        losses = functional.cross_entropy(
            logits_batch.flatten(0, -2),
            label_batch.flatten(),
            reduction="none",
            label_smoothing=label_smoothing,
        )
        return summed_loss(losses.view_as(label_batch), mask_batch)

    def predict(self, params: Any, model_state: Any, batch: Batch) -> dict[str, Any]:
        rows, losses = max(_EVAL_TOKENS // batch["inputs"].shape[1], 1), []
        pieces = zip(batch["inputs"].split(rows), batch["targets"].split(rows), strict=True)
        for inputs_BT, targets_BT in pieces:
            logits_NV = self.eval_logits(params, {"inputs": inputs_BT}).flatten(0, 1)
            losses.append(functional.cross_entropy(logits_NV, targets_BT.ravel(), reduction="none"))
        return {"loss": torch.cat(losses).view_as(batch["targets"])}
