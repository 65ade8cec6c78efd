import os
import pickle

import numpy as np
import pytest

from algoray.datasets import order
from algoray.datasets.cifar import CORPUS, Cifar10
from algoray.datasets.preparation import prepare
from algoray.runner.data import BatchShard
from algoray.runner.errors import UsageError
from tests.datasets.imagenet_files import encoded, tar, write, write_tfds
from tests.shared_files import shared

IMAGES = np.random.default_rng(0).integers(1, 256, (60, 32, 32, 3), np.uint8)
LABELS = np.arange(60) * 7 % 10
NAMES = [*(f"data_batch_{k}" for k in range(1, 6)), "test_batch"]
PLANES = IMAGES.transpose(0, 3, 1, 2).reshape(6, 10, -1)
BATCHES = list(zip(NAMES, PLANES, LABELS.reshape(6, 10), strict=True))
BINARY = {
    f"cifar-10-batches-bin/{name}.bin": np.column_stack([labels, planes]).astype("u1").tobytes()
    for name, planes, labels in BATCHES
}
PYTHON = {
    f"cifar-10-batches-py/{name}": pickle.dumps({b"data": planes, b"labels": labels.tolist()}, 2)
    for name, planes, labels in BATCHES
}


def from_tfds(folder):
    def examples(part, rows):
        return [
            {"id": f"{part}_{k:05}".encode(), "image": encoded(image, format="PNG"), "label": label}
            for k, (image, label) in enumerate(zip(IMAGES[rows], LABELS[rows], strict=True))
        ]

    splits = {"train": examples("train", slice(50)), "test": examples("test", slice(50, None))}
    write_tfds(folder / "cifar10/3.0.2", "cifar10", splits)
    return folder


FORMS = {
    "binary": lambda folder: write(folder, BINARY | {"readme.html": b""}),
    "python": lambda folder: write(folder, PYTHON),
    "archive": lambda folder: write(folder, {"c.tgz": tar(PYTHON, "w:gz")}) / "c.tgz",
    "downloads": lambda folder: write(folder, {"cifar-10-binary.tar.gz": tar(BINARY, "w:gz")}),
    "tfds": from_tfds,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_is_split_in_the_publishers_order(form, tmp_path):
    cache = prepare(CORPUS, tmp_path / "data", FORMS[form](tmp_path / "source"))
    spans = {"train": slice(45), "validation": slice(45, 50), "test": slice(50, 60)}
    for split, rows in spans.items():
        assert np.array_equal(cache.column(split, "image").whole(), IMAGES[rows])
        assert np.array_equal(cache.column(split, "label").whole(), LABELS[rows])
    assert "data: 50 train images, not 50,000" in cache.departures


def test_the_publishers_two_archives_hold_the_same(tmp_path):
    first, second = (
        prepare(CORPUS, tmp_path / kind, shared(f"samples/cifar10/cifar-10-{kind}.tar.gz"))
        for kind in ("binary", "python")
    )
    assert first.fingerprint == second.fingerprint
    assert [first.rows(split) for split in first.splits] == [1_800, 200, 400]


def test_a_training_image_is_padded_with_black_shifted_and_mirrored(tmp_path):
    prepare(CORPUS, tmp_path / "data", write(tmp_path / "source", BINARY))
    source, seen = Cifar10().open(tmp_path / "data"), []
    batch, positions = source.train_batch(1, 2, BatchShard(200)), order.stream(1, 400, 200, 45)
    assert np.array_equal(batch["targets"], LABELS[positions])
    for crop, image in zip(batch["inputs"], IMAGES[positions], strict=True):
        padded = np.pad(image, ((4, 4), (4, 4), (0, 0)))
        (found,) = [
            (top, left, step)
            for top, left in np.ndindex(9, 9)
            for step in (1, -1)
            if np.array_equal(padded[top : top + 32, left : left + 32][:, ::step], crop)
        ]
        seen.append(found)
    assert [len(set(values)) for values in zip(*seen, strict=True)] == [9, 9, 2]
    half = source.train_batch(1, 2, BatchShard(200, rank=1, workers=2))
    assert np.array_equal(half["inputs"], batch["inputs"][100:])


class Command:
    def __reduce__(self):
        return os.getpid, ()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (dict(list(BINARY.items())[1:]), "lacks data_batch_1"),
        ({name: data[:-9] for name, data in BINARY.items()}, "cut off or damaged"),
        ({name: data[:-9] for name, data in PYTHON.items()}, "cut off or damaged"),
        (dict.fromkeys(PYTHON, pickle.dumps(Command())), "asks for .*getpid"),
        ({"cifar-10-binary.tar.gz": tar(BINARY, "w:gz")[:-4]}, "cut off or no tar"),
        ({"cifar-10-binary.tar.gz": b"<html>"}, "cut off or no tar"),
        ({"notes.txt": b""}, "holds no CIFAR-10"),
    ],
    ids=range(7),
)
def test_a_bad_source_is_explained(files, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        prepare(CORPUS, tmp_path / "data", write(tmp_path / "source", files))
