"""Reading a folder that TensorFlow Datasets prepared, without TensorFlow."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoray.datasets.source_files import walk
from algoray.runner.errors import UsageError
from algoray.runner.records.events import masked_crc


@dataclass(frozen=True)
class Shard:
    """A TFRecord file, with the number of records that the folder's metadata promises."""

    path: Path
    records: int


def find_folder(source: Path, name: str) -> Path | None:
    """Return the newest version of the data set at or below `source`, if there is one."""
    found = [
        path.parent
        for path in walk(source)
        if path.name == "dataset_info.json" and _info(path.parent).get("name") == name
    ]
    return max(found, key=lambda folder: folder.name, default=None)


def _info(folder: Path) -> dict[str, Any]:
    path = folder / "dataset_info.json"
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}. Copy the folder again.") from None


def shards(folder: Path, split: str) -> list[Shard]:
    """Return the split's files in order, or name the one that is missing."""
    info = _info(folder)
    listed = {entry["name"]: entry for entry in info.get("splits", [])}
    if split not in listed:
        raise UsageError(f"{folder} has no split {split!r}. Give a completely prepared folder.")
    lengths = listed[split]["shardLengths"]
    found = [
        Shard(folder / f"{info['name']}-{split}.tfrecord-{i:05}-of-{len(lengths):05}", int(length))
        for i, length in enumerate(lengths)
    ]
    for shard in found:
        if not shard.path.exists():
            raise UsageError(
                f"{shard.path} is missing, though dataset_info.json lists it. "
                "Copy the whole folder, or prepare from the publisher's files."
            )
    return found


def records(path: Path, expected: int | None = None) -> Iterator[bytes]:
    """Yield the payloads of a TFRecord file, checking each."""
    count = 0
    with path.open("rb") as file:
        while header := file.read(12):
            count += 1
            whole = header[8:] == masked_crc(header[:8])
            payload = file.read(int.from_bytes(header[:8], "little")) if whole else b""
            if not whole or file.read(4) != masked_crc(payload):
                raise UsageError(f"{path} is cut off or damaged at record {count}. Copy it again.")
            yield payload
    if expected is not None and count != expected:
        raise UsageError(
            f"{path} is cut off: it has {count:,} records, not {expected:,}. Copy it again."
        )


def examples(shard: Shard) -> Iterator[dict[str, Any]]:
    """Yield each record's features as flat sequences of bytes, integers or floats."""
    from tensorflow_datasets.proto import tf_example_pb2

    for payload in records(shard.path, shard.records):
        features = tf_example_pb2.Example.FromString(payload).features.feature
        yield {
            name: getattr(feature, feature.WhichOneof("kind") or "bytes_list").value
            for name, feature in features.items()
        }


def stored_order(split: str, keys: Iterable[int]) -> list[int]:
    """Return the keys in the order in which TFDS stores their examples.

    >>> stored_order("validation", range(10))
    [3, 9, 0, 8, 7, 4, 2, 5, 1, 6]
    """
    return sorted(keys, key=lambda key: hashlib.md5(f"{split}{key}".encode()).digest())
