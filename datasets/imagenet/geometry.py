"""Which part of an image is taken, by the rules of torchvision and of TensorFlow."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

SIDE = 224
RESIZED_SIDE = 256
AREAS = (0.08, 1.0)
ASPECTS = (0.75, 4 / 3)
_TRIES = 10
# TensorFlow rejects a box that covers less of the image than this.
_LEAST_COVER = 0.1
# How many uniform numbers one random box takes.
BOX_DRAWS = 2 * _TRIES + 2


class Box(NamedTuple):
    """A rectangle of pixels."""

    top: int
    left: int
    height: int
    width: int

    def of(self, pixels_HWC: NDArray[np.uint8]) -> NDArray[np.uint8]:
        return pixels_HWC[self.top : self.top + self.height, self.left : self.left + self.width]


def random_boxes(heights: NDArray[Any], widths: NDArray[Any], draws: NDArray[Any]) -> list[Box]:
    """Return a box in each image as `RandomResizedCrop` draws it, from `BOX_DRAWS` uniforms."""
    height_B, width_B = heights.astype(np.int64), widths.astype(np.int64)
    area_BT = (height_B * width_B)[:, None] * np.interp(draws[:, :_TRIES], (0, 1), AREAS)
    aspect_BT = np.exp(np.interp(draws[:, _TRIES : 2 * _TRIES], (0, 1), np.log(ASPECTS)))
    h_BT, w_BT = np.rint(np.sqrt(area_BT / aspect_BT)), np.rint(np.sqrt(area_BT * aspect_BT))
    fits_BT = (h_BT > 0) & (h_BT <= height_B[:, None]) & (w_BT > 0) & (w_BT <= width_B[:, None])
    found_B, first = fits_BT.any(1), (np.arange(len(draws)), fits_BT.argmax(1))
    # Where no try fits, the central box with the aspect clamped to the range.
    h_B = np.where(found_B, h_BT[first], np.minimum(height_B, np.rint(width_B / ASPECTS[0])))
    w_B = np.where(found_B, w_BT[first], np.minimum(width_B, np.rint(height_B * ASPECTS[1])))
    top_B = np.where(found_B, draws[:, -2] * (height_B - h_B + 1), (height_B - h_B) / 2)
    left_B = np.where(found_B, draws[:, -1] * (width_B - w_B + 1), (width_B - w_B) / 2)
    return list(map(Box._make, np.stack([top_B, left_B, h_B, w_B], 1).astype(int).tolist()))


def tensorflow_boxes(heights: NDArray[Any], widths: NDArray[Any], draws: NDArray[Any]) -> list[Box]:
    """Return a box in each image as `sample_distorted_bounding_box` draws it."""
    height_B1, width_B1 = heights.astype(np.int64)[:, None], widths.astype(np.int64)[:, None]
    area_B1 = height_B1 * width_B1
    aspect_BT = np.interp(draws[:, :_TRIES], (0, 1), ASPECTS)
    lowest_BT, highest_BT = (np.rint(np.sqrt(share * area_B1 / aspect_BT)) for share in AREAS)
    fitting_BT = np.minimum(height_B1, np.ceil((width_B1 + 0.5) / aspect_BT) - 1)
    highest_BT = np.minimum(highest_BT, fitting_BT)
    lowest_BT = np.minimum(lowest_BT, highest_BT)
    h_BT = lowest_BT + np.floor(draws[:, _TRIES : 2 * _TRIES] * (highest_BT - lowest_BT + 1))
    w_BT = np.rint(h_BT * aspect_BT)
    fits_BT = (h_BT * w_BT >= _LEAST_COVER * area_B1) & (w_BT <= width_B1)
    first = np.arange(len(draws)), fits_BT.argmax(1)
    sizes_B2 = np.stack([h_BT[first], w_BT[first]], 1)
    spare_B2 = np.concatenate([height_B1, width_B1], 1) - sizes_B2
    boxes_B4 = np.concatenate([draws[:, -2:] * spare_B2, sizes_B2], 1).astype(int)
    # The official pipeline takes a box of the whole image for a failure too.
    found_B = fits_BT.any(1) & spare_B2.any(1)
    return [
        Box(*box) if found else central_box(int(height), int(width))
        for box, found, height, width in zip(
            boxes_B4.tolist(), found_B, heights, widths, strict=True
        )
    ]


def resized_size(height: int, width: int) -> tuple[int, int]:
    """Return the height and width of an image whose short side becomes 256.

    >>> resized_size(375, 500)
    (256, 341)
    """
    short = min(height, width)
    return RESIZED_SIDE * height // short, RESIZED_SIDE * width // short


def validation_box(height: int, width: int) -> Box:
    """Return the central 224 pixels of a resized image."""
    return Box(round((height - SIDE) / 2), round((width - SIDE) / 2), SIDE, SIDE)


def central_box(height: int, width: int) -> Box:
    """Return the central square that the official JAX pipeline evaluates, of a whole image."""
    side = max(SIDE * min(height, width) // RESIZED_SIDE, 1)
    return Box((height - side + 1) // 2, (width - side + 1) // 2, side, side)
