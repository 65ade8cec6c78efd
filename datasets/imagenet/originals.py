"""Reading the user's images from folders, tars and TFDS shards, a bounded part at a time."""

import abc
import os
import re
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath, PurePosixPath
from typing import NamedTuple, TypeAlias

from algoray.datasets import tfds
from algoray.datasets.imagenet.labels import CLASSES, synset_labels, validation_labels
from algoray.runner.errors import UsageError

SYNSET = re.compile(r"n\d{8}", re.IGNORECASE)
_NUMBERED = re.compile(r"ILSVRC2012_val_(\d{8})", re.IGNORECASE)
_VALIDATION_FOLDER = re.compile(r"(.*[^a-z])?val(id|idation)?([^a-z].*)?", re.IGNORECASE)
# ImageNet-v2 has two more sets, which are not the benchmark's.
OTHER_V2 = re.compile(r"threshold-?0\.7|top-?images", re.IGNORECASE)

# From a file's path to its split and label, or None for a stray file.
Sorter: TypeAlias = Callable[[PurePath], tuple[str, int] | None]


def _is_image(path: PurePath) -> bool:
    return path.suffix.lower() in (".jpeg", ".jpg", ".png") and not path.name.startswith(".")


def _synset_label(path: PurePath) -> int:
    if (label := synset_labels().get(path.parent.name.lower())) is None:
        raise UsageError(
            f"{path.parent} is none of the 1,000 synsets of ImageNet-2012. Move it away."
        )
    return label


def sort_imagenet(path: PurePath) -> tuple[str, int] | None:
    """Return an image's split and label.

    >>> sort_imagenet(PurePath("train/n01443537/a.jpg"))
    ('train', 1)
    >>> sort_imagenet(PurePath("ILSVRC2012_val_00000001.JPEG"))
    ('validation', 65)
    """
    if not _is_image(path):
        return None
    numbered = _NUMBERED.match(path.name)
    if SYNSET.fullmatch(path.parent.name):
        held_out = numbered or _VALIDATION_FOLDER.fullmatch(path.parent.parent.name)
        return "validation" if held_out else "train", _synset_label(path)
    if numbered and 1 <= int(numbered[1]) <= len(validation_labels()):
        return "validation", validation_labels()[int(numbered[1]) - 1]
    return None


def sort_v2(path: PurePath) -> tuple[str, int] | None:
    """Return the label that the image's folder gives, as a number or a synset."""
    folder = path.parent.name
    if not _is_image(path) or OTHER_V2.search(path.parent.parent.name):
        return None
    if SYNSET.fullmatch(folder):
        return "test", _synset_label(path)
    return ("test", int(folder)) if folder.isdecimal() and int(folder) < CLASSES else None


class Original(NamedTuple):
    """An image as the user has it."""

    name: str
    label: int
    data: bytes


@dataclass(frozen=True)
class Part(abc.ABC):
    """Some images of one split, small to pickle."""

    path: Path
    split: str
    # An estimate for the tar of a class, which is not opened until its job runs.
    count: int
    bytes: int
    # Changes when the files do.
    stamp: int

    @abc.abstractmethod
    def originals(self) -> Iterator[Original]: ...


def listed(folder: Path, sorter: Sorter) -> Iterator[tuple[Path, str, int]]:
    """Yield the folder's own images in the order of their names, with split and label."""
    with os.scandir(folder) as entries:
        names = sorted(entry.name for entry in entries if not entry.is_dir())
    for name in names:
        if place := sorter(folder / name):
            yield folder / name, *place


@dataclass(frozen=True)
class FolderPart(Part):
    """A folder's images from one name to another."""

    sorter: Sorter
    first: str
    last: str

    def originals(self) -> Iterator[Original]:
        with os.scandir(self.path) as entries:
            names = [e.name for e in entries if self.first <= e.name <= self.last and e.is_file()]
        for path in (self.path / name for name in sorted(names)):
            if (place := self.sorter(path)) and place[0] == self.split:
                yield Original(str(path), place[1], path.read_bytes())


def members(path: Path, start: int = 0) -> Iterator[tuple[tarfile.TarFile, tarfile.TarInfo]]:
    """Yield the files of the plain tar that begins, or goes on, at this byte of the file."""
    try:
        with path.open("rb") as file:
            file.seek(start)
            with tarfile.open(fileobj=file, mode="r:") as archive:
                while member := archive.next():
                    archive.members.clear()  # type: ignore[attr-defined]  # Or it keeps them all.
                    if member.isfile() and "__MACOSX" not in member.name:
                        yield archive, member
                # `tarfile` takes a missing or broken header for the end of the archive.
                file.seek(archive.offset)
                if file.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                    raise tarfile.ReadError(f"no header at byte {archive.offset:,}")
    except tarfile.TarError as error:
        raise _cut_off(path, error) from None


def _cut_off(path: Path, error: Exception) -> UsageError:
    return UsageError(f"{path} is cut off, damaged or no tar ({error}). Download it again.")


@dataclass(frozen=True)
class TarPart(Part):
    """The images between two bytes of a tar."""

    sorter: Sorter
    start: int
    stop: int
    # For the tar of a class, the folder that it stands for.
    folder: str = ""

    def originals(self) -> Iterator[Original]:
        for archive, member in members(self.path, self.start):
            if member.offset >= self.stop:
                return
            name = PurePosixPath(member.name)
            name = PurePosixPath(self.folder, name.name) if self.folder else name
            if (place := self.sorter(name)) and place[0] == self.split:
                file = archive.extractfile(member)
                assert file is not None
                try:
                    yield Original(f"{self.path}/{name}", place[1], file.read())
                except tarfile.TarError as error:
                    raise _cut_off(self.path, error) from None


@dataclass(frozen=True)
class RecordsPart(Part):
    """A shard of a TFDS folder."""

    def originals(self) -> Iterator[Original]:
        for example in tfds.examples(tfds.Shard(self.path, self.count)):
            name, label = example["file_name"][0].decode(), example["label"][0]
            if not 0 <= label < CLASSES:
                raise UsageError(f"{name} in {self.path} has the label {label}. Prepare it anew.")
            yield Original(f"{self.path}/{name}", label, example["image"][0])
