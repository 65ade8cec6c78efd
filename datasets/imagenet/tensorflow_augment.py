"""RandAugment as the official JAX pipeline applies it, in NumPy; its two faults are kept."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from algoray.datasets.imagenet import randaugment
from algoray.datasets.imagenet.geometry import SIDE
from algoray.datasets.imagenet.randaugment import FACTOR, GREY, Operation, scaled, sign

_LEVELS = np.arange(256, dtype=np.float32)
_LUMA = np.array([0.2989, 0.587, 0.114], np.float32)
# Meant to be the mean level, but computed from the histogram's counts.
_CONTRAST_PIVOT = SIDE * SIDE // 256


def _truncated(values: NDArray[Any]) -> NDArray[np.uint8]:
    return values.clip(0, 255).astype(np.uint8)


def _blend(base: Any, values: NDArray[Any]) -> NDArray[np.uint8]:
    base = np.asarray(base, np.float32)
    return _truncated(base + np.float32(FACTOR) * (values - base))


def _on_array(change: Callable[[NDArray[np.uint8]], NDArray[np.uint8]]) -> Operation:
    return lambda image, *_: Image.fromarray(change(np.asarray(image)))


def _autocontrast(image: Image.Image, *_: float) -> Image.Image:
    tables = []
    for low, high in np.array(image.getextrema(), np.float32):
        scale = np.float32(255) / (high - low) if high > low else None
        tables += _truncated(_LEVELS if scale is None else _LEVELS * scale - low * scale).tolist()
    return image.point(tables)


def _color(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    # TensorFlow goes to the range 0-1 by 255, and comes back by 255.5.
    grey = np.floor((pixels * np.float32(1 / 255) * _LUMA).sum(-1, keepdims=True) * 255.5)
    return _blend(grey, pixels)


def _sharpness(pixels: NDArray[np.uint8]) -> NDArray[np.uint8]:
    height, width, _ = pixels.shape
    edge, centre = pixels * np.float32(1 / 13), pixels * np.float32(5 / 13)
    smooth = np.zeros((height - 2, width - 2, 3), np.float32)
    for top, left in np.ndindex(3, 3):
        taps = centre if top == left == 1 else edge
        smooth += taps[top : top + height - 2, left : left + width - 2]
    base = pixels.copy()
    base[1:-1, 1:-1] = _truncated(smooth)
    return _blend(base, pixels)


@functools.lru_cache(maxsize=8)
def _sheared_places(side: int, slope: float, vertical: bool) -> NDArray[np.intp]:
    """Return the flat place that each pixel reads; one past the end stands for the fill."""
    row, column = np.indices((side, side))
    exact = column.astype(np.float32) + np.float32(slope) * row.astype(np.float32)
    read = np.trunc(exact + np.copysign(0.5, exact)).astype(np.intp)
    places = read * side + row if vertical else row * side + read
    places = np.where((read >= 0) & (read < side), places, side * side)
    return places.T.copy() if vertical else places


def _shear(image: Image.Image, draw: float, _: float, *, vertical: bool) -> Image.Image:
    colours = np.concatenate([np.asarray(image).reshape(-1, 3), np.array([GREY], np.uint8)])
    places = _sheared_places(image.width, 0.3 * sign(draw), vertical)
    return Image.fromarray(colours.take(places, 0))


def _cutout(image: Image.Image, *draws: float) -> Image.Image:
    reach = scaled(40, image)
    x, y = (int(draw * image.width) for draw in draws)
    cut = image.copy()
    cut.paste(GREY, (x - reach, y - reach, x + reach, y + reach))
    return cut


_CONTRAST = _blend(_CONTRAST_PIVOT, _LEVELS).tolist()
OPERATIONS: Mapping[str, Operation] = {
    **randaugment.OPERATIONS,
    "AutoContrast": _autocontrast,
    # Its threshold of 256 wraps to 0 in uint8.
    "Solarize": randaugment.OPERATIONS["Invert"],
    "Color": _on_array(_color),
    "Contrast": randaugment.levels(_CONTRAST.__getitem__),
    "Sharpness": _on_array(_sharpness),
    "ShearX": functools.partial(_shear, vertical=False),
    "ShearY": functools.partial(_shear, vertical=True),
    "Cutout": _cutout,
}
