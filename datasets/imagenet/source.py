"""ImageNet's batches: pixels in the range 0-255, which the device normalises and mixes."""

import hashlib
import math
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algoray.datasets import order
from algoray.datasets.cache import Cache, cache_folder
from algoray.datasets.imagenet.generated import generated_splits
from algoray.datasets.imagenet.geometry import BOX_DRAWS, SIDE
from algoray.datasets.imagenet.pipelines import PIPELINES, PipelineName
from algoray.datasets.imagenet.randaugment import AUGMENT_DRAWS, randaugment
from algoray.datasets.imagenet.resizing import resize
from algoray.datasets.imagenet.store import (
    REVISION,
    WHOLE_VALIDATION,
    DecodedSample,
    Images,
    StoredImages,
)
from algoray.datasets.rows import RowSource
from algoray.runner.data import Batch, BatchShard, Source, Split
from algoray.runner.system.machine import local_cpus
from algoray.runner.system.memory import usable_memory

MIXUP_ALPHA = 0.2
# Evaluation crops that no cache holds are kept only while so much of the job's memory is free.
_FREE_MEMORY_FRACTION = 0.25


@dataclass(frozen=True)
class ImageNet:
    """The data of the ImageNet workloads."""

    eval_train: int
    randaugment_and_mixup: bool = False
    side: int = SIDE
    pipeline: PipelineName = "shared"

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
        whole: dict[Split, Images] = {"train": train}
        if self.pipeline == "jax" and cache.rows(WHOLE_VALIDATION):
            whole["validation"] = StoredImages(cache, WHOLE_VALIDATION)
        elif self.pipeline == "jax":
            departures.append(
                "validation: the PyTorch pipeline's crops, since an older algoray made this cache; "
                "`algoray data prepare imagenet --source ... --overwrite` adds JAX's"
            )
        source = ImageSource(self, splits, whole)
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

    def __init__(
        self,
        recipe: ImageNet,
        splits: Mapping[Split, Images],
        whole: Mapping[Split, Images] | None = None,
    ) -> None:
        """`whole` holds the splits whose evaluation crops are made here, from whole images."""
        sizes = {split: len(images) for split, images in splits.items()}
        super().__init__({**sizes, "eval_train": recipe.eval_train})
        self._recipe, self._pipeline = recipe, PIPELINES[recipe.pipeline]
        self._splits = splits
        self._whole = whole or {"train": splits["train"]}
        self._crops: dict[Split, dict[int, NDArray[Any]]] = {split: {} for split in self._whole}

    def decoded_sample(self) -> "ImageSource":
        """Return a source whose batches cost what those of a decoded cache in memory would."""
        sample = ImageSource(self._recipe, {"train": DecodedSample(self._splits["train"], 256)})
        sample.fingerprint = self.fingerprint
        return sample

    def train_batch(self, seed: int, index: int, shard: BatchShard) -> Batch:
        size = self.examples("train")
        everyones = self._pipeline.positions(seed, index, BatchShard(shard.batch_size), size)
        rng = order.batch_generator(seed, index)
        draws = rng.random((shard.batch_size, BOX_DRAWS + 1 + AUGMENT_DRAWS))
        batch = self._augmented(everyones[shard.rows], draws[shard.rows])
        if not self._recipe.randaugment_and_mixup:
            return batch
        rows = self._mixup_partners(shard)
        mix = np.full(shard.size, rng.beta(MIXUP_ALPHA, MIXUP_ALPHA), np.float32)
        return {**batch, "mix": mix, "before": self._augmented(everyones[rows], draws[rows])}

    def _mixup_partners(self, shard: BatchShard) -> NDArray[np.int64]:
        """Return the partner of the first example in each of the shard's equal runs.

        Each example mixes with the one before it, cyclically within its group. No run crosses a
        group or a device, so with these partners at hand no device must ask another.
        """
        group = shard.batch_size // math.gcd(shard.batch_size, self._pipeline.mixup_groups)
        run = math.gcd(group, shard.size // shard.devices_per_worker)
        firsts = np.arange(shard.rows.start, shard.rows.stop, run)
        return np.where(firsts % group, firsts - 1, firsts + group - 1)

    def _augmented(self, positions: NDArray[np.int64], draws: NDArray[np.float64]) -> Batch:
        images, side, pipeline = self._splits["train"], self._recipe.side, self._pipeline
        boxes = pipeline.boxes(
            images.heights[positions], images.widths[positions], draws[:, :BOX_DRAWS]
        )
        augment = self._recipe.randaugment_and_mixup
        inputs = np.empty((len(positions), side, side, 3), np.uint8 if augment else pipeline.dtype)
        for crop, image, (mirror, *rest) in zip(
            images.crops(positions, boxes), inputs, draws[:, BOX_DRAWS:].tolist(), strict=True
        ):
            square = pipeline.resize(crop, side)
            if augment and square.dtype != np.uint8:
                square = square.clip(0, 255).astype(np.uint8)
            if mirror < 0.5:
                # NumPy copies three long runs in a third of the time of many runs of three.
                for channel in range(3):
                    image[..., channel] = square[:, ::-1, channel]
            else:
                image[...] = square
            if augment:
                image[...] = randaugment(image, rest, pipeline.operations)
        return {"inputs": inputs, "targets": images.labels[positions].astype(np.int32)}

    def read(self, split: Split, positions: NDArray[np.int64]) -> Batch:
        images, side = self._splits[split], self._recipe.side
        inputs = np.empty((len(positions), side, side, 3), self._pipeline.dtype)
        if split in self._whole:
            made = self._made_crops(split, positions)
            crops: Iterator[NDArray[Any]] = (made[position] for position in positions.tolist())
        else:
            crops = (resize(crop, side) for crop in images.whole(positions))
        for image, crop in zip(inputs, crops, strict=True):
            image[...] = crop
        return {"inputs": inputs, "targets": images.labels[positions].astype(np.int32)}

    def _made_crops(self, split: Split, positions: NDArray[np.int64]) -> Mapping[int, NDArray[Any]]:
        """Return evaluation crops that the cache lacks."""
        pipeline = self._pipeline

        def crop(position: int) -> NDArray[Any]:
            (pixels,) = self._whole[split].whole(np.array([position]))
            return pipeline.evaluation_crop(pixels, self._recipe.side).astype(pipeline.dtype)

        memory = usable_memory()
        roomy = memory.available_bytes > _FREE_MEMORY_FRACTION * memory.total_bytes
        crops = self._crops[split] if roomy else dict(self._crops[split])
        missing = list(set(positions.tolist()) - crops.keys())
        with ThreadPoolExecutor(min(local_cpus(), 8)) as threads:
            crops.update(zip(missing, threads.map(crop, missing), strict=True))
        return crops
