"""Generated images that a small model can learn to tell apart."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from algoray.runner.data import Split

# Odd sizes, so that evaluation always meets a padded batch.
_SIZES: dict[Split, int] = {"train": 512, "validation": 101, "test": 67}


def noisy_classes(
    shape: tuple[int, ...], classes: int, top: int
) -> dict[Split, dict[str, NDArray[Any]]]:
    """Return each split's `image` (uint8, up to `top`) and `label`: a pattern and noise."""
    rng = np.random.default_rng(0)
    patterns = rng.integers(0, top // 2 + 1, (classes, *shape), np.uint8)
    splits = {}
    for split, size in _SIZES.items():
        labels = rng.integers(0, classes, size)
        noise = rng.integers(0, top // 2 + 1, (size, *shape), np.uint8)
        splits[split] = {"image": patterns[labels] + noise, "label": labels}
    return splits
