"""Small ImageNets, in the forms in which people have them."""

import io
import json
import struct
import tarfile

import numpy as np
from PIL import Image

from algoray.datasets import tfds
from algoray.datasets.imagenet.preparing import IMAGENET
from algoray.datasets.preparation import prepare

CLASSES = {"n01440764": 0, "n01443537": 1, "n15075141": 999}
# The official labels of the first validation images.
VALIDATION = {1: ("n01751748", 65), 2: ("n09193705", 970), 3: ("n02105855", 230)}


def encoded(pixels, mode="RGB", format="JPEG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).convert(mode).save(file, format, **options)
    return file.getvalue()


def picture(number, **how):
    """Return a file with blotches and grain, of a size of its own."""
    rng = np.random.default_rng(number)
    width, height = rng.integers(40, 120, 2)
    blotches = Image.fromarray(rng.integers(0, 220, (6, 6, 3), np.uint8)).resize((width, height))
    return encoded(np.asarray(blotches) + rng.integers(0, 36, (height, width, 3), np.uint8), **how)


def training_files(per_class=5):
    kinds = [{}, {"mode": "L"}, {"mode": "CMYK"}, {"mode": "RGBA", "format": "PNG"}]
    return {
        f"{synset}/{synset}_{k}.JPEG": picture(100 * label + k, **kinds[k % len(kinds)])
        for synset, label in CLASSES.items()
        for k in range(per_class)
    }


def validation_files():
    return {
        f"{synset}/ILSVRC2012_val_{number:08}.JPEG": picture(7_000 + number)
        for number, (synset, _) in VALIDATION.items()
    }


def flat(files):
    return {name.rpartition("/")[2]: data for name, data in files.items()}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def tar(files, mode="w"):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode=mode) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def class_tars():
    files = training_files()
    return {
        f"{synset}.tar": tar(flat({n: d for n, d in reversed(files.items()) if synset in n}))
        for synset in CLASSES
    }


def write_tree(folder, per_class=5):
    write(folder / "train", training_files(per_class))
    write(folder / "val", validation_files())
    return folder


def write_official_tars(folder):
    tars = {"train": tar(class_tars()), "val": tar(flat(validation_files()))}
    return write(folder, {f"ILSVRC2012_img_{name}.tar": data for name, data in tars.items()})


def write_tfds(folder, name, splits):
    """Write each split's examples, dicts of bytes and integers, as two shards."""
    from tensorflow_datasets.proto import tf_example_pb2

    def record(features):
        example = tf_example_pb2.Example()
        for key, value in features.items():
            kind = "bytes_list" if isinstance(value, bytes) else "int64_list"
            getattr(example.features.feature[key], kind).value.append(value)
        payload = example.SerializeToString()
        length = struct.pack("<Q", len(payload))
        return length + tfds.masked_crc(length) + payload + tfds.masked_crc(payload)

    listed = []
    for split, examples in splits.items():
        shards = [examples[1::2], examples[::2]]
        listed.append({"name": split, "shardLengths": [str(len(shard)) for shard in shards]})
        for i, shard in enumerate(shards):
            data = b"".join(map(record, shard))
            write(folder, {f"{name}-{split}.tfrecord-{i:05}-of-00002": data})
    write(folder, {"dataset_info.json": json.dumps({"name": name, "splits": listed}).encode()})


def prepared(root, per_class=5, **options):
    """Return a data folder with a generated ImageNet."""
    prepare(IMAGENET, root / "data", write_tree(root / "tree", per_class), options)
    return root / "data"
