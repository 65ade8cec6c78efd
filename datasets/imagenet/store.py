"""Images in a cache: large files of their bytes, each with an Arrow shard as its index."""

import abc
import contextlib
import hashlib
import mmap
import os
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath
from typing import Any, BinaryIO

import google_crc32c
import numpy as np
from numpy.typing import NDArray

from algoray.datasets.cache import Cache, prepare_command
from algoray.datasets.corpus import Output
from algoray.datasets.imagenet.decoding import decode_box
from algoray.datasets.imagenet.geometry import Box
from algoray.runner.errors import UsageError

REVISION = 1
# The validation images' own files, from which the JAX pipeline crops. Caches of the first release
# lack this split, and hold only the PyTorch pipeline's crops.
WHOLE_VALIDATION = "whole_validation"
_INDEX = np.dtype(
    [
        # Orders a split alike whatever form its source had.
        ("key", "u8"),
        ("label", "i2"),
        ("height", "i4"),
        ("width", "i4"),
        # Of the original file.
        ("crc32c", "u4"),
        ("offset", "i8"),
        ("bytes", "i8"),
        # Rows of RGB pixels, rather than the original file.
        ("decoded", "?"),
    ]
)
_COLUMNS = _INDEX.names or ()
# So many reads are announced at once, which keeps a disk or a file server busy.
_READ_AHEAD = 32


def image_key(name: str, label: int) -> int:
    """Return 64 evenly spread bits that follow from an image's file name and class."""
    text = f"{label}/{PurePosixPath(name).stem.lower()}".encode(errors="surrogateescape")
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest())


class ShardWriter:
    """Takes one job's images; only their index stays in memory."""

    def __init__(self, output: Output, job: str) -> None:
        self._output = output
        self._job = job
        self._files: dict[str, BinaryIO] = {}
        self._rows: dict[str, list[tuple[Any, ...]]] = {}

    def add(
        self, split: str, key: int, label: int, data: bytes, pixels: NDArray[Any], decoded: bool
    ) -> None:
        """Store the pixels if `decoded`, else the file's bytes."""
        if split not in self._files:
            self._files[split] = self._output.asset(f"{split}-{self._job}.images").open("wb")
        file = self._files[split]
        offset = file.tell()
        size = file.write(pixels.tobytes() if decoded else data)
        row = (key, label, *pixels.shape[:2], google_crc32c.value(data), offset, size, decoded)
        self._rows.setdefault(split, []).append(row)

    def close(self) -> None:
        for file in self._files.values():
            file.close()
        for split, rows in self._rows.items():
            index = np.array(rows, _INDEX)
            self._output.write(split, {name: index[name].copy() for name in _COLUMNS})


class Images(abc.ABC):
    """One split's images, of any size."""

    labels: NDArray[Any]
    heights: NDArray[Any]
    widths: NDArray[Any]

    def __len__(self) -> int:
        return len(self.labels)

    @abc.abstractmethod
    def crops(
        self, positions: NDArray[np.int64], boxes: Sequence[Box]
    ) -> Iterator[NDArray[np.uint8]]:
        """Yield each image's pixels inside its box."""

    def whole(self, positions: NDArray[np.int64]) -> Iterator[NDArray[np.uint8]]:
        sizes = zip(self.heights[positions].tolist(), self.widths[positions].tolist(), strict=True)
        return self.crops(positions, [Box(0, 0, *size) for size in sizes])


class DecodedSample(Images):
    """The first images of a split, which are a random few, decoded in memory."""

    def __init__(self, images: Images, count: int) -> None:
        first = np.arange(min(count, len(images)))
        self.labels = images.labels[first]
        self.heights, self.widths = images.heights[first], images.widths[first]
        self._pixels = [pixels.copy() for pixels in images.whole(first)]

    def crops(
        self, positions: NDArray[np.int64], boxes: Sequence[Box]
    ) -> Iterator[NDArray[np.uint8]]:
        return (box.of(self._pixels[k]) for k, box in zip(positions, boxes, strict=True))


class StoredImages(Images):
    """A split of a cache.

    An image is mapped only while it is read: lasting maps of a decoded ImageNet would cost
    each loader 1.5 GB of page tables.
    """

    def __init__(self, cache: Cache, split: str) -> None:
        entries = [entry for entry in cache.entries if entry.split == split]
        self._folder = cache.folder
        self._paths = [(cache.folder / entry.name).with_suffix(".images") for entry in entries]
        self._stamps = [_stamp(path.stat()) for path in self._paths]
        table = cache.table(split)
        columns = {name: table[name].to_numpy() for name in _COLUMNS}
        by_key = np.argsort(columns["key"], kind="stable")
        self._index = {name: values[by_key] for name, values in columns.items()}
        self._homes = np.repeat(np.arange(len(entries)), [entry.rows for entry in entries])[by_key]
        self.labels = self._index["label"]
        self.heights, self.widths = self._index["height"], self._index["width"]

    @property
    def decoded_fraction(self) -> float:
        return float(self._index["decoded"].mean())

    def digest(self) -> bytes:
        """Return what identifies the images and their order, in whichever form they are kept."""
        identity = b"".join(self._index[name].tobytes() for name in ("key", "label", "crc32c"))
        return hashlib.sha256(identity).digest()

    def crops(
        self, positions: NDArray[np.int64], boxes: Sequence[Box]
    ) -> Iterator[NDArray[np.uint8]]:
        for first in range(0, len(positions), _READ_AHEAD):
            group = slice(first, first + _READ_AHEAD)
            with contextlib.ExitStack() as opened:
                reads = [
                    self._announce(position, box, opened)
                    for position, box in zip(positions[group].tolist(), boxes[group], strict=True)
                ]
                for read in reads:
                    yield self._crop(*read)

    def _announce(
        self, position: int, box: Box, opened: contextlib.ExitStack
    ) -> tuple[int, Box, int, int, int]:
        """Open the image's file, and ask the system to fetch the bytes that the box needs."""
        try:
            file = os.open(self._paths[self._homes[position]], os.O_RDONLY)
        except FileNotFoundError:
            raise self._damaged(position, "was deleted during the run") from None
        opened.callback(os.close, file)
        if _stamp(os.fstat(file)) != self._stamps[self._homes[position]]:
            raise self._damaged(position, "was changed during the run")
        start, size = int(self._index["offset"][position]), int(self._index["bytes"][position])
        if self._index["decoded"][position]:
            row_bytes = 3 * int(self.widths[position])
            start, size = start + box.top * row_bytes, box.height * row_bytes
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file, start, size, os.POSIX_FADV_WILLNEED)
        return position, box, file, start, size

    def _crop(self, position: int, box: Box, file: int, start: int, size: int) -> NDArray[np.uint8]:
        if self._index["decoded"][position]:
            slack = start % mmap.ALLOCATIONGRANULARITY
            flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
            mapped = mmap.mmap(file, slack + size, flags, mmap.PROT_READ, offset=start - slack)
            rows = np.frombuffer(mapped, np.uint8, offset=slack).reshape(box.height, -1, 3)
            return box._replace(top=0).of(rows)
        data = os.pread(file, size, start)
        if google_crc32c.value(data) != self._index["crc32c"][position]:
            raise self._damaged(position, f"is damaged (wrong checksum at byte {start:,})")
        return decode_box(data, box)

    def _damaged(self, position: int, why: str) -> UsageError:
        return UsageError(
            f"{self._paths[self._homes[position]]} {why}. "
            f"Prepare the data again: {prepare_command(self._folder)} --overwrite"
        )


def _stamp(stat: os.stat_result) -> tuple[int, int]:
    return stat.st_size, stat.st_mtime_ns
