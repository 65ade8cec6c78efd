"""Bringing pixels to the size that a model takes."""

import functools
import importlib.util
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from algoray.datasets.imagenet import geometry
from algoray.datasets.imagenet.geometry import SIDE

HAS_SIMD = importlib.util.find_spec("cykooz_resizer") is not None


def _with_pillow(pixels: NDArray[np.uint8], height: int, width: int) -> NDArray[np.uint8]:
    return np.asarray(Image.fromarray(pixels).resize((width, height), Image.Resampling.BILINEAR))


@functools.cache
def _simd() -> tuple[Any, Any]:
    import cykooz_resizer as simd

    return simd, simd.ResizeOptions(simd.ResizeAlg.convolution(simd.FilterType.bilinear))


def resize(pixels: NDArray[np.uint8], side: int) -> NDArray[np.uint8]:
    """Return the pixels as a square: Pillow's antialiased bilinear, but for rare roundings."""
    height, width, _ = pixels.shape
    if height == width == side:
        return pixels
    if not HAS_SIMD:
        return _with_pillow(pixels, side, side)
    simd, bilinear = _simd()
    resizer, rgb = simd.Resizer(), simd.PixelType.U8x3
    narrow, square = simd.ImageData(side, height, rgb), simd.ImageData(side, side, rgb)
    # Pillow rounds between its passes, and for most shapes the horizontal one is the first. In one
    # call the vertical one would be, which moves pixels by 0.16 levels on average.
    resizer.resize(simd.ImageData(width, height, rgb, pixels.tobytes()), narrow, bilinear)
    resizer.resize(narrow, square, bilinear)
    return np.frombuffer(square.get_buffer(), np.uint8).reshape(side, side, 3)


def validation_crop(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return what torchvision's `Resize(256)` and `CenterCrop(224)` make of a whole image."""
    height, width = geometry.resized_size(*pixels.shape[:2])
    return geometry.validation_box(height, width).of(_with_pillow(pixels, height, width))


def v2_crop(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Return what the official test split makes of a whole image, rounded to whole levels."""
    square = geometry.central_box(*pixels.shape[:2]).of(pixels)
    return np.rint(tensorflow_bicubic(square)).clip(0, 255).astype(np.uint8)


@functools.lru_cache(maxsize=1_024)
def _bicubic_matrix(size: int, side: int) -> Any:
    """Return the sparse weights that bring one axis to `side`: four taps, whatever the scale."""
    from scipy import sparse

    centre_O = (np.arange(side) + 0.5) * size / side - 0.5
    taps_OK = np.floor(centre_O).astype(int)[:, None] + np.arange(-1, 3)
    x = np.abs(taps_OK - centre_O[:, None])
    keys_OK = np.where(x <= 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    keys_OK *= (taps_OK >= 0) & (taps_OK < size)
    weights_OK = (keys_OK / keys_OK.sum(1, keepdims=True)).astype(np.float32)
    rows = weights_OK.ravel(), taps_OK.clip(0, size - 1).ravel(), 4 * np.arange(side + 1)
    return sparse.csr_array(rows, shape=(side, size))


def tensorflow_bicubic(pixels: NDArray[np.uint8], side: int = SIDE) -> NDArray[np.float32]:
    """Return the pixels as a square, without antialiasing, rounding or clipping."""
    height, width, _ = pixels.shape
    short = _bicubic_matrix(height, side) @ pixels.reshape(height, -1).astype(np.float32)
    # Transposing whole matrices is several times quicker than swapping axes around the colours.
    square = _bicubic_matrix(width, side) @ short.T.reshape(width, -1)
    return np.ascontiguousarray(square.reshape(-1, side).T).reshape(side, side, 3)
