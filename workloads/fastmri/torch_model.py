"""`fastmri` in PyTorch."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from algoray.runner.data import Batch
from algoray.runner.facts import Facts, Setup
from algoray.workloads.common.torch_classifier import summed_loss
from algoray.workloads.common.torch_layers import SequentialWithDropout, lecun_normal_
from algoray.workloads.common.torch_workload import TorchWorkload
from algoray.workloads.common.workload import Pass
from algoray.workloads.fastmri.facts import UNet
from algoray.workloads.fastmri.metrics import slice_figures


def _activation(model: UNet) -> nn.Module:
    return nn.Tanh() if model.use_tanh else nn.LeakyReLU(0.2)


class _ChannelDropout(nn.Module):
    """Its rate is a tensor, since `torch.compile` compiles anew for each rate that is a number."""

    takes_rate = True

    def forward(self, x_BCHW: torch.Tensor, rate: torch.Tensor) -> torch.Tensor:
        if not self.training:
            return x_BCHW
        kept_BC = torch.rand(x_BCHW.shape[:2], device=x_BCHW.device) >= rate
        scales_BC = torch.where(kept_BC, 1 / (1 - rate), 0)
        return x_BCHW * scales_BC[..., None, None].to(x_BCHW.dtype)


class _Block(nn.Module):
    takes_rate = True

    def __init__(self, model: UNet, fan_in: int, width: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for channels in (fan_in, width):
            layers += [
                nn.Conv2d(channels, width, 3, padding=1, bias=False),
                nn.GroupNorm(1, width, 1e-6) if model.use_layer_norm else nn.InstanceNorm2d(width),
                _activation(model),
                _ChannelDropout(),
            ]
        self.conv_layers = SequentialWithDropout(*layers)

    def forward(self, x: torch.Tensor, rate: torch.Tensor) -> Any:
        return self.conv_layers(x, rate)


class _Upsample(nn.Module):
    def __init__(self, model: UNet, width: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.ConvTranspose2d(2 * width, width, 2, stride=2, bias=False),
            nn.InstanceNorm2d(width),
            _activation(model),
        )

    def forward(self, x: torch.Tensor) -> Any:
        return self.layers(x)


class _Network(nn.Module):
    def __init__(self, model: UNet) -> None:
        super().__init__()
        widths = model.widths
        self.down_sample_layers = nn.ModuleList(
            _Block(model, fan_in, width)
            for fan_in, width in zip([1, *widths[:-1]], widths, strict=True)
        )
        self.conv = _Block(model, widths[-1], 2 * widths[-1])
        *inner, last = (_Block(model, 2 * width, width) for width in reversed(widths))
        output = nn.Conv2d(widths[0], 1, 1)
        self.up_conv = nn.ModuleList([*inner, SequentialWithDropout(last, output)])
        self.up_transpose_conv = nn.ModuleList(_Upsample(model, w) for w in reversed(widths))
        for parameter in self.parameters():
            # For a transposed convolution this takes the outputs for the fan-in, as officially.
            if parameter.ndim == 4:
                lecun_normal_(parameter)
        nn.init.zeros_(output.get_parameter("bias"))

    def forward(self, images_BHW: torch.Tensor, dropout_rate: torch.Tensor) -> Any:
        x, skips = images_BHW[:, None], []
        for block in self.down_sample_layers:
            skips.append(block(x, dropout_rate))
            x = functional.avg_pool2d(skips[-1], 2)
        x = self.conv(x, dropout_rate)
        for upsample, block in zip(self.up_transpose_conv, self.up_conv, strict=True):
            x, skip = upsample(x), skips.pop()
            if x.shape != skip.shape:
                short = (0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2])
                x = functional.pad(x, short, "reflect")
            x = block(torch.cat([x, skip], 1), dropout_rate)
        # A copy, since FSDP would lose its hook if a view were changed in place.
        return x[:, 0].clone()


class Workload(TorchWorkload[UNet]):
    def __init__(self, facts: Facts[UNet], setup: Setup) -> None:
        super().__init__(facts, setup)
        layer = f"up_conv.{facts.model.num_pool_layers - 1}.1"
        self.output_names = (f"{layer}.weight", f"{layer}.bias")

    def build(self) -> nn.Module:
        return _Network(self.facts.model)

    def shard_units(self, model: nn.Module) -> Sequence[nn.Module]:
        return [module for module in model.modules() if isinstance(module, _Block)]

    def forward(self, model: nn.Module, batch: Mapping[str, Any], how: Pass) -> Any:
        inputs = batch["inputs"]
        return model(inputs, torch.full((), float(how.dropout_rate), device=inputs.device))

    def loss_fn(
        self,
        label_batch: Any,
        logits_batch: Any,
        mask_batch: Any = None,
        label_smoothing: Any = 0.0,
    ) -> dict[str, Any]:
        return summed_loss((logits_batch - label_batch).abs().mean((1, 2)), mask_batch)

    def predict(self, params: Any, model_state: Any, batch: Batch) -> dict[str, Any]:
        return slice_figures(self.eval_logits(params, batch), batch)
