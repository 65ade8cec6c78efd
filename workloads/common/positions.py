"""The fixed position table of the translation and speech models."""

import numpy as np
from numpy.typing import NDArray


def sinusoids(length: int, width: int) -> NDArray[np.float32]:
    """Return a row for each position: sines, then cosines, at rates from 1 down to 1/10,000."""
    angles = np.arange(length)[:, None] * np.geomspace(1, 1e-4, width // 2)
    return np.concatenate([np.sin(angles), np.cos(angles)], -1).astype(np.float32)
