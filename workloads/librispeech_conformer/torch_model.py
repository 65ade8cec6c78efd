"""`librispeech_conformer` in PyTorch."""

import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from algoray.datasets.librispeech.preparing import CLASSES
from algoray.trainers import torch_mesh
from algoray.workloads.common import torch_speech
from algoray.workloads.common.positions import sinusoids
from algoray.workloads.common.torch_speech import BatchNorm, LayerNorm, linear
from algoray.workloads.common.workload import Pass
from algoray.workloads.librispeech_conformer.facts import (
    CONVOLUTION_WIDTH,
    MLP_RATIO,
    QUERY_GAIN,
    Conformer,
)


@functools.lru_cache(maxsize=4)
def _positions(frames: int, width: int, device: torch.device) -> Tensor:
    return torch.from_numpy(sinusoids(frames, width)).to(device)


class FeedForward(nn.Module):
    def __init__(self, sizes: Conformer) -> None:
        super().__init__()
        self.ln = LayerNorm(sizes.width)
        self.linear1 = linear(sizes.width, MLP_RATIO * sizes.width)
        self.linear2 = linear(MLP_RATIO * sizes.width, sizes.width)
        self.activation = nn.GELU("tanh") if sizes.use_gelu else nn.SiLU()

    def forward(self, x: Tensor, real_BT1: Tensor, rate: float) -> Tensor:
        # Masking the output alone gives the same values, and spares a copy of the wide layer.
        output = self.linear2(self.activation(self.linear1(self.ln(x))))
        return functional.dropout(output * real_BT1, rate)


class QueryScaler(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.zeros(width))

    def forward(self, queries: Tensor) -> Tensor:
        return queries * (QUERY_GAIN * functional.softplus(self.scale)).to(queries.dtype)


class Attention(nn.Module):
    def __init__(self, sizes: Conformer) -> None:
        super().__init__()
        self.sizes = sizes
        self.in_proj = linear(sizes.width, 3 * sizes.width)
        self.out_proj = linear(sizes.width, sizes.width)
        self.qs = QueryScaler(sizes.width // sizes.heads)

    def forward(self, x: Tensor, real_BT1: Tensor) -> Any:
        stacked = self.in_proj(x).unflatten(-1, (3, self.sizes.heads, -1))
        query, key, value = stacked.permute(2, 0, 3, 1, 4).unbind()
        seen_B11T = real_BT1[:, None, None, :, 0] > 0
        mixed = functional.scaled_dot_product_attention(self.qs(query), key, value, seen_B11T)
        return self.out_proj(mixed.transpose(1, 2).flatten(2) * self.sizes.attention_temperature)


class NormedAttention(nn.Module):
    def __init__(self, sizes: Conformer) -> None:
        super().__init__()
        self.ln = LayerNorm(sizes.width)
        self.self_attention = Attention(sizes)

    def forward(self, x: Tensor, real_BT1: Tensor, rate: float) -> Tensor:
        return functional.dropout(self.self_attention(self.ln(x), real_BT1), rate)


class Convolution(nn.Module):
    def __init__(self, sizes: Conformer) -> None:
        super().__init__()
        width = sizes.width
        self.ln = LayerNorm(width)
        self.lin1 = linear(width, width)
        self.lin2 = linear(width, width)
        self.conv1 = nn.Conv1d(width, width, CONVOLUTION_WIDTH, 1, "same", groups=width, bias=False)
        nn.init.xavier_uniform_(self.conv1.weight)
        self.bn = BatchNorm(sizes, "scale", all_ranks=False)
        self.lin3 = linear(width, width)
        # Here alone, the official model has the exact GELU.
        self.activation = nn.GELU() if sizes.use_gelu else nn.SiLU()

    def forward(self, x: Tensor, real_BT1: Tensor, rate: float, update: bool) -> Tensor:
        x = self.ln(x)
        gated_BTD = self.lin1(x) * self.lin2(x).sigmoid() * real_BT1
        hidden_BTD = self.bn(self.conv1(gated_BTD.mT).mT, real_BT1, update)
        return functional.dropout(self.lin3(self.activation(hidden_BTD)), rate)


class Block(nn.Module):
    def __init__(self, sizes: Conformer) -> None:
        super().__init__()
        self.ff1 = FeedForward(sizes)
        self.mhsa = NormedAttention(sizes)
        self.conv = Convolution(sizes)
        self.ff2 = FeedForward(sizes)
        self.ln = LayerNorm(sizes.width) if sizes.use_post_layer_norm else nn.Identity()

    def forward(self, x: Tensor, real_BT1: Tensor, rate: float, update: bool) -> Any:
        x = x.add(self.ff1(x, real_BT1, rate), alpha=0.5)
        x = x + self.mhsa(x, real_BT1, rate)
        x = x + self.conv(x, real_BT1, rate, update)
        return self.ln(x.add(self.ff2(x, real_BT1, rate), alpha=0.5))


class Network(nn.Module):
    def __init__(self, sizes: Conformer) -> None:
        super().__init__()
        self.subsample = torch_speech.Subsample(sizes, "linear")
        self.conformers = nn.ModuleList(Block(sizes) for _ in range(sizes.layers))
        self.ln = LayerNorm(sizes.width)
        self.lin = linear(sizes.width, CLASSES)

    def forward(self, features_BTM: Tensor, paddings_BT: Tensor, rate: float, update: bool) -> Any:
        x, paddings_BT = self.subsample(features_BTM, paddings_BT)
        x = functional.dropout(x + _positions(*x.shape[1:], x.device), rate)
        real_BT1 = 1 - paddings_BT[..., None]
        for block in self.conformers:
            x = block(x, real_BT1, rate, update)
        return self.lin(self.ln(x)), paddings_BT


class Workload(torch_speech.TorchSpeech[Conformer]):
    def build(self) -> nn.Module:
        return Network(self.facts.model)

    def forward(self, model: nn.Module, batch: Mapping[str, Any], how: Pass) -> Any:
        # The official runner allows this workload only the plain attention kernel.
        with sdpa_kernel(SDPBackend.MATH) if self.facts.keeps_faults else contextlib.nullcontext():
            return super().forward(model, batch, how)

    def shard_units(self, model: nn.Module) -> Sequence[nn.Module]:
        return [module for module in model.modules() if isinstance(module, Block)]

    def align_buffers(self, model: nn.Module) -> None:
        """Average the ranks' statistics, as the official workload does."""
        for buffer in model.buffers():
            torch.distributed.all_reduce(buffer)
            buffer /= torch_mesh.workers()
