"""MNIST, from the publisher's IDX files or a TFDS folder."""

import functools
import gzip
import io
import math
import re
import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from algoray.datasets import order, tfds
from algoray.datasets.cache import Cache
from algoray.datasets.corpus import Corpus, Job, Output, Plan, Request
from algoray.datasets.disk import Sizes
from algoray.datasets.download import Download
from algoray.datasets.rows import ArraySource
from algoray.datasets.source_files import damaged, uncompressed, walk
from algoray.datasets.synthetic import noisy_classes
from algoray.runner.data import STORED_SPLITS, Batch, BatchShard, Source, Split
from algoray.runner.errors import UsageError

MEAN, STDDEV = 0.1307, 0.3081
SIDE = 28
EVAL_TRAIN = 10_000
_OFFICIAL_COUNTS = {"train": 60_000, "test": 10_000}
_UNPACKED_MD5 = {
    "train-images-idx3-ubyte": "6bbc9ace898e44ae57da46a324031adb",
    "train-labels-idx1-ubyte": "a25bea736e30d166cdddb491f175f624",
    "t10k-images-idx3-ubyte": "2646ac647ad5339dbf082846283269ea",
    "t10k-labels-idx1-ubyte": "27ae3e4e09519cfbb04c329615203637",
}


def _read_idx(path: Path, item: tuple[int, ...]) -> NDArray[np.uint8]:
    try:
        with path.open("rb") as file:
            raw = uncompressed(file, path).read()
        magic, count, *shape = struct.unpack_from(f">{len(item) + 2}I", raw)
    except (EOFError, gzip.BadGzipFile, zlib.error, struct.error) as error:
        raise damaged(path, error) from None
    if magic != 0x801 + len(item) or tuple(shape) != item:
        raise UsageError(f"{path} is not the IDX file that its name says. Download it again.")
    values = np.frombuffer(raw, np.uint8, offset=4 * (len(item) + 2))
    if values.size != count * math.prod(item):
        raise UsageError(
            f"{path} is cut off or damaged: it has {values.size:,} values, and its header "
            f"promises {count * math.prod(item):,}. Download it again."
        )
    return values.reshape(count, *item)


def _write(output: Output, part: str, images: NDArray[Any], labels: NDArray[Any]) -> None:
    if len(labels) < 6 or labels.max() > 9:
        raise UsageError(f"MNIST's {part} labels are too few, or not digits. Download them again.")
    if len(labels) != (official := _OFFICIAL_COUNTS[part]):
        output.departures.append(f"data: {len(labels):,} {part} images, not {official:,}")
    cut = len(labels) - len(labels) // 6
    pieces = {"train": slice(cut), "validation": slice(cut, None)}
    for split, rows in (pieces if part == "train" else {"test": slice(None)}).items():
        output.write(split, {"image": images[rows], "label": labels[rows].astype(np.uint8)})


def _from_idx(part: str, images_path: Path, labels_path: Path, output: Output) -> None:
    images, labels = _read_idx(images_path, (SIDE, SIDE)), _read_idx(labels_path, ())
    if len(images) != len(labels):
        raise UsageError(
            f"{images_path} has {len(images):,} images but {labels_path} has {len(labels):,} "
            "labels. Download both again."
        )
    # The official splits are cut from TFDS's order, not the publisher's.
    stored = tfds.stored_order(part, range(len(labels)))
    _write(output, part, images[stored], labels[stored])


def _from_tfds(part: str, shards: Sequence[tfds.Shard], output: Output) -> None:
    from PIL import Image

    images, labels = [], []
    for shard in shards:
        for example in tfds.examples(shard):
            images.append(np.asarray(Image.open(io.BytesIO(example["image"][0]))))
            labels.append(example["label"][0])
    _write(output, part, np.stack(images), np.array(labels))


def _plan(request: Request) -> Plan:
    files: dict[str, Path] = {}
    for path in walk(request.source):
        files.setdefault(re.sub(r"[._]", "-", path.name.lower().removesuffix(".gz")), path)
    missing = [name for name in _UNPACKED_MD5 if name not in files]
    if not missing:
        inputs = [files[name] for name in _UNPACKED_MD5]
        jobs = [
            Job("train", functools.partial(_from_idx, "train", inputs[0], inputs[1])),
            Job("test", functools.partial(_from_idx, "test", inputs[2], inputs[3])),
        ]
    elif folder := tfds.find_folder(request.source, "mnist"):
        parts = {part: tfds.shards(folder, part) for part in _OFFICIAL_COUNTS}
        inputs = [shard.path for shards in parts.values() for shard in shards]
        jobs = [Job(part, functools.partial(_from_tfds, part, parts[part])) for part in parts]
    else:
        raise UsageError(
            f"{request.source} lacks {', '.join(missing)} (gzipped or not), and is no TFDS "
            "folder. Give --source a folder with all four IDX files, or leave it out to download."
        )
    return Plan(jobs, inputs, bytes_needed=56_000_000)


CORPUS = Corpus(
    "mnist",
    revision=1,
    plan=_plan,
    sizes=Sizes(source_gb=0.012, cache_gb=0.055),
    downloads=[
        Download(
            f"https://storage.googleapis.com/cvdf-datasets/mnist/{name}.gz",
            f"md5:{digest}",
            gunzip_first=True,
        )
        for name, digest in _UNPACKED_MD5.items()
    ],
)
CORPORA = (CORPUS,)


class _Images(ArraySource):
    def __init__(self, splits: Mapping[Split, Any], eval_train: int) -> None:
        # The official workload normalises the raw 0-255 values with the constants for 0-1.
        levels = (np.arange(256, dtype=np.float32) - np.float32(MEAN)) / np.float32(STDDEV)
        ready: dict[Split, Any] = {
            split: {"inputs": levels[rows["image"]][..., None], "targets": np.int32(rows["label"])}
            for split, rows in splits.items()
        }
        super().__init__(ready, eval_train)

    def train_batch(self, seed: int, index: int, shard: BatchShard) -> Batch:
        # Officially, examples pass in stored order through a buffer of 16 batches.
        shuffle = functools.partial(order.buffered, buffer=16 * shard.batch_size)
        return self.read(
            "train", order.batch_positions(seed, index, shard, self.examples("train"), shuffle)
        )


@dataclass(frozen=True)
class Mnist:
    """The data of the `mnist` workload."""

    def open(self, data_dir: Path) -> Source:
        cache = Cache.open(data_dir, CORPUS.name, CORPUS.revision)
        splits: Mapping[Split, Any] = {
            split: {name: cache.column(split, name).whole() for name in ("image", "label")}
            for split in STORED_SPLITS
        }
        source = _Images(splits, EVAL_TRAIN)
        source.fingerprint, source.departures = cache.fingerprint, cache.departures
        return source

    def synthetic(self) -> Source:
        return _Images(noisy_classes((SIDE, SIDE), classes=10, top=255), EVAL_TRAIN)
