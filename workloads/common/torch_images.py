"""Image classification in PyTorch: what is done to pixels once they are on the device."""

import functools

import torch

from algoray.runner.data import Batch
from algoray.runner.facts import Model
from algoray.workloads.common.torch_classifier import TorchClassifier


@functools.cache
def _per_channel(values: tuple[float, ...], unit: float, device: torch.device) -> torch.Tensor:
    # Made once: a copy from the host would wait for the device at every step.
    return (torch.tensor(values) * unit).view(-1, 1, 1).to(device)


class TorchImageClassifier(TorchClassifier[Model]):
    """Normalises the pixels, and applies mixup to a batch that has `mix`."""

    classes: int
    # The pixel value that is 1 in `train_mean` and `train_stddev`.
    pixel_unit = 1.0

    def _normalised(self, pixels_BHWC: torch.Tensor) -> torch.Tensor:
        mean, stddev = (
            _per_channel(values, self.pixel_unit, pixels_BHWC.device)
            for values in (self.train_mean, self.train_stddev)
        )
        # Channels-last strides would select other kernels than the official batches do.
        return (pixels_BHWC.permute(0, 3, 1, 2).contiguous() - mean).div_(stddev)

    def finish_batch(self, batch: Batch) -> Batch:
        if "mix" not in batch:
            inputs = self._normalised(batch["inputs"])
            return {**batch, "inputs": inputs, "targets": batch["targets"].long()}

        def mixed(rows: torch.Tensor) -> torch.Tensor:
            return torch.lerp(rows[:-1], rows[1:], batch["mix"].view(-1, *[1] * (rows.ndim - 1)))

        # The example before this rank's first comes along, so that mixing needs no collective.
        pixels, labels = (
            torch.cat([batch["before"][key], batch[key]]) for key in ("inputs", "targets")
        )
        one_hot = labels[:, None] == torch.arange(self.classes, device=labels.device)
        return {"inputs": mixed(self._normalised(pixels)), "targets": mixed(one_hot.float())}
