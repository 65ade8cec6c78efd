"""Copying prepared data from shared storage or a bucket to a node's own disk, once."""

import dataclasses
import hashlib
import os
import shlex
import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import filelock

from algoray.datasets.cache import MANIFEST, Cache, Entry, cache_folder
from algoray.datasets.corpus import MODULES, find_corpus
from algoray.datasets.disk import require_room
from algoray.runner.errors import NotPreparedError, UsageError
from algoray.runner.system import storage
from algoray.runner.system.files import require_writable
from algoray.runner.system.meter import meter

_STREAMS = 4


class CopyInProgressError(Exception):
    """Another process on this node is making the same copy."""


def corpora_of(workload: str) -> list[str]:
    """Return the corpus that a workload needs, then any that it reads if they are there.

    >>> corpora_of("imagenet_vit_glu"), corpora_of("cifar"), corpora_of("digits")
    (['imagenet', 'imagenet_v2'], ['cifar10'], [])
    """
    return [corpus for corpus in MODULES if corpus.startswith(workload.partition("_")[0])]


def local_copy(location: str, corpora: Sequence[str], local: Path, wait_s: float = -1) -> Path:
    """Return a data folder below `local` with current copies of the corpora.

    Of the workers on a node, one copies while the others wait, by default without a limit.
    """
    # A folder of our own for each origin: nothing that the user keeps in `local` is replaced.
    copies = local / f"copy-{hashlib.sha256(os.fsencode(location)).hexdigest()[:12]}"
    require_writable(copies, "--local-cache")
    for corpus in corpora:
        copy = _Copy(location, corpus, cache_folder(copies, corpus))
        try:
            with filelock.FileLock(copies / f".{corpus}.lock", timeout=wait_s):
                if shared := copy.original():
                    copy.refresh(shared)
                elif corpus == corpora[0]:
                    problem = f"The data set {corpus!r} is not prepared in {location}."
                    raise NotPreparedError(f"{problem} Run: {copy.command}", corpus)
                else:
                    shutil.rmtree(copy.folder, ignore_errors=True)
        except filelock.Timeout:
            raise CopyInProgressError from None
        except OSError as error:
            raise UsageError(
                f"Could not copy {corpus} from {location} to {copies}: {error}. "
                "Mend that, or change --data-dir or --local-cache."
            ) from None
    return copies


@dataclasses.dataclass(frozen=True)
class _Copy:
    location: str
    corpus: str
    folder: Path

    @property
    def command(self) -> str:
        return shlex.join(["algoray", "data", "prepare", self.corpus, "--data-dir", self.location])

    def _unusable(self, why: str) -> UsageError:
        return UsageError(
            f"The data set {self.corpus!r} in {self.location} cannot be used: {why}. "
            f"Prepare it again: {self.command} --overwrite"
        )

    def original(self) -> Cache | None:
        """Return what the shared manifest says, as if it lay in the copy's folder."""
        with storage.opened(self.location) as store:
            store.pull(f"{self.folder.name}/{MANIFEST}")
            if not (store.path / self.folder.name).exists():
                return None
            shared = Cache.read(store.path / self.folder.name)
        if shared.revision != (revision := find_corpus(self.corpus).revision):
            raise self._unusable(f"it is stale (revision {shared.revision}, not {revision})")
        return dataclasses.replace(shared, folder=self.folder)

    def refresh(self, shared: Cache) -> None:
        with suppress(UsageError):
            old = Cache.read(self.folder)
            same_files = old.fingerprint == shared.fingerprint
            if same_files and dataclasses.replace(old, entries=shared.entries) == shared:
                return old.verify()
        self._make_room(shared)
        threads, entries = ThreadPoolExecutor(_STREAMS), []
        try:
            with meter(f"Copying {self.corpus}", shared.bytes, in_bytes=True) as advance:
                for entry in threads.map(self._bring, shared.entries):
                    entries.append(entry)
                    advance(entry.bytes)
        finally:
            threads.shutdown(cancel_futures=True)
        dataclasses.replace(shared, entries=tuple(entries)).write_manifest()

    def _make_room(self, shared: Cache) -> None:
        self.folder.mkdir(exist_ok=True)
        # A copy counts only while it has its manifest.
        (self.folder / MANIFEST).unlink(missing_ok=True)
        sizes = {entry.name: entry.bytes for entry in shared.entries}
        for path in self.folder.iterdir():
            if sizes.get(path.name) != path.stat().st_size:
                path.unlink()
        needed = sum(size for name, size in sizes.items() if not (self.folder / name).exists())
        require_room(self.folder.parent, needed, f"Copying {self.corpus}", "--local-cache")

    def _bring(self, entry: Entry) -> Entry:
        """Return the entry of the file's copy, keeping a good one that an interrupted run left."""
        path, name = self.folder / entry.name, f"{self.folder.name}/{entry.name}"
        if good := _checked(path, entry):
            return good
        # A new file, since another run may have the old one mapped.
        path.unlink(missing_ok=True)
        if storage.is_remote(self.location):
            storage.Bucket(self.location, self.folder.parent).pull(name)
        elif Path(self.location, name).exists():
            shutil.copyfile(Path(self.location, name), path)
        if good := _checked(path, entry):
            return good
        raise self._unusable(f"{entry.name} is missing or damaged")


def _checked(path: Path, entry: Entry) -> Entry | None:
    """Return the file's own entry, once its content is right and on the disk."""
    if not path.exists() or (own := Entry.of(path, entry.split, entry.rows)).crc32 != entry.crc32:
        return None
    with path.open("rb") as file:
        os.fsync(file.fileno())
    return own
