"""RandAugment as the official PyTorch pipeline applies it: 2 of 16 operations, at magnitude 10."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps

from algoray.datasets.imagenet.geometry import SIDE

_LAYERS = 2
# How many uniform numbers one image takes: for each layer, the operation and its two arguments.
AUGMENT_DRAWS = 3 * _LAYERS
GREY = (128, 128, 128)
# How far the four enhancements go.
FACTOR = 1.9

Operation: TypeAlias = Callable[[Image.Image, float, float], Image.Image]


def sign(draw: float) -> int:
    return 1 if draw < 0.5 else -1


def scaled(pixels: int, image: Image.Image) -> int:
    """Return a length that is given for 224 pixels, so that the tiny size keeps its image."""
    return pixels * image.width // SIDE


def levels(change: Callable[[int], int]) -> Operation:
    table = [change(level) for level in range(256)] * 3
    return lambda image, *_: image.point(table)


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=GREY)


def _cutout(image: Image.Image, *draws: float) -> Image.Image:
    reach = scaled(40, image)
    # At the top and the left the square is shifted, where at the other edges it is clipped.
    left, top = (int(max(0, image.width - draw * (image.width - 1) - reach)) for draw in draws)
    cut = image.copy()
    cut.paste(GREY, (left, top, left + 2 * reach + 1, top + 2 * reach + 1))
    return cut


OPERATIONS: dict[str, Operation] = {
    "AutoContrast": lambda image, *_: ImageOps.autocontrast(image),
    "Equalize": lambda image, *_: ImageOps.equalize(image),
    "Invert": levels(lambda level: 255 - level),
    "Posterize": levels(lambda level: level & 0xF0),
    "Solarize": lambda image, *_: image,  # No level reaches its threshold of 256.
    "SolarizeAdd": levels(lambda level: level + 110 * (level < 128)),
    "Color": lambda image, *_: ImageEnhance.Color(image).enhance(FACTOR),
    "Contrast": lambda image, *_: ImageEnhance.Contrast(image).enhance(FACTOR),
    "Brightness": lambda image, *_: ImageEnhance.Brightness(image).enhance(FACTOR),
    "Sharpness": lambda image, *_: ImageEnhance.Sharpness(image).enhance(FACTOR),
    "Rotate": lambda image, u, _: image.rotate(30 * sign(u), fillcolor=GREY),
    "ShearX": lambda image, u, _: _affine(image, 1, 0.3 * sign(u), 0, 0, 1, 0),
    "ShearY": lambda image, u, _: _affine(image, 1, 0, 0, 0.3 * sign(u), 1, 0),
    "TranslateX": lambda image, u, _: _affine(image, 1, 0, sign(u) * scaled(100, image), 0, 1, 0),
    "TranslateY": lambda image, u, _: _affine(image, 1, 0, 0, 0, 1, sign(u) * scaled(100, image)),
    "Cutout": _cutout,
}


def randaugment(
    pixels: NDArray[np.uint8],
    draws: Sequence[float],
    operations: Mapping[str, Operation] = OPERATIONS,
) -> NDArray[np.uint8]:
    """Return the image after the operations that `AUGMENT_DRAWS` uniforms choose."""
    image, listed = Image.fromarray(pixels), list(operations.values())
    for layer in range(_LAYERS):
        choice, first, second = draws[3 * layer : 3 * layer + 3]
        image = listed[int(choice * len(listed))](image, first, second)
    return np.asarray(image)
