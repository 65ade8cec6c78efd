"""`imagenet_vit` in PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from algoray.datasets.imagenet.labels import CLASSES
from algoray.workloads.common.torch_images import TorchImageClassifier
from algoray.workloads.common.torch_layers import lecun_normal_
from algoray.workloads.common.workload import Pass
from algoray.workloads.imagenet_vit.facts import EPSILON, Sizes

_BIAS_STD = 1e-6


def _xavier(width_in: int, width: int, bias_std: float = 0.0) -> nn.Linear:
    layer = nn.Linear(width_in, width)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.normal_(layer.bias, std=bias_std)
    return layer


def _attend(heads: int, rate: float, *projected_BTD: Tensor) -> Tensor:
    query, key, value = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in projected_BTD)
    mixed_BHTK = functional.scaled_dot_product_attention(query, key, value, dropout_p=rate)
    return mixed_BHTK.transpose(1, 2).flatten(2)


class MlpBlock(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        hidden = sizes.mlp_width
        self.linear1 = _xavier(sizes.width, hidden, _BIAS_STD)
        self.glu_linear = _xavier(hidden, hidden, _BIAS_STD) if sizes.use_glu else None
        self.linear2 = _xavier(hidden, sizes.width, _BIAS_STD)

    def forward(self, x: Tensor, rate: float) -> Any:
        hidden = functional.gelu(self.linear1(x), approximate="tanh")
        if self.glu_linear is not None:
            hidden = hidden * self.glu_linear(hidden)
        return self.linear2(functional.dropout(hidden, rate))


class SelfAttention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.heads = sizes.heads
        self.query, self.key, self.value, self.out = (
            _xavier(sizes.width, sizes.width) for _ in range(4)
        )

    def forward(self, x: Tensor, rate: float) -> Any:
        return self.out(_attend(self.heads, rate, self.query(x), self.key(x), self.value(x)))


class EncoderBlock(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.post_norm = sizes.use_post_layer_norm
        self.layer_norm0 = nn.LayerNorm(sizes.width, EPSILON)
        self.self_attention1 = SelfAttention(sizes)
        self.layer_norm2 = nn.LayerNorm(sizes.width, EPSILON)
        self.mlp3 = MlpBlock(sizes)

    def forward(self, x: Tensor, rate: float) -> Tensor:
        halves = (self.layer_norm0, self.self_attention1), (self.layer_norm2, self.mlp3)
        for norm, branch in halves:
            if self.post_norm:
                x = norm(x + functional.dropout(branch(x, rate), rate))
            else:
                x = x + functional.dropout(branch(norm(x), rate), rate)
        return x


class Encoder(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.net = nn.ModuleList(EncoderBlock(sizes) for _ in range(sizes.depth))
        self.encoder_norm = (
            nn.Identity() if sizes.use_post_layer_norm else nn.LayerNorm(sizes.width, EPSILON)
        )

    def forward(self, x: Tensor, rate: float) -> Any:
        for block in self.net:
            x = block(x, rate)
        return self.encoder_norm(x)


class ProbeAttention(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.heads = sizes.heads
        self.q_proj, self.kv_proj, self.out_proj = (
            _xavier(sizes.width, parts * sizes.width, _BIAS_STD) for parts in (1, 2, 1)
        )

    def forward(self, probes_B1D: Tensor, x_BTD: Tensor, rate: float) -> Any:
        keys, values = self.kv_proj(x_BTD).chunk(2, -1)
        return self.out_proj(_attend(self.heads, rate, self.q_proj(probes_B1D), keys, values))


class MAPHead(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.probe = nn.Parameter(nn.init.xavier_uniform_(torch.empty(1, 1, sizes.width)))
        self.mha = ProbeAttention(sizes)
        self.layer_norm = nn.LayerNorm(sizes.width, EPSILON)
        self.mlp = MlpBlock(sizes)

    def forward(self, x_BTD: Tensor, rate: float) -> Any:
        x_BD = self.mha(self.probe.expand(len(x_BTD), -1, -1), x_BTD, rate)[:, 0]
        return x_BD + self.mlp(self.layer_norm(x_BD), rate)


class ViT(nn.Module):
    positions: Tensor

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.pre_logits = nn.Linear(sizes.width, sizes.width)
        self.conv_patch_extract = nn.Conv2d(3, sizes.width, sizes.patch, sizes.patch)
        self.encoder = Encoder(sizes)
        self.head = nn.Linear(sizes.width, CLASSES)
        self.map = MAPHead(sizes) if sizes.use_map else None
        self.register_buffer("positions", torch.from_numpy(sizes.positions()), persistent=False)
        lecun_normal_(self.pre_logits.weight)
        lecun_normal_(self.conv_patch_extract.weight)
        for zero in (self.pre_logits.bias, self.conv_patch_extract.bias, *self.head.parameters()):
            assert zero is not None
            nn.init.zeros_(zero)

    def forward(self, x_BCHW: Tensor, dropout_rate: float = 0.0) -> Any:
        rate = dropout_rate if self.training else 0.0
        x_BTD = self.conv_patch_extract(x_BCHW).flatten(2).transpose(1, 2) + self.positions
        x_BTD = self.encoder(functional.dropout(x_BTD, rate), rate)
        x_BD = x_BTD.mean(1) if self.map is None else self.map(x_BTD, rate)
        return self.head(self.pre_logits(x_BD).tanh())


class Workload(TorchImageClassifier[Sizes]):
    output_names = ("head.weight", "head.bias")
    classes = CLASSES

    def build(self) -> nn.Module:
        return ViT(self.facts.model)

    def shard_units(self, model: nn.Module) -> Sequence[nn.Module]:
        return [module for module in model.modules() if isinstance(module, EncoderBlock)]

    def forward(self, model: nn.Module, batch: Mapping[str, Any], how: Pass) -> Any:
        return model(batch["inputs"], how.dropout_rate)
