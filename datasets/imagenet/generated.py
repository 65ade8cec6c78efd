"""Generated JPEGs, which take the same path as real ones. A class is a colour."""

import functools
import io
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from algoray.datasets.imagenet.decoding import decode_box
from algoray.datasets.imagenet.geometry import SIDE, Box
from algoray.datasets.imagenet.labels import CLASSES
from algoray.datasets.imagenet.store import Images
from algoray.runner.data import Split

# Odd sizes, so that evaluation always meets a padded batch.
_SIZES: dict[Split, int] = {"train": 128, "validation": 37, "test": 21}
_COLOURS = 8


class _Generated(Images):
    def __init__(self, rng: np.random.Generator, shapes: Sequence[tuple[int, int]]) -> None:
        colours = rng.integers(0, _COLOURS, len(shapes))
        self.labels = colours * ((CLASSES - 1) // (_COLOURS - 1))
        self.heights, self.widths = np.transpose(shapes)
        self._files = []
        for colour, shape in zip(colours, shapes, strict=True):
            tint = np.array([48 + 128 * (colour >> bit & 1) for bit in range(3)], np.uint8)
            # So much grain makes a full-size file about as large as ImageNet's are.
            pixels = rng.integers(0, 24, (*shape, 1), np.uint8) + tint
            file = io.BytesIO()
            Image.fromarray(pixels).save(file, "JPEG", quality=96, subsampling=0)
            self._files.append(file.getvalue())

    def crops(
        self, positions: NDArray[np.int64], boxes: Sequence[Box]
    ) -> Iterator[NDArray[np.uint8]]:
        for position, box in zip(positions, boxes, strict=True):
            yield decode_box(self._files[position], box)


@functools.lru_cache(maxsize=2)
def generated_splits(side: int) -> Mapping[Split, Images]:
    """Return training images of ImageNet's commonest shapes, to scale, and evaluation crops."""
    rng = np.random.default_rng(0)
    short, long = 375 * side // SIDE, 500 * side // SIDE
    shapes = {split: [(side, side)] * size for split, size in _SIZES.items()}
    shapes["train"] = [(short, long), (long, short)] * (_SIZES["train"] // 2)
    return {split: _Generated(rng, shapes[split]) for split in _SIZES}
