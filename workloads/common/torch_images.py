"""Image classification in PyTorch: what is done to pixels once they are on the device."""

import functools
from collections.abc import Callable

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

        def mixed(key: str, prepared: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
            # The example before each run's first comes along, so that mixing needs no collective.
            before = batch["before"][key]
            runs = torch.cat([before[:, None], batch[key].unflatten(0, (len(before), -1))], 1)
            rows = prepared(runs.flatten(0, 1)).unflatten(0, runs.shape[:2])
            weight = batch["mix"].view(len(before), -1, *[1] * (rows.ndim - 2))
            return torch.lerp(rows[:, :-1], rows[:, 1:], weight).flatten(0, 1)

        def one_hot(labels: torch.Tensor) -> torch.Tensor:
            return (labels[:, None] == torch.arange(self.classes, device=labels.device)).float()

        return {"inputs": mixed("inputs", self._normalised), "targets": mixed("targets", one_hot)}
