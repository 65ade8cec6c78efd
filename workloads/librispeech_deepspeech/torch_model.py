"""`librispeech_deepspeech` in PyTorch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import rnn

from algoray.datasets.librispeech.preparing import CLASSES
from algoray.trainers.shard_mode import mode
from algoray.workloads.common import torch_speech
from algoray.workloads.common.torch_speech import BatchNorm, LayerNorm, linear
from algoray.workloads.librispeech_deepspeech.facts import DeepSpeech


class _Frames(NamedTuple):
    """The real frames of a batch: as a mask, and as flat indices in the LSTM's packed order."""

    real_BT1: Tensor
    packed_N: Tensor
    batch_sizes_T: Tensor

    @classmethod
    def of(cls, paddings_BT: Tensor) -> "_Frames":
        # The lengths go to the host once for all layers, since that waits for the device.
        lengths_B = (1 - paddings_BT).sum(1).long().clamp(min=1).cpu()
        flat_BT = torch.arange(paddings_BT.numel()).view(paddings_BT.shape)
        order = rnn.pack_padded_sequence(flat_BT, lengths_B, batch_first=True, enforce_sorted=False)
        return cls(1 - paddings_BT[..., None], order.data.to(paddings_BT.device), order.batch_sizes)


class _Lstm(nn.LSTM):
    def flatten_parameters(self) -> None:
        # FSDP frees and refills each parameter's own memory, so they must not be moved.
        if mode() != "full":
            super().flatten_parameters()


class _Layer(nn.Module):
    def __init__(self, sizes: DeepSpeech) -> None:
        super().__init__()
        self.sizes = sizes
        if sizes.layer_norm_inside:
            self.normalization_layer = LayerNorm(sizes.width)
        else:
            self.bn_normalization_layer = BatchNorm(sizes, "weight", all_ranks=True)

    def _branch(self, x: Tensor, frames: _Frames, rate: float) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor, frames: _Frames, rate: float, update: bool) -> Tensor:
        if self.sizes.layer_norm_inside:
            normal = self.normalization_layer(x)
        else:
            normal = self.bn_normalization_layer(x, frames.real_BT1, update)
        output = self._branch(normal, frames, rate)
        return x + output if self.sizes.residual else output


class Recurrent(_Layer):
    def __init__(self, sizes: DeepSpeech) -> None:
        super().__init__(sizes)
        self.lstm = _Lstm(sizes.width, sizes.width // 2, batch_first=True, bidirectional=True)

    def _branch(self, x: Tensor, frames: _Frames, rate: float) -> Tensor:
        flat_ND = x.flatten(0, 1)
        packed = rnn.PackedSequence(flat_ND.index_select(0, frames.packed_N), frames.batch_sizes_T)
        output_ND = self.lstm(packed)[0].data.to(x.dtype)
        return torch.zeros_like(flat_ND).index_copy(0, frames.packed_N, output_ND).view(x.shape)


class FeedForward(_Layer):
    def __init__(self, sizes: DeepSpeech) -> None:
        super().__init__(sizes)
        self.lin = linear(sizes.width, sizes.width)

    def _branch(self, x: Tensor, frames: _Frames, rate: float) -> Tensor:
        hidden = getattr(torch, self.sizes.activation)(self.lin(x))
        return functional.dropout(hidden * frames.real_BT1, rate)


class Network(nn.Module):
    def __init__(self, sizes: DeepSpeech) -> None:
        super().__init__()
        self.subsample = torch_speech.Subsample(sizes, "lin")
        self.lstms = nn.ModuleList(Recurrent(sizes) for _ in range(sizes.layers))
        self.ffns = nn.ModuleList(FeedForward(sizes) for _ in range(sizes.feed_forward_layers))
        self.ln = nn.Identity() if sizes.layer_norm_inside else LayerNorm(sizes.width)
        self.lin = linear(sizes.width, CLASSES)

    def forward(self, features_BTM: Tensor, paddings_BT: Tensor, rate: float, update: bool) -> Any:
        # Before the convolutions are issued, so that the wait for the device is short.
        frames = _Frames.of(paddings_BT[:, ::4])
        x, paddings_BT = self.subsample(features_BTM, paddings_BT)
        x = functional.dropout(x, rate)
        for layer in (*self.lstms, *self.ffns):
            x = layer(x, frames, rate, update)
        return self.lin(self.ln(x)), paddings_BT


class Workload(torch_speech.TorchSpeech[DeepSpeech]):
    def build(self) -> nn.Module:
        return Network(self.facts.model)

    def shard_units(self, model: nn.Module) -> Sequence[nn.Module]:
        return [module for module in model.modules() if isinstance(module, _Layer)]
