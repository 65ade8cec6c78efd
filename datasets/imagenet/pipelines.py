"""The official runner has an input pipeline for each framework; this says what each does."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from algoray.datasets import order
from algoray.datasets.imagenet import geometry, randaugment, resizing, tensorflow_augment
from algoray.runner.data import BatchShard
from algoray.runner.facts import OFFICIAL_GPUS

# `shared` serves both frameworks under `--official-faults fix`.
PipelineName: TypeAlias = Literal["jax", "pytorch", "shared"]
Pixels: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class Pipeline:
    # From the seed, the batch's number, the shard and the split's size to the examples.
    positions: Callable[[int, int, BatchShard, int], NDArray[np.int64]]
    boxes: Callable[[NDArray[Any], NDArray[Any], NDArray[Any]], list[geometry.Box]]
    resize: Callable[[Pixels, int], Pixels]
    # From a whole image to its evaluation crop, with this side.
    evaluation_crop: Callable[[Pixels, int], Pixels]
    operations: Mapping[str, randaugment.Operation]
    # Of pixels that RandAugment has not truncated.
    dtype: type[np.generic]
    # Mixup pairs examples within each of so many parts of the global batch.
    mixup_groups: int = 1


def _through_buffer(seed: int, index: int, shard: BatchShard, size: int) -> NDArray[np.int64]:
    shuffle = functools.partial(order.buffered, buffer=16 * shard.batch_size)
    return order.batch_positions(seed, index, shard, size, shuffle)


def _torchvision_crop(pixels: Pixels, side: int) -> Pixels:
    return resizing.resize(resizing.validation_crop(pixels), side)


def _tensorflow_crop(pixels: Pixels, side: int) -> Pixels:
    return resizing.tensorflow_bicubic(geometry.central_box(*pixels.shape[:2]).of(pixels), side)


_SHARED = Pipeline(
    order.batch_positions,
    geometry.random_boxes,
    resizing.resize,
    _torchvision_crop,
    randaugment.OPERATIONS,
    np.uint8,
)
PIPELINES: Mapping[PipelineName, Pipeline] = {
    "shared": _SHARED,
    "pytorch": replace(_SHARED, positions=order.whole_batch_positions, mixup_groups=OFFICIAL_GPUS),
    "jax": Pipeline(
        _through_buffer,
        geometry.tensorflow_boxes,
        resizing.tensorflow_bicubic,
        _tensorflow_crop,
        tensorflow_augment.OPERATIONS,
        # The official pixels are neither rounded nor clipped. Half precision halves what must be
        # moved, and is off by less than TensorFlow's own table of weights.
        np.float16,
    ),
}
