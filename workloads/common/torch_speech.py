"""The front end, layers and CTC loss that the speech models share in PyTorch."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn import functional

from algoray.runner.data import Batch
from algoray.trainers import torch_mesh
from algoray.workloads.common import speech
from algoray.workloads.common.speech_metrics import BLANK
from algoray.workloads.common.torch_workload import TorchWorkload
from algoray.workloads.common.workload import Pass


@functools.cache
def _tables(device: torch.device) -> speech.FrontEnd:
    return speech.FrontEnd(*(torch.from_numpy(t).float().to(device) for t in speech.front_end()))


def log_mel(audio_BS: Tensor, paddings_BS: Tensor) -> tuple[Tensor, Tensor]:
    """Return the normalised features `[B, T, 80]` and their paddings, in float32 always."""
    tables = _tables(audio_BS.device)
    with torch.autocast(audio_BS.device.type, enabled=False):
        scaled_BS = audio_BS * (1 - paddings_BS) / speech.FULL_SCALE
        frames_BTW = scaled_BS.unfold(1, speech.FRAME, speech.HOP)[..., : speech.WINDOW]
        before_BTW = torch.cat([frames_BTW[..., :1], frames_BTW[..., :-1]], -1)
        emphasised_BTW = frames_BTW.sub(before_BTW, alpha=speech.PRE_EMPHASIS)
        spectra_BTF = torch.fft.rfft(emphasised_BTW.mul_(tables.window_W), speech.FFT)
        bands_BTM = (spectra_BTF.real.square() + spectra_BTF.imag.square()) @ tables.weights_FM
        features_BTM = (bands_BTM.clamp(min=speech.BAND_FLOOR).log() - tables.mean_M) / tables.std_M
    return features_BTM, paddings_BS.unfold(1, speech.FRAME, speech.HOP).amin(-1)


def spec_augment(x_BTM: Tensor, paddings_BT: Tensor, sizes: speech.SpeechSizes) -> Tensor:
    """Return the features with random spans of time and of frequency set to 0."""

    def masked(axis: int, extents_B: Tensor, widest_B: Tensor, masks: int) -> Any:
        cells = torch.arange(x_BTM.shape[axis], device=x_BTM.device)
        draws = torch.rand(2, len(x_BTM), masks, device=x_BTM.device)
        return speech.masked_cells(cells, extents_B, widest_B, draws)

    real_B, ones_B = (1 - paddings_BT).sum(1), x_BTM.new_ones(len(x_BTM))
    time_BT = masked(1, real_B, speech.TIME_MASK_SHARE * real_B, sizes.time_masks)
    frequency_BM = masked(
        2, speech.BANDS * ones_B, speech.FREQUENCY_MASK_BANDS * ones_B, sizes.frequency_masks
    )
    return x_BTM.masked_fill(time_BT[:, :, None] | frequency_BM[:, None], 0)


def linear(width_in: int, width: int) -> nn.Linear:
    layer = nn.Linear(width_in, width)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)
    return layer


class LayerNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.zeros(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        epsilon = speech.LAYER_NORM_EPSILON
        return functional.layer_norm(x.float(), x.shape[-1:], 1 + self.scale, self.bias, epsilon)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return _SumOverRanks.forward(context, *gradients)


class BatchNorm(nn.Module):
    """Normalises over real frames, this rank's or all ranks', and zeroes the others."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, sizes: speech.SpeechSizes, scale_name: str, *, all_ranks: bool) -> None:
        super().__init__()
        self.momentum, self.scale_name, self.all_ranks = sizes.momentum, scale_name, all_ranks
        self.register_parameter(scale_name, nn.Parameter(torch.zeros(sizes.width)))
        self.bias = nn.Parameter(torch.zeros(sizes.width))
        self.register_buffer("running_mean", torch.zeros(sizes.width))
        self.register_buffer("running_var", torch.ones(sizes.width))

    def _total(self, x: Tensor) -> Any:
        return _SumOverRanks.apply(x) if self.all_ranks and torch_mesh.workers() > 1 else x

    def forward(self, x_BTD: Tensor, real_BT1: Tensor, update: bool) -> Any:
        if self.training:
            sums = self._total(torch.cat([(x_BTD * real_BT1).sum((0, 1)), real_BT1.sum((0, 1))]))
            count = sums[-1].clamp(min=1)
            mean = sums[:-1] / count
            centred_BTD = (x_BTD - mean) * real_BT1
            var = self._total(centred_BTD.square().sum((0, 1))) / count
            if update:
                self.running_mean.lerp_(mean.detach(), self.momentum)
                self.running_var.lerp_(var.detach(), self.momentum)
        else:
            centred_BTD, var = (x_BTD - self.running_mean) * real_BT1, self.running_var
        gain = (1 + getattr(self, self.scale_name)) * (var + speech.BATCH_NORM_EPSILON).rsqrt()
        return torch.addcmul(self.bias * real_BT1, centred_BTD, gain)


class _HalvingConvolution(nn.Module):
    def __init__(self, channels_in: int, sizes: speech.SpeechSizes) -> None:
        super().__init__()
        self.activation = sizes.activation
        kernel = torch.empty(sizes.channels, channels_in, 3, 3)
        self.kernel = nn.Parameter(nn.init.xavier_uniform_(kernel))
        self.bias = nn.Parameter(torch.zeros(sizes.channels))

    def forward(self, x_BCTM: Tensor, paddings_BT: Tensor) -> Any:
        # TensorFlow's SAME: an even axis is padded only at its end.
        x_BCTM = functional.pad(x_BCTM, (x_BCTM.shape[3] % 2, 1, x_BCTM.shape[2] % 2, 1))
        y_BCTM = functional.conv2d(x_BCTM, self.kernel, self.bias, stride=2)
        # Both activations keep 0, so masking may come first; in place, as this is 82 MB a row.
        y_BCTM *= (1 - paddings_BT)[:, None, :, None]
        return getattr(y_BCTM, f"{self.activation}_")()


class Subsample(nn.Module):
    def __init__(self, sizes: speech.SpeechSizes, linear_name: str) -> None:
        super().__init__()
        self.linear_name = linear_name
        self.conv1 = _HalvingConvolution(1, sizes)
        self.conv2 = _HalvingConvolution(sizes.channels, sizes)
        self.add_module(linear_name, linear(speech.BANDS // 4 * sizes.channels, sizes.width))

    def forward(self, x_BTM: Tensor, paddings_BT: Tensor) -> tuple[Tensor, Tensor]:
        x_BCTM = x_BTM[:, None]
        for convolution in (self.conv1, self.conv2):
            paddings_BT = paddings_BT[:, ::2]
            x_BCTM = convolution(x_BCTM, paddings_BT)
        return getattr(self, self.linear_name)(x_BCTM.permute(0, 2, 3, 1).flatten(2)), paddings_BT


class TorchSpeech(TorchWorkload[speech.Sizes]):
    """A module from log-mel features, paddings, the dropout rate and `update_batch_norm`."""

    output_names = ("lin.weight", "lin.bias")
    use_specaug: bool

    def finish_batch(self, batch: Batch) -> Batch:
        def with_paddings(key: str) -> list[Tensor]:
            columns = torch.arange(batch[key].shape[1], device=batch[key].device)
            return [batch[key].float(), (columns >= batch[f"{key}_length"][:, None]).float()]

        weights = {"weights": batch["weights"]} if "weights" in batch else {}
        return {"inputs": with_paddings("audio"), "targets": with_paddings("tokens"), **weights}

    def forward(self, model: nn.Module, batch: Mapping[str, Any], how: Pass) -> Any:
        features_BTM, paddings_BT = log_mel(*(x.to(torch_mesh.device()) for x in batch["inputs"]))
        if how.train and self.use_specaug:
            features_BTM = spec_augment(features_BTM, paddings_BT, self.facts.model)
        rate = float(how.dropout_rate) if how.train else 0.0
        return model(features_BTM, paddings_BT, rate, how.update_batch_norm)

    def loss_fn(
        self,
        label_batch: Any,
        logits_batch: Any,
        mask_batch: Any = None,
        label_smoothing: Any = 0.0,
    ) -> dict[str, Any]:
        logits_BTV, paddings_BT = logits_batch
        ids_BN, id_paddings_BN = (part.to(logits_BTV.device) for part in label_batch)
        tokens_B = (1 - id_paddings_BN).sum(1)
        if mask_batch is not None:
            mask_batch = mask_batch.to(logits_BTV.device)
            # A masked row gets no targets, or an infinite loss there would spoil the gradient.
            tokens_B = tokens_B * (mask_batch != 0)
        losses_B = functional.ctc_loss(
            logits_BTV.float().log_softmax(-1).transpose(0, 1),
            ids_BN.long(),
            (1 - paddings_BT).sum(1).long(),
            tokens_B.long(),
            blank=BLANK,
            reduction="none",
        )
        if mask_batch is not None:
            losses_B, tokens_B = losses_B * mask_batch, tokens_B * mask_batch
            if self.facts.keeps_faults:
                tokens_B = (tokens_B != 0).float()  # Officially, a mask makes it count utterances.
        count = tokens_B.sum().clamp(min=1)
        return {"summed": losses_B.sum(), "n_valid_examples": count, "per_example": losses_B}

    def predict(self, params: Any, model_state: Any, batch: Batch) -> dict[str, Any]:
        logits_BTV, paddings_BT = self.eval_logits(params, batch)
        return {
            "ctc_loss": self.loss_fn(batch["targets"], (logits_BTV, paddings_BT))["per_example"],
            "best": logits_BTV.argmax(-1).masked_fill(paddings_BT > 0, BLANK),
        }
