"""From a slice's k-space to an example.

A mask keeps whole columns, so the transform along them is done once, by `half_transform`. What
is left for each batch reads only the columns that its mask keeps.
"""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

SIDE = 320
CENTER_FRACTION, ACCELERATION = 0.08, 4
CLIP = 6


@functools.cache
def eval_draws(width: int) -> NDArray[np.float32]:
    """Return TensorFlow's stateless uniform numbers for the seed (0, 0), by Philox4x32-10.

    >>> eval_draws(2)
    array([0.21101546, 0.70601   ], dtype=float32)
    """
    words: list[int] = []
    for block in range(-(-width // 4)):
        a, b, c, d = block, 0, 0x33DA8054, 0xFF2F51A8
        low_key, high_key = 0xDD5B9083, 0xDF7A3EF6
        for _ in range(10):
            high_a, low_a = divmod(a * 0xD2511F53, 2**32)
            high_c, low_c = divmod(c * 0xCD9E8D57, 2**32)
            a, b, c, d = high_c ^ b ^ low_key, low_c, high_a ^ d ^ high_key, low_a
            low_key, high_key = (low_key + 0x9E3779B9) % 2**32, (high_key + 0xBB67AE85) % 2**32
        words += a, b, c, d
    return np.array([word % 2**23 / 2**23 for word in words[:width]], np.float32)


def kept_columns(draws: NDArray[np.float32]) -> NDArray[np.intp]:
    """Return the columns that the mask keeps, given a uniform number for each."""
    width = len(draws)
    band = int(np.float32(CENTER_FRACTION) * np.float32(width))
    kept = draws < np.float32((width / ACCELERATION - band) / (width - band))
    start = (width - band + 1) // 2
    kept[start : start + band] = True
    return np.flatnonzero(kept)


def _inverse(spectrum: NDArray[np.complex64], side: int) -> NDArray[np.complex64]:
    """Return the centre of the centred inverse transform along the last axis."""
    from scipy import fft

    length = spectrum.shape[-1]
    # Shifting the spectrum first would only turn phases, which the magnitude forgets.
    centre = (np.arange(side) + (length - side) // 2 - length // 2) % length
    return np.asarray(fft.ifft(spectrum, norm="ortho").take(centre, -1))


def half_transform(kspace_HW: NDArray[np.complex64], side: int = SIDE) -> NDArray[np.complex64]:
    """Return each column of k-space, transformed and cropped, as a row."""
    return _inverse(kspace_HW.T, side)


def example(
    columns_WH: NDArray[np.complex64], target_HW: NDArray[np.float32], draws: NDArray[np.float32]
) -> dict[str, Any]:
    """Return `inputs`, `targets`, `mean` and `std` under the mask of these draws."""
    kept = kept_columns(draws)
    masked_HW = np.zeros(columns_WH.shape[::-1], np.complex64)
    masked_HW[:, kept] = columns_WH[kept].T
    image_HW = np.abs(_inverse(masked_HW, len(target_HW)))
    mean, std = image_HW.mean(), image_HW.std()
    return {
        "inputs": ((image_HW - mean) / std).clip(-CLIP, CLIP),
        "targets": ((target_HW - mean) / std).clip(-CLIP, CLIP),
        "mean": mean,
        "std": std,
    }
