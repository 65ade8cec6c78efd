"""CIFAR-10, from either of the publisher's layouts, packed or not, or a TFDS folder."""

import functools
import io
import pickle
import tarfile
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from algoray.datasets import order, tfds
from algoray.datasets.cache import Cache
from algoray.datasets.corpus import Corpus, Job, Output, Plan, Request
from algoray.datasets.disk import Sizes
from algoray.datasets.download import Download
from algoray.datasets.rows import ArraySource
from algoray.datasets.source_files import walk
from algoray.datasets.synthetic import noisy_classes
from algoray.runner.data import STORED_SPLITS, Batch, BatchShard, Source, Split
from algoray.runner.errors import UsageError

CLASSES = 10
SIDE = 32
PADDING = 4
EVAL_TRAIN = 5_120
_OFFICIAL_COUNTS = {"train": 50_000, "test": 10_000}
_FILES = {"train": [f"data_batch_{k}" for k in range(1, 6)], "test": ["test_batch"]}
_RECORD_BYTES = 1 + 3 * SIDE * SIDE

_Labelled: TypeAlias = tuple[NDArray[Any], NDArray[Any]]


class _ArrayUnpickler(pickle.Unpickler):
    """Builds arrays and nothing else: a pickle from the web could run any code."""

    def find_class(self, module: str, name: str) -> Any:
        arrays = name in ("_reconstruct", "_frombuffer", "ndarray", "dtype", "scalar")
        if (module.split(".")[0] == "numpy" and arrays) or (module, name) == ("_codecs", "encode"):
            return super().find_class(module.replace("numpy.core", "numpy._core"), name)
        raise pickle.UnpicklingError(f"it asks for {module}.{name}")


def _parse(name: str, raw: bytes) -> _Labelled:
    try:
        if name.lower().endswith(".bin"):
            records = np.frombuffer(raw, np.uint8).reshape(-1, _RECORD_BYTES)
            planes, labels = records[:, 1:], records[:, 0]
        else:
            stored = _ArrayUnpickler(io.BytesIO(raw), encoding="latin1").load()
            stored = {k.decode() if isinstance(k, bytes) else k: v for k, v in stored.items()}
            planes, labels = np.asarray(stored["data"], np.uint8), np.asarray(stored["labels"])
        return planes.reshape(len(labels), 3, SIDE, SIDE).transpose(0, 2, 3, 1), labels
    except (pickle.UnpicklingError, EOFError, ValueError, KeyError, AttributeError) as error:
        raise UsageError(f"{name} is cut off or damaged ({error}). Download it again.") from None


def _write(output: Output, part: str, pieces: Sequence[_Labelled]) -> None:
    images, labels = map(np.concatenate, zip(*pieces, strict=True))
    if len(labels) < 10 or not 0 <= labels.min() <= labels.max() < CLASSES:
        raise UsageError(f"CIFAR-10's {part} labels are too few, or not 0 to 9. Download it again.")
    if len(labels) != (official := _OFFICIAL_COUNTS[part]):
        output.departures.append(f"data: {len(labels):,} {part} images, not {official:,}")
    cut = len(labels) - len(labels) // 10
    splits = {"train": slice(cut), "validation": slice(cut, None)}
    for split, rows in (splits if part == "train" else {"test": slice(None)}).items():
        output.write(split, {"image": images[rows], "label": labels[rows].astype(np.uint8)})


def _stem(name: str) -> str:
    return PurePosixPath(name).name.lower().removesuffix(".bin")


def _write_batches(output: Output, where: Path, found: Mapping[str, _Labelled]) -> None:
    for part, names in _FILES.items():
        if missing := [name for name in names if name not in found]:
            raise UsageError(f"{where} lacks {', '.join(missing)}. Download CIFAR-10 again.")
        _write(output, part, [found[name] for name in names])


def _is_batch(name: str) -> bool:
    return any(_stem(name) in names for names in _FILES.values())


def _from_files(paths: Sequence[Path], output: Output) -> None:
    found = {_stem(path.name): _parse(str(path), path.read_bytes()) for path in paths}
    _write_batches(output, paths[0].parent, found)


def _from_archive(path: Path, output: Output) -> None:
    found = {}
    try:
        with tarfile.open(path) as archive:
            for member in archive:
                if _is_batch(member.name) and (file := archive.extractfile(member)):
                    found[_stem(member.name)] = _parse(f"{path}: {member.name}", file.read())
            # Only at its end does a gzip stream compare its checksum.
            while archive.fileobj.read(1 << 20):
                pass
    except (tarfile.TarError, EOFError, zlib.error, OSError) as error:
        reason = str(error).splitlines()[0]
        raise UsageError(f"{path} is cut off or no tar ({reason}). Download it again.") from None
    _write_batches(output, path, found)


def _from_tfds(parts: Mapping[str, Sequence[tfds.Shard]], output: Output) -> None:
    from PIL import Image

    for part, shards in parts.items():
        examples = [
            (int(example["id"][0].rpartition(b"_")[2]), example["image"][0], example["label"][0])
            for shard in shards
            for example in tfds.examples(shard)
        ]
        # The id is the position in the publisher's files, whose order decides the splits.
        _, pngs, labels = zip(*sorted(examples), strict=True)
        images = np.stack([np.asarray(Image.open(io.BytesIO(png))) for png in pngs])
        _write(output, part, [(images, np.array(labels))])


def _plan(request: Request) -> Plan:
    source = request.source
    files = list(walk(source))
    batches = [path for path in files if _is_batch(path.name)]
    archives = [
        path
        for path in files
        if path == source
        or (path.name.lower().startswith("cifar-10-") and ".tar" in path.name.lower())
    ]
    if batches:
        inputs = [path for path in batches if path.parent == batches[0].parent]
        run = functools.partial(_from_files, inputs)
    elif archives:
        inputs, run = archives[:1], functools.partial(_from_archive, archives[0])
    elif folder := tfds.find_folder(source, "cifar10"):
        parts = {part: tfds.shards(folder, part) for part in _FILES}
        inputs = [shard.path for shards in parts.values() for shard in shards]
        run = functools.partial(_from_tfds, parts)
    else:
        raise UsageError(
            f"{source} holds no CIFAR-10. Give --source cifar-10-binary.tar.gz, "
            "cifar-10-python.tar.gz, the folder that one unpacks to, or a TFDS folder; "
            "or leave it out to download."
        )
    return Plan([Job("all", run)], inputs, bytes_needed=185_000_000)


CORPUS = Corpus(
    "cifar10",
    revision=1,
    plan=_plan,
    sizes=Sizes(source_gb=0.17, cache_gb=0.19),
    downloads=[
        Download(
            "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
            "sha256:c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
        )
    ],
)
CORPORA = (CORPUS,)


class _Images(ArraySource):
    def read(self, split: Split, positions: NDArray[np.int64]) -> Batch:
        rows = super().read(split, positions)
        return {"inputs": rows["image"], "targets": rows["label"].astype(np.int32)}

    def train_batch(self, seed: int, index: int, shard: BatchShard) -> Batch:
        batch = super().train_batch(seed, index, shard)
        limits = [2 * PADDING + 1, 2 * PADDING + 1, 2]
        draws = order.batch_generator(seed, index).integers(0, limits, (shard.batch_size, 3))
        top_B, left_B, mirror_B = draws[shard.rows].T
        padded = np.zeros((shard.size, SIDE + 2 * PADDING, SIDE + 2 * PADDING, 3), np.uint8)
        padded[:, PADDING:-PADDING, PADDING:-PADDING] = batch["inputs"]
        windows = np.lib.stride_tricks.sliding_window_view(padded, (1, SIDE, SIDE, 3))
        crops = np.ascontiguousarray(windows[np.arange(shard.size), top_B, left_B, 0, 0])
        crops[mirror_B == 1] = crops[mirror_B == 1, :, ::-1]
        return {**batch, "inputs": crops}


@dataclass(frozen=True)
class Cifar10:
    """The data of the `cifar` workload."""

    eval_train: int = EVAL_TRAIN

    def open(self, data_dir: Path) -> Source:
        cache = Cache.open(data_dir, CORPUS.name, CORPUS.revision)
        splits: Mapping[Split, Any] = {
            split: {name: cache.column(split, name).whole() for name in ("image", "label")}
            for split in STORED_SPLITS
        }
        source = _Images(splits, self.eval_train)
        source.fingerprint, source.departures = cache.fingerprint, cache.departures
        return source

    def synthetic(self) -> Source:
        # A class is a colour, which unlike a fine pattern survives a shift and a mirror.
        splits = noisy_classes((1, 1, 3), CLASSES, top=191)
        rng = np.random.default_rng(1)
        for rows in splits.values():
            grain = rng.integers(0, 64, (len(rows["label"]), SIDE, SIDE, 3), np.uint8)
            rows["image"] = rows["image"] + grain
        return _Images(splits, self.eval_train)
