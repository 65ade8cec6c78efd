"""ImageNet's batches: uint8 pixels, which the device normalises and mixes."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil
from numpy.typing import NDArray

from algoray.datasets import order
from algoray.datasets.cache import Cache, cache_folder
from algoray.datasets.imagenet.generated import generated_splits
from algoray.datasets.imagenet.geometry import BOX_DRAWS, SIDE, random_boxes
from algoray.datasets.imagenet.randaugment import AUGMENT_DRAWS, randaugment
from algoray.datasets.imagenet.resizing import resize, validation_crop
from algoray.datasets.imagenet.store import REVISION, DecodedSample, Images, StoredImages
from algoray.datasets.rows import RowSource
from algoray.runner.data import Batch, Share, Source, Split

MIXUP_ALPHA = 0.2
# Crops of `eval_train` are kept only while so much of the machine's memory is free.
_FREE_MEMORY_FRACTION = 0.25


@dataclass(frozen=True)
class ImageNet:
    """The data of the ImageNet workloads."""

    eval_train: int
    randaugment_and_mixup: bool = False
    side: int = SIDE

    def open(self, data_dir: Path) -> Source:
        cache = Cache.open(data_dir, "imagenet", REVISION)
        train, validation = StoredImages(cache, "train"), StoredImages(cache, "validation")
        splits: dict[Split, Images] = {"train": train, "validation": validation}
        departures = list(cache.departures)
        if cache_folder(data_dir, "imagenet_v2").exists():
            v2 = Cache.open(data_dir, "imagenet_v2", REVISION)
            splits["test"] = StoredImages(v2, "test")
            departures += v2.departures
        else:
            departures.append("data: no test split, since imagenet_v2 is not prepared")
        source = ImageSource(self, splits)
        source.departures = departures
        # Neither the kind of cache nor the test split changes a trial, so a resume may.
        source.fingerprint = hashlib.sha256(train.digest() + validation.digest()).hexdigest()[:16]
        source.form = {0.0: "jpeg", 1.0: "decoded"}.get(
            train.decoded_fraction, f"{train.decoded_fraction:.0%} decoded"
        )
        return source

    def synthetic(self) -> Source:
        return ImageSource(self, generated_splits(self.side))


class ImageSource(RowSource):
    """Training images are whole; those of the other splits are their evaluation crops."""

    costly = True
    # How the training images are kept, which decides what a batch costs.
    form = "jpeg"

    def __init__(self, recipe: ImageNet, splits: Mapping[Split, Images]) -> None:
        sizes = {split: len(images) for split, images in splits.items()}
        super().__init__({**sizes, "eval_train": recipe.eval_train})
        self._recipe = recipe
        self._splits = splits
        self._train_crops: dict[int, NDArray[np.uint8]] = {}

    def decoded_sample(self) -> "ImageSource":
        """Return a source whose batches cost what those of a decoded cache in memory would."""
        sample = ImageSource(self._recipe, {"train": DecodedSample(self._splits["train"], 256)})
        sample.fingerprint = self.fingerprint
        return sample

    def train_batch(self, seed: int, index: int, share: Share) -> Batch:
        everyones = order.batch_positions(
            seed, index, Share(share.batch_size), self.examples("train")
        )
        rng = order.batch_generator(seed, index)
        draws = rng.random((share.batch_size, BOX_DRAWS + 1 + AUGMENT_DRAWS))
        batch = self._augmented(everyones[share.rows], draws[share.rows])
        if not self._recipe.randaugment_and_mixup:
            return batch
        # Each example mixes with the one before it in the global batch. So that no device must
        # ask another, `before` holds the example before each device's first.
        per_device = share.size // share.devices_per_worker
        rows = np.arange(share.rows.start, share.rows.stop, per_device) - 1
        mix = np.full(share.size, rng.beta(MIXUP_ALPHA, MIXUP_ALPHA), np.float32)
        return {**batch, "mix": mix, "before": self._augmented(everyones[rows], draws[rows])}

    def _augmented(self, positions: NDArray[np.int64], draws: NDArray[np.float64]) -> Batch:
        images, side = self._splits["train"], self._recipe.side
        boxes = random_boxes(
            images.heights[positions], images.widths[positions], draws[:, :BOX_DRAWS]
        )
        inputs = np.empty((len(positions), side, side, 3), np.uint8)
        for crop, image, (mirror, *rest) in zip(
            images.crops(positions, boxes), inputs, draws[:, BOX_DRAWS:].tolist(), strict=True
        ):
            square = resize(crop, side)
            if mirror < 0.5:
                # NumPy copies three long runs in a third of the time of many runs of three.
                for channel in range(3):
                    image[..., channel] = square[:, ::-1, channel]
            else:
                image[...] = square
            if self._recipe.randaugment_and_mixup:
                image[...] = randaugment(image, rest)
        return {"inputs": inputs, "targets": images.labels[positions].astype(np.int32)}

    def read(self, split: Split, positions: NDArray[np.int64]) -> Batch:
        images, side = self._splits[split], self._recipe.side
        inputs = np.empty((len(positions), side, side, 3), np.uint8)
        if split == "train":
            made = self._crops_of_train(positions)
            crops: Iterator[NDArray[np.uint8]] = (made[position] for position in positions.tolist())
        else:
            crops = images.whole(positions)
        for image, crop in zip(inputs, crops, strict=True):
            image[...] = resize(crop, side)
        return {"inputs": inputs, "targets": images.labels[positions].astype(np.int32)}

    def _crops_of_train(self, positions: NDArray[np.int64]) -> Mapping[int, NDArray[np.uint8]]:
        """Return evaluation crops of training images; the seed picks them, so no cache has them."""

        def crop(position: int) -> NDArray[np.uint8]:
            (pixels,) = self._splits["train"].whole(np.array([position]))
            return resize(validation_crop(pixels), self._recipe.side).copy()

        memory = psutil.virtual_memory()
        roomy = memory.available > _FREE_MEMORY_FRACTION * memory.total
        crops = self._train_crops if roomy else dict(self._train_crops)
        missing = list(set(positions.tolist()) - crops.keys())
        with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as threads:
            crops.update(zip(missing, threads.map(crop, missing), strict=True))
        return crops
