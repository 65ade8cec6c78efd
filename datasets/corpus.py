"""How a corpus describes its preparation: as jobs that each write their own shards."""

import importlib
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from algoray.datasets.cache import Cache, Entry, to_table
from algoray.datasets.disk import Sizes
from algoray.datasets.download import Download
from algoray.runner.errors import unknown

# Each name's module defines `CORPORA`, a tuple that holds it.
MODULES = {
    "mnist": "mnist",
    "cifar10": "cifar",
    "imagenet": "imagenet.preparing",
    "imagenet_v2": "imagenet.preparing",
    "criteo1tb": "criteo.preparing",
    "fastmri": "fastmri.preparing",
    "ogbg": "ogbg.preparing",
    "finewebedu": "finewebedu.preparing",
    "wmt": "wmt.preparing",
    "librispeech": "librispeech.preparing",
}


class Output:
    """Takes one job's rows and files. Rows go to disk at once, so memory stays bounded."""

    def __init__(self, folder: Path, job: str) -> None:
        self._folder = folder
        self._job = job
        self._writers: dict[str, pa.RecordBatchFileWriter] = {}
        self._rows: dict[str, int] = {}
        self._assets: list[Path] = []
        # Each way in which this job's data is not the official data, as "data: ...".
        self.departures: list[str] = []

    def _path(self, split: str) -> Path:
        return self._folder / f"{split}-{self._job}.arrow"

    def write(self, split: str, rows: pa.Table | Mapping[str, Any]) -> None:
        """Append rows to this job's shard of the split."""
        table = rows if isinstance(rows, pa.Table) else to_table(rows)
        if split not in self._writers:
            self._writers[split] = pa.ipc.new_file(str(self._path(split)), table.schema)
        self._writers[split].write_table(table)
        self._rows[split] = self._rows.get(split, 0) + len(table)

    def asset(self, name: str) -> Path:
        """Return the path at which to write a file that is no shard, such as a tokenizer."""
        self._assets.append(self._folder / name)
        return self._assets[-1]

    def close(self) -> list[Entry]:
        for writer in self._writers.values():
            writer.close()
        entries = [Entry.of(self._path(split), split, rows) for split, rows in self._rows.items()]
        entries += [Entry.of(path) for path in self._assets]
        for entry in entries:
            with (self._folder / entry.name).open("rb") as file:
                os.fsync(file.fileno())
        return entries


@dataclass(frozen=True)
class Job:
    """A piece of a preparation that is done whole or done again."""

    # Unique in the plan, and fit for a file name.
    name: str
    # Picklable: a `functools.partial` of a module's function.
    run: Callable[[Output], None]


@dataclass(frozen=True)
class Plan:
    """All the work of a preparation. A split's shards follow the order of the jobs."""

    jobs: Sequence[Job]
    # The source files; if one changes, an interrupted preparation starts again.
    inputs: Sequence[Path]
    bytes_needed: int
    departures: Sequence[str] = ()
    # JSON for the manifest.
    details: Mapping[str, Any] = field(default_factory=dict)
    # Sees all jobs' files before they become the cache: returns further departures, or raises.
    review: Callable[[Cache], Sequence[str]] | None = None


@dataclass(frozen=True)
class Request:
    """What the user asked to have prepared."""

    # The user's file or folder, or the folder of our own downloads.
    source: Path
    # Kept across interruptions and deleted at the end, for what must be made before the jobs.
    scratch: Path
    # The flags given, by their Python names; only those that the corpus lists.
    options: Mapping[str, Any]
    # Refuses archives that the disk cannot hold unpacked, beside the cache that they will give.
    require_room_for: Callable[[Sequence[Path]], None]


@dataclass(frozen=True)
class Corpus:
    """A data set that can be prepared."""

    name: str
    revision: int
    plan: Callable[[Request], Plan]
    sizes: Sizes
    downloads: Sequence[Download] = ()
    # Where users get data that cannot be downloaded, as a sentence.
    how_to_get: str = ""
    options: Sequence[str] = ()
    # Modules that preparing imports and our extra of that name installs: module to extra.
    needs: Mapping[str, str] = field(default_factory=dict)


def find_corpus(name: str) -> Corpus:
    """Return the corpus of that name."""
    if name not in MODULES:
        raise unknown("data set", name, MODULES)
    module = importlib.import_module(f"algoray.datasets.{MODULES[name]}")
    corpora: Sequence[Corpus] = module.CORPORA
    return next(corpus for corpus in corpora if corpus.name == name)
