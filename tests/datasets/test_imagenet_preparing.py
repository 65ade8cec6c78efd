import collections
import os
import shutil

import numpy as np
import pytest

from algoray.datasets.imagenet import finding, preparing
from algoray.datasets.imagenet.decoding import decode
from algoray.datasets.imagenet.labels import synset_labels
from algoray.datasets.imagenet.preparing import IMAGENET, IMAGENET_V2
from algoray.datasets.imagenet.resizing import v2_crop
from algoray.datasets.imagenet.source import ImageNet
from algoray.datasets.preparation import prepare
from algoray.runner.data import BatchShard
from algoray.runner.errors import UsageError
from tests.datasets import imagenet_files as files
from tests.datasets.imagenet_files import flat, tar, write, write_official_tars, write_tree
from tests.shared_files import shared

DATA = ImageNet(eval_train=6, side=32)


def content(data_dir):
    source = DATA.open(data_dir)
    batches = [source.train_batch(5, 1, BatchShard(15))]
    for split in ("eval_train", "validation"):
        batches += source.eval_batches(split, 5, BatchShard(4))
    return source.fingerprint, [{key: rows.tolist() for key, rows in b.items()} for b in batches]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return files.prepared(tmp_path_factory.mktemp("reference"))


def test_labels_follow_all_sorted_synsets_even_in_a_subset(reference):
    source = DATA.open(reference)
    epoch = source.train_batch(0, 0, BatchShard(15))["targets"]
    assert collections.Counter(epoch.tolist()) == {0: 5, 1: 5, 999: 5}
    (validation,) = source.eval_batches("validation", 0, BatchShard(4))
    assert sorted(validation["targets"][:3]) == [65, 230, 970]
    assert validation["weights"].tolist() == [1, 1, 1, 0]
    assert source.departures == [
        "data: 15 train images, not 1,281,167",
        "data: 3 validation images, not 50,000",
        "data: no test split, since imagenet_v2 is not prepared",
    ]


def test_the_synsets_are_the_published_ones():
    assert list(synset_labels()) == shared("samples/imagenet/synsets.txt").read_text().split()


def one_official_tar(folder):
    return write_official_tars(folder) / "ILSVRC2012_img_train.tar"


def flat_validation(folder):
    write(folder / "ILSVRC/Data/CLS-LOC/train", files.training_files())
    write(folder / "ILSVRC/Data/CLS-LOC/val", flat(files.validation_files()))
    return write(folder, {"ILSVRC/Data/CLS-LOC/test/ILSVRC2012_test_00000001.JPEG": b"?"})


def half_unpacked(folder):
    write(folder / "train", files.class_tars())
    write(folder / "train", {n: d for n, d in files.training_files().items() if "n150" in n})
    return write(folder, {"ILSVRC2012_img_val.tar": tar(flat(files.validation_files()))})


def untidy(folder):
    renamed = {
        name.replace(".JPEG", [".jpeg", ".JPG", ".JPEG"][k % 3]): data
        for k, (name, data) in enumerate(files.training_files().items())
    }
    strays = ["n01440764/._n01440764_0.JPEG", "n01440764/Thumbs.db", ".DS_Store", "preview.jpg"]
    strays += ["n01440764/.ipynb_checkpoints/a.JPEG", "../__MACOSX/train/n01440764/a.JPEG"]
    write(folder / "Train", renamed | dict.fromkeys(strays, b"stray"))
    write(folder / "backup", {"n01440764/old.JPEG": files.picture(1)})
    write(folder.parent / "elsewhere", files.validation_files())
    (folder / "Val").symlink_to(folder.parent / "elsewhere")
    (folder / "loop").symlink_to(folder)
    return folder


def packed_tree(folder):
    parts = {"train": files.training_files(), "val": files.validation_files()}
    names = {f"./{top}/{name}": data for top, part in parts.items() for name, data in part.items()}
    return write(folder, {"mine.tgz": tar(names, "w:gz")})


def from_tfds(folder):
    def examples(named):
        return [
            {"file_name": name[10:].encode(), "image": data, "label": synset_labels()[name[:9]]}
            for name, data in named.items()
        ]

    splits = {"train": files.training_files(), "validation": files.validation_files()}
    splits = {split: examples(named) for split, named in splits.items()}
    files.write_tfds(folder / "imagenet2012/5.1.0", "imagenet2012", splits)
    return folder


FORMS = [write_official_tars, one_official_tar, flat_validation, half_unpacked, untidy]


@pytest.mark.parametrize("form", [*FORMS, packed_tree, from_tfds])
def test_every_form_of_the_source_gives_the_same_batches(form, reference, tmp_path, monkeypatch):
    monkeypatch.setattr(finding, "_PART_IMAGES", 2)
    monkeypatch.setattr(preparing, "_JOB_BYTES", (30_000, 30_000))
    cache = prepare(IMAGENET, tmp_path / "data", form(tmp_path / "source"))
    assert len(cache.shards("train")) > 1
    assert content(tmp_path / "data") == content(reference)


def test_neither_cache_changes_the_data(reference, tmp_path):
    whole = prepare(IMAGENET, tmp_path / "all", write_tree(tmp_path / "tree"), {"cache": "decoded"})
    limit = whole.bytes - 100_000
    part = prepare(
        IMAGENET, tmp_path / "part", tmp_path / "tree", {"cache_size": f"{limit / 1e3}kB"}
    )
    assert part.bytes <= limit
    forms = [DATA.open(path).form for path in (reference, tmp_path / "all", tmp_path / "part")]
    assert forms[:2] == ["jpeg", "decoded"] and forms[2].endswith("% decoded")
    assert content(tmp_path / "all") == content(tmp_path / "part") == content(reference)


def test_a_holdout_takes_validation_images_out_of_training(tmp_path):
    write(tmp_path / "train", files.training_files(per_class=20))
    with pytest.raises(UsageError, match=r"no validation images.*--holdout"):
        prepare(IMAGENET, tmp_path / "data", tmp_path / "train")
    with pytest.raises(UsageError, match=r"No validation image is left"):
        prepare(IMAGENET, tmp_path / "data", tmp_path / "train", {"holdout": 1e-9})
    cache = prepare(IMAGENET, tmp_path / "data", tmp_path / "train", {"holdout": 0.25})
    train, held = (set(cache.table(split)["key"].to_pylist()) for split in ("train", "validation"))
    assert len(train | held) == 60 and not train & held and 8 <= len(held) <= 22
    assert "data: validation is 0.25 of the training images" in cache.departures


@pytest.mark.parametrize("data", [b"", b"<html>", files.picture(0)[:900]], ids=len)
def test_an_undecodable_image_is_named_and_stops_unless_skipped(data, reference, tmp_path):
    write(write_tree(tmp_path / "tree"), {"train/n01440764/broken.JPEG": data})
    with pytest.raises(UsageError, match=r"broken\.JPEG cannot be decoded.*--skip-undecodable"):
        prepare(IMAGENET, tmp_path / "data", tmp_path / "tree")
    assert not (tmp_path / "data/imagenet.cache").exists()
    cache = prepare(IMAGENET, tmp_path / "data", tmp_path / "tree", {"skip_undecodable": True})
    assert any("broken.JPEG" in departure for departure in cache.departures)
    assert content(tmp_path / "data") == content(reference)


@pytest.mark.parametrize("name", ["train", "val"])
@pytest.mark.parametrize("keep", [0, 100, 512, 4_096, 6_000])
def test_a_cut_off_tar_is_refused(name, keep, tmp_path):
    os.truncate(write_official_tars(tmp_path) / f"ILSVRC2012_img_{name}.tar", keep)
    with pytest.raises(UsageError, match=f"img_{name}.tar is cut off"):
        prepare(IMAGENET, tmp_path / "data", tmp_path)


def test_a_tar_that_is_cut_between_two_files_is_refused(tmp_path):
    whole = tar({f"train/{name}": data for name, data in files.training_files().items()})
    write(tmp_path, {"a.tar": whole[: whole.index(b"train/n15075141")]})
    with pytest.raises(UsageError, match="is cut off"):
        prepare(IMAGENET, tmp_path / "data", tmp_path / "a.tar", {"holdout": 0.5})


@pytest.mark.parametrize(
    ("extra", "options", "message"),
    [
        ({"train/n00000001/a.JPEG": b""}, {}, "n00000001 is none of the 1,000 synsets"),
        ({"copy/train/n01440764/a.JPEG": b""}, {}, "Both .* hold train images"),
        ({}, {"holdout": 0.1}, "has a validation split"),
        ({}, {"cache": "raw"}, "Choose from: jpeg, decoded"),
        ({}, {"cache_size": "lots"}, "such as 500GB"),
        ({}, {"cache_size": "1kB"}, "too small"),
        ({}, {"cache_size": "1GB", "cache": "jpeg"}, "Leave out --cache jpeg"),
    ],
)
def test_a_bad_request_is_explained(extra, options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        prepare(IMAGENET, tmp_path / "data", write(write_tree(tmp_path / "tree"), extra), options)


def test_the_disk_check_knows_what_each_cache_takes(tmp_path, monkeypatch):
    size = prepare(IMAGENET, tmp_path / "a", write_tree(tmp_path / "t"), {"cache": "decoded"}).bytes
    usage = shutil.disk_usage(tmp_path)._replace(free=size - 20_000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(UsageError, match="Free some space"):
        prepare(IMAGENET, tmp_path / "b", tmp_path / "t", {"cache": "decoded"})
    assert prepare(IMAGENET, tmp_path / "b", tmp_path / "t").bytes < usage.free


def test_a_cache_that_is_damaged_or_replaced_is_never_trained_on(tmp_path):
    source = DATA.open(files.prepared(tmp_path))
    (shard,) = (tmp_path / "data/imagenet.cache").glob("train-*.images")
    before, data = shard.stat(), bytearray(shard.read_bytes())
    data[1_000] ^= 1
    shard.write_bytes(data)
    with pytest.raises(UsageError, match="changed during the run"):
        source.train_batch(0, 0, BatchShard(15))
    os.utime(shard, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(UsageError, match=r"wrong checksum.*--overwrite"):
        source.train_batch(0, 0, BatchShard(15))
    with pytest.raises(UsageError, match="damaged"):
        DATA.open(tmp_path / "data")


V2_TOP = "imagenetv2-matched-frequency-format-val"


@pytest.mark.parametrize("form", ["archive", "folder", "tfds"])
def test_v2_is_the_test_split_and_its_folders_are_numbers(form, reference, tmp_path):
    images = {label: files.picture(label) for label in (2, 10, 999)}
    named = {f"{V2_TOP}/{label}/a.jpeg": data for label, data in images.items()}
    source = tmp_path / "source"
    if form == "tfds":
        for variant, labels in {"matched-frequency": images, "topimages": [2, 2]}.items():
            test = [{"file_name": b"a.jpeg", "image": images[k], "label": k} for k in labels]
            files.write_tfds(source / f"imagenet_v2/{variant}/3.0.0", "imagenet_v2", {"test": test})
    else:
        packed = {"imagenetv2-matched-frequency.tar.gz": tar(named, "w:gz")}
        write(source, packed if form == "archive" else named)
        write(source, {"imagenetv2-top-images-format-val/5/a.jpeg": images[2]})
    data_dir = shutil.copytree(reference, tmp_path / "data")
    prepare(IMAGENET_V2, data_dir, source)
    opened = ImageNet(eval_train=1).open(data_dir)
    (batch,) = opened.eval_batches("test", 0, BatchShard(3))
    assert sorted(batch["targets"]) == [2, 10, 999]
    for pixels, label in zip(batch["inputs"], batch["targets"], strict=True):
        np.testing.assert_array_equal(pixels, v2_crop(decode(images[label])))
    assert opened.departures[-1] == "data: 3 test images, not 10,000"
    assert opened.fingerprint == DATA.open(reference).fingerprint


@pytest.mark.parametrize("corpus", [IMAGENET, IMAGENET_V2], ids=lambda corpus: corpus.name)
def test_a_folder_without_images_says_what_is_wanted(corpus, tmp_path):
    with pytest.raises(UsageError, match=r"holds no ImageNet.*Give --source"):
        prepare(corpus, tmp_path / "data", write(tmp_path / "source", {"notes.txt": b""}))
