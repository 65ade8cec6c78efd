"""Finding and opening the files of a corpus in a folder as people really keep it."""

import bz2
import gzip
import lzma
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePath
from typing import Any, BinaryIO

from algoray.runner.errors import UsageError

_OPENERS: Mapping[str, Callable[[BinaryIO], Any]] = {
    ".gz": gzip.open,
    ".tgz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


def is_compressed(name: str | PurePath) -> bool:
    return PurePath(name).suffix.lower() in _OPENERS


def uncompressed(file: BinaryIO, name: str | PurePath) -> Any:
    """Return a stream of the file's content; the name's suffix says how it is compressed."""
    return _OPENERS[PurePath(name).suffix.lower()](file) if is_compressed(name) else file


def damaged(file: object, reason: object) -> UsageError:
    """Return the error for a file that `uncompressed` could not read."""
    return UsageError(
        f"{file} is cut off or damaged ({reason}). Download it again. If a browser has unpacked it "
        "and left its name, remove the .gz."
    )


def walk(source: Path, depth: int = 4) -> Iterator[Path]:
    """Yield the files down to `depth` folders below, shallowest first, without hidden ones."""
    if not source.is_dir():
        yield source
        return
    level = [source]
    for _ in range(depth + 1):
        below = []
        for folder in level:
            with os.scandir(folder) as listing:
                for entry in sorted(listing, key=lambda entry: entry.name):
                    if entry.name.startswith(".") or entry.name == "__MACOSX":
                        continue
                    if entry.is_dir():
                        below.append(Path(entry.path))
                    else:
                        yield Path(entry.path)
        level = below
