"""Where a preparation's files end up: in a folder, or in a bucket as each job ends."""

import dataclasses
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pyarrow as pa

from algoray.datasets.cache import MANIFEST, Cache, Entry
from algoray.runner.system import storage
from algoray.runner.system.machine import local_cpus


@dataclass(frozen=True)
class InFolder:
    """Jobs write into `work`, which becomes the cache in one move."""

    folder: Path
    # What chooses the disk on which the work is done.
    disk_option: ClassVar[str] = "--data-dir"

    @property
    def work(self) -> Path:
        return self.folder.with_name(f"{self.folder.name}.partial")

    def jobs_on_disk(self, jobs: int) -> int:
        """Return how many of these jobs have their files in `work` at one time."""
        return jobs

    def kept(self, cache_size: float) -> float:
        """Return how much of a cache of that size stays on this machine's disk."""
        return cache_size

    def begin(self) -> None:
        """Get ready for the first job's files."""

    def take(self, entries: Sequence[Entry]) -> None:
        """Take the files that a job has left in `work`."""

    def intact(self, entries: Sequence[Entry]) -> set[Entry]:
        """Return those of the files taken that are still as they were."""
        stats = {e: path.stat() for e in entries if (path := self.work / e.name).exists()}
        return {e for e, s in stats.items() if (s.st_size, s.st_mtime_ns) == (e.bytes, e.mtime_ns)}

    def readable(self, draft: Cache) -> Cache:
        return draft

    def publish(self, draft: Cache) -> Cache:
        draft.write_manifest()
        replaced = self.folder.with_name(f"{self.folder.name}.replaced")
        shutil.rmtree(replaced, ignore_errors=True)
        if self.folder.exists():
            self.folder.rename(replaced)
        self.work.rename(self.folder)
        shutil.rmtree(replaced, ignore_errors=True)
        wanted = {MANIFEST, *(entry.name for entry in draft.entries)}
        for path in self.folder.iterdir():
            if path.name not in wanted:
                path.unlink()
        return Cache.read(self.folder)


@dataclass(frozen=True)
class InBucket(InFolder):
    """Each job's files leave this machine when it ends, and the manifest goes last."""

    # Of the cache's own folder in the bucket.
    uri: str
    disk_option: ClassVar[str] = "XDG_CACHE_HOME"

    def _bucket(self) -> storage.Bucket:
        return storage.Bucket(self.uri, self.work)

    def jobs_on_disk(self, jobs: int) -> int:
        return min(jobs, local_cpus())

    def kept(self, cache_size: float) -> float:
        return 0

    def begin(self) -> None:
        self._bucket().remove(MANIFEST)

    def take(self, entries: Sequence[Entry]) -> None:
        bucket = self._bucket()
        for entry in entries:
            bucket.push(entry.name)
            bucket.forget(entry.name)

    def intact(self, entries: Sequence[Entry]) -> set[Entry]:
        stored = set(self._bucket().names())
        return {entry for entry in entries if entry.name in stored}

    def readable(self, draft: Cache) -> Cache:
        fields = {field.name: getattr(draft, field.name) for field in dataclasses.fields(draft)}
        return _Uploaded(**fields, bucket=self._bucket())

    def publish(self, draft: Cache) -> Cache:
        bucket = self._bucket()
        for name in set(bucket.names()) - {entry.name for entry in draft.entries}:
            bucket.remove(name)
        draft.write_manifest()
        bucket.push(MANIFEST)
        shutil.rmtree(self.work)
        return draft


@dataclass(frozen=True)
class _Uploaded(Cache):
    """Fetches a shard for as long as it is in use."""

    bucket: storage.Bucket

    def shard(self, entry: Entry) -> pa.Table:
        self.bucket.pull(entry.name)
        table = super().shard(entry)
        self.bucket.forget(entry.name)
        return table
