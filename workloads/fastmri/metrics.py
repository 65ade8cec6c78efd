"""SSIM, in operations that NumPy, JAX and PyTorch share, so that it runs on the device."""

from collections.abc import Mapping
from typing import Any

WINDOW = 7


def _window_means(images_BHW: Any) -> Any:
    # Sums of slices, since a GPU would round a convolution to TF32.
    _, height, width = images_BHW.shape
    rows_BHW: Any = sum(images_BHW[:, i : height - WINDOW + 1 + i] for i in range(WINDOW))
    return sum(rows_BHW[:, :, i : width - WINDOW + 1 + i] for i in range(WINDOW)) / WINDOW**2


def ssim(outputs_BHW: Any, batch: Mapping[str, Any]) -> Any:
    """Return each slice's structural similarity to its target, in the scanner's units."""
    mean, std, peak = (batch[key][:, None, None] for key in ("mean", "std", "volume_max"))
    peak = peak + (peak == 0)
    # The mean joins only the first moments; in the second it would cost float32 its digits.
    x, y = outputs_BHW * (std / peak), batch["targets"] * (std / peak)
    mean_x, mean_y = _window_means(x), _window_means(y)
    unbiased = WINDOW**2 / (WINDOW**2 - 1)
    variances = unbiased * (_window_means(x * x + y * y) - mean_x**2 - mean_y**2)
    covariance = unbiased * (_window_means(x * y) - mean_x * mean_y)
    mean_x, mean_y = mean_x + mean / peak, mean_y + mean / peak
    brightness = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
    structure = (2 * covariance + 0.03**2) / (variances + 0.03**2)
    return (brightness * structure).mean((1, 2)).clip(-1, 1)


def slice_figures(outputs_BHW: Any, batch: Mapping[str, Any]) -> dict[str, Any]:
    """Return the predictions whose means are reported."""
    errors_B = abs(outputs_BHW - batch["targets"]).mean((1, 2))
    return {"ssim": ssim(outputs_BHW, batch), "loss": errors_B}
