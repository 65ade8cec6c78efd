"""The prepared form of a corpus: memory-mapped Arrow shards under a manifest."""

import dataclasses
import functools
import hashlib
import json
import shlex
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from algoray.datasets.mapping import map_table, read_ahead
from algoray.runner.errors import NotPreparedError, UsageError
from algoray.runner.system.files import checksum, require_version, write_atomically

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# Up to this size every byte is checked at each opening; above it, files that were touched.
ALWAYS_VERIFY_BYTES = 1 << 30


@dataclass(frozen=True)
class Entry:
    """One file of a cache: a shard of a split or, without a split, an asset."""

    name: str
    split: str | None
    rows: int
    bytes: int
    crc32: int
    mtime_ns: int

    @classmethod
    def of(cls, path: Path, split: str | None = None, rows: int = 0) -> "Entry":
        stat = path.stat()
        return cls(path.name, split, rows, stat.st_size, checksum(path), stat.st_mtime_ns)


def cache_folder(data_dir: Path, corpus: str) -> Path:
    """Return where the corpus is kept; the suffix keeps it apart from official folders."""
    return data_dir / f"{corpus}.cache"


def to_table(columns: Mapping[str, Any]) -> pa.Table:
    """Return a table of the columns; a NumPy array of several axes keeps its shape."""
    return pa.table(
        {
            name: pa.FixedShapeTensorArray.from_numpy_ndarray(np.ascontiguousarray(values))
            if isinstance(values, np.ndarray) and values.ndim > 1
            else values
            for name, values in columns.items()
        }
    )


def to_numpy(chunk: pa.Array) -> NDArray[Any]:
    """Return a view of a column's chunk, as `to_table` was given it."""
    if isinstance(chunk, pa.FixedShapeTensorArray):
        return np.asarray(chunk.to_numpy_ndarray())
    return np.asarray(chunk.to_numpy())


class Column:
    """A column of numbers, or of arrays of one shape, read in place from the shards."""

    def __init__(self, column: pa.ChunkedArray) -> None:
        self.chunks = [to_numpy(chunk) for chunk in column.chunks if len(chunk)]
        self.starts = np.cumsum([0, *map(len, self.chunks)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def take(self, positions: NDArray[np.int64]) -> NDArray[Any]:
        """Return a copy of these rows."""
        first = self.chunks[0]
        if len(self.chunks) == 1:
            return first.take(positions, 0)
        rows = np.empty((len(positions), *first.shape[1:]), first.dtype)
        homes = np.searchsorted(self.starts, positions, side="right") - 1
        for home in np.unique(homes):
            here = homes == home
            rows[here] = self.chunks[home][positions[here] - self.starts[home]]
        return rows

    def span(self, start: int, stop: int) -> list[NDArray[Any]]:
        """Return views that together hold these consecutive rows."""
        first, last = np.searchsorted(self.starts, [start, stop - 1], side="right") - 1
        views = (
            self.chunks[home][max(start - self.starts[home], 0) : stop - self.starts[home]]
            for home in range(first, last + 1)
        )
        return [read_ahead(view) for view in views]

    def whole(self) -> NDArray[Any]:
        """Return all rows as one array, in memory if they lie in several chunks."""
        return self.chunks[0] if len(self.chunks) == 1 else np.concatenate(self.chunks)


@dataclass(frozen=True)
class Cache:
    """An opened cache."""

    folder: Path
    corpus: str
    # Raised by a corpus whenever it changes what it stores.
    revision: int
    entries: tuple[Entry, ...]
    departures: tuple[str, ...]
    details: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path) -> "Cache":
        """Return what the manifest says, without looking at the shards."""
        path = folder / MANIFEST
        try:
            stored = json.loads(path.read_bytes())
            require_version(stored["format_version"], FORMAT_VERSION, path)
            entries = tuple(Entry(**entry) for entry in stored["entries"])
            departures = tuple(stored["departures"])
            return cls(
                folder, stored["corpus"], stored["revision"], entries, departures, stored["details"]
            )
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise _damaged(folder, f"its manifest cannot be read ({error})") from None

    @classmethod
    def open(cls, data_dir: Path, corpus: str, revision: int) -> "Cache":
        """Return the corpus's cache, checked, or say how to prepare it."""
        folder = cache_folder(data_dir, corpus)
        if not folder.exists():
            raise NotPreparedError(
                f"The data set {corpus!r} is not prepared in {data_dir}. "
                f"Run: {prepare_command(folder)}",
                corpus,
            )
        cache = cls.read(folder)
        if cache.revision != revision:
            raise _damaged(folder, f"it is stale (revision {cache.revision}, not {revision})")
        cache.verify()
        return cache

    def write_manifest(self) -> None:
        stored = {"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}
        del stored["folder"]
        write_atomically(self.folder / MANIFEST, json.dumps(stored, indent=1))

    def verify(self, *, every_byte: bool = False) -> None:
        """Raise an error that names the first missing, cut-off or altered file."""
        every_byte = every_byte or self.bytes <= ALWAYS_VERIFY_BYTES
        passed = []
        for entry in self.entries:
            path = self.folder / entry.name
            if not path.exists():
                raise _damaged(self.folder, f"{entry.name} is missing")
            stat = path.stat()
            if stat.st_size != entry.bytes:
                sizes = f"{stat.st_size:,} bytes, not {entry.bytes:,}"
                raise _damaged(self.folder, f"{entry.name} is cut off or altered ({sizes})")
            touched = stat.st_mtime_ns != entry.mtime_ns
            if (every_byte or touched) and checksum(path) != entry.crc32:
                raise _damaged(self.folder, f"{entry.name} is damaged (wrong checksum)")
            passed.append(dataclasses.replace(entry, mtime_ns=stat.st_mtime_ns))
        if not every_byte and tuple(passed) != self.entries:
            # Or a large cache that was copied would be read whole at every opening.
            with suppress(OSError):
                dataclasses.replace(self, entries=tuple(passed)).write_manifest()

    @property
    def bytes(self) -> int:
        return sum(entry.bytes for entry in self.entries)

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(entry.split for entry in self.entries if entry.split))

    @functools.cached_property
    def fingerprint(self) -> str:
        content = [(entry.name, entry.bytes, entry.crc32) for entry in self.entries]
        return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]

    def rows(self, split: str) -> int:
        return sum(entry.rows for entry in self.entries if entry.split == split)

    def shards(self, split: str) -> list[pa.Table]:
        """Return the split's shards in order; their rows stay on the disk until used."""
        return [self.shard(entry) for entry in self.entries if entry.split == split]

    def shard(self, entry: Entry) -> pa.Table:
        return map_table(self.folder / entry.name)

    def table(self, split: str) -> pa.Table:
        return pa.concat_tables(self.shards(split))

    def column(self, split: str, name: str) -> Column:
        return Column(self.table(split)[name])


def prepare_command(folder: Path) -> str:
    """Return the command that makes this cache."""
    corpus = folder.name.removesuffix(".cache")
    return shlex.join(["algoray", "data", "prepare", corpus, "--data-dir", str(folder.parent)])


def _damaged(folder: Path, why: str) -> UsageError:
    return UsageError(
        f"The data cache {folder} cannot be used: {why}. "
        f"Prepare it again: {prepare_command(folder)} --overwrite"
    )
