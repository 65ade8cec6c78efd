"""Finding ImageNet's splits in whatever the user has, without reading an image."""

import itertools
import lzma
import os
import re
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

from algoray.datasets import tfds
from algoray.datasets.disk import require_room
from algoray.datasets.imagenet import originals
from algoray.datasets.imagenet.originals import SYNSET, FolderPart, Part, Sorter, TarPart
from algoray.datasets.source_files import is_compressed, uncompressed
from algoray.runner.errors import UsageError

Splits: TypeAlias = dict[str, list[Part]]

_PART_IMAGES = 250
_DEPTH = 6
_MEAN_FILE_BYTES = 110_000
_OFFICIAL_TARS = {"train": "ilsvrc2012_img_train.tar", "validation": "ilsvrc2012_img_val.tar"}
_USUAL_FOLDERS = ("train", "val", "validation")
_TAR = re.compile(r".*\.(tar(\.(gz|bz2|xz))?|tgz)", re.IGNORECASE)


def find_imagenet(source: Path, scratch: Path) -> Splits:
    """Return the splits that are there; folders come before tars, and those before TFDS."""
    sorter = originals.sort_imagenet
    if source.is_dir():
        found, tars = _in_tree(source, sorter)
    else:
        # Whoever names one of the two official tars means the one beside it too.
        beside = source.name.lower() in _OFFICIAL_TARS.values()
        found, tars = {}, sorted(source.parent.iterdir()) if beside else [source]
    for split, name in _OFFICIAL_TARS.items():
        for tar in tars:
            if split not in found and tar.name.lower() == name:
                found = _in_tar(tar, sorter, scratch) | found
    if "train" not in found and (folder := tfds.find_folder(source, "imagenet2012")):
        return {split: _in_tfds(folder, split) for split in _OFFICIAL_TARS}
    if "train" not in found and len(tars) == 1:
        found = _in_tar(tars[0], sorter, scratch) | found
    if "train" not in found:
        raise UsageError(
            f"{source} holds no ImageNet training images. Give --source the folder with "
            "ILSVRC2012_img_train.tar and ILSVRC2012_img_val.tar, a folder or tar with "
            "train/<synset>/ and val/, or a TFDS folder."
        )
    return found


def find_v2(source: Path, scratch: Path) -> Splits:
    """Return the matched-frequency set of ImageNet-v2."""
    for below in (source / "imagenet_v2/matched-frequency", source / "matched-frequency", source):
        folder = tfds.find_folder(below, "imagenet_v2") if below.is_dir() else None
        if folder and not originals.OTHER_V2.search(folder.parent.name):
            return {"test": _in_tfds(folder, "test")}
    found, tars = _in_tree(source, originals.sort_v2) if source.is_dir() else ({}, [source])
    for tar in tars:
        if not found and (tar == source or "matched-frequency" in tar.name.lower()):
            found = _in_tar(tar, originals.sort_v2, scratch)
    if not found:
        raise UsageError(
            f"{source} holds no ImageNet-v2 (matched frequency). Give --source "
            "imagenetv2-matched-frequency.tar.gz, the folder that it unpacks to, or a TFDS "
            "folder; or leave it out to download."
        )
    return found


def _in_tfds(folder: Path, split: str) -> list[Part]:
    stats = ((shard, shard.path.stat()) for shard in tfds.shards(folder, split))
    return [
        originals.RecordsPart(shard.path, split, shard.records, stat.st_size, stat.st_mtime_ns)
        for shard, stat in stats
    ]


def _folders(source: Path) -> Iterator[tuple[Path, list[Path]]]:
    """Yield each folder with its tars, following links and leaving out what is hidden."""
    seen = set()
    for root, below, names in os.walk(source, followlinks=True):
        folder = Path(root)
        again = (identity := (folder.resolve(), folder.name)) in seen
        seen.add(identity)
        deeper = not again and len(folder.relative_to(source).parts) < _DEPTH
        below[:] = sorted(name for name in below if deeper and not name.startswith((".", "__MAC")))
        if not again:
            tars = sorted(name for name in names if _TAR.fullmatch(name) and name[0] != ".")
            yield folder, [folder / name for name in tars]


def _runs(items: Iterable[Any], key: Callable[[Any], Any]) -> Iterator[list[Any]]:
    """Yield neighbours that have the same key, no more than make a part."""
    for _, group in itertools.groupby(items, key):
        while run := list(itertools.islice(group, _PART_IMAGES)):
            yield run


def _in_tree(source: Path, sorter: Sorter) -> tuple[Splits, list[Path]]:
    """Return the images in folders and in tars of one class, and all other tars."""
    homes: dict[str, dict[Path, list[Part]]] = {}
    tars = []
    for folder, own_tars in _folders(source.absolute()):
        is_class = SYNSET.fullmatch(folder.name) or folder.name.isdecimal()
        for run in _runs(originals.listed(folder, sorter), key=lambda image: image[1]):
            paths, (split, *_), _ = zip(*run, strict=True)
            stats = [(stat.st_size, stat.st_mtime_ns) for stat in map(_stat, paths)]
            size, stamp = sum(size for size, _ in stats), zlib.crc32(repr(stats).encode())
            part: Part = FolderPart(
                folder, split, len(run), size, stamp, sorter, paths[0].name, paths[-1].name
            )
            home = folder.parent if is_class else folder
            homes.setdefault(split, {}).setdefault(home, []).append(part)
        for tar in own_tars:
            unpacked = tar.with_suffix("")
            if not SYNSET.fullmatch(unpacked.name):
                tars.append(tar)
            # The official preparation leaves these beside the folders that it made of them.
            elif not (unpacked.is_dir() and any(originals.listed(unpacked, sorter))):
                for part in _class_tar(tar, 0, tar.stat().st_size, unpacked.as_posix(), sorter):
                    homes.setdefault(part.split, {}).setdefault(folder, []).append(part)
    return {split: _only(split, by_home) for split, by_home in homes.items()}, tars


def _stat(path: Path) -> os.stat_result:
    try:
        return path.stat()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}. Mend or remove it.") from None


def _only(split: str, by_home: Mapping[Path, list[Part]]) -> list[Part]:
    usual = [home for home in by_home if home.name.lower() in _USUAL_FOLDERS] or list(by_home)
    if len(usual) > 1:
        raise UsageError(
            f"Both {usual[0]} and {usual[1]} hold {split} images. "
            "Give --source a folder that has only one of them."
        )
    return by_home[usual[0]]


def _class_tar(path: Path, start: int, size: int, folder: str, sorter: Sorter) -> Iterator[Part]:
    if place := sorter(PurePosixPath(folder, "any.JPEG")):
        count, stamp = max(size // _MEAN_FILE_BYTES, 1), path.stat().st_mtime_ns
        yield TarPart(path, place[0], count, size, stamp, sorter, start, start + size, folder)


def _in_tar(packed: Path, sorter: Sorter, scratch: Path) -> Splits:
    path = _plain(packed, scratch)
    found: Splits = {}

    def images() -> Iterator[tuple[str, int, int]]:
        for _, member in originals.members(path):
            name = PurePosixPath(member.name)
            if name.suffix.lower() == ".tar" and SYNSET.fullmatch(name.stem):
                folder = str(name.with_suffix(""))
                for part in _class_tar(path, member.offset_data, member.size, folder, sorter):
                    found.setdefault(part.split, []).append(part)
            elif place := sorter(name):
                yield place[0], member.offset, member.size

    stamp = packed.stat().st_mtime_ns
    for run in _runs(images(), key=lambda image: image[0]):
        (split, *_), offsets, sizes = zip(*run, strict=True)
        part = TarPart(
            path, split, len(run), sum(sizes), stamp, sorter, offsets[0], offsets[-1] + 1
        )
        found.setdefault(split, []).append(part)
    return found


def _plain(packed: Path, scratch: Path) -> Path:
    """Return the tar without compression, since jobs begin in the middle of it."""
    if not is_compressed(packed):
        return packed
    stat = packed.stat()
    plain = scratch / f"{packed.name}.{stat.st_mtime_ns}"
    if plain.exists():
        return plain
    require_room(scratch.parent, 1.1 * stat.st_size, f"Unpacking {packed}")
    draft = scratch / "unpacking"
    try:
        with packed.open("rb") as stream, draft.open("wb") as file:
            shutil.copyfileobj(uncompressed(stream, packed), file, 1 << 20)
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        raise UsageError(f"{packed} cannot be unpacked ({error}). Download it again.") from None
    return draft.replace(plain)
