"""Copying prepared data from shared storage to a node's own disk, once."""

import dataclasses
import hashlib
import os
import shutil
import zlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock

from algoray.datasets.cache import MANIFEST, Cache, Entry, cache_folder, prepare_command
from algoray.datasets.corpus import MODULES
from algoray.runner.errors import UsageError
from algoray.runner.files import require_writable
from algoray.runner.meter import meter

_STREAMS = 4


def corpora_of(workload: str) -> list[str]:
    """Return the corpora that a workload may read; their names begin with its first word.

    >>> corpora_of("imagenet_vit_glu"), corpora_of("cifar"), corpora_of("digits")
    (['imagenet', 'imagenet_v2'], ['cifar10'], [])
    """
    return [corpus for corpus in MODULES if corpus.startswith(workload.partition("_")[0])]


def local_copy(data_dir: Path, corpora: Sequence[str], local: Path) -> Path:
    """Return a data folder below `local` with current copies of those corpora that are prepared.

    Of the workers on a node, one copies while the others wait.
    """
    if not corpora or not cache_folder(data_dir, corpora[0]).exists():
        return data_dir  # So that the error names the folder in which to prepare.
    # A folder of our own for each origin: nothing that the user keeps in `local` is replaced.
    origin = hashlib.sha256(os.fsencode(data_dir.resolve())).hexdigest()[:12]
    copies = local / f"copy-{origin}"
    require_writable(copies, "--local-cache")
    for corpus in corpora:
        shared, copy = cache_folder(data_dir, corpus), cache_folder(copies, corpus)
        with filelock.FileLock(copies / f".{corpus}.lock"):
            if shared.exists():
                _refresh(Cache.read(shared), copy)
            else:
                shutil.rmtree(copy, ignore_errors=True)
    return copies


def _refresh(shared: Cache, folder: Path) -> None:
    try:
        old = Cache.read(folder)
    except UsageError:
        old = None
    if old and dataclasses.replace(old, folder=shared.folder, entries=shared.entries) == shared:
        try:
            if old.fingerprint == shared.fingerprint:
                return old.verify()
        except UsageError:
            pass
    folder.mkdir(exist_ok=True)
    # A copy counts only while it has its manifest.
    (folder / MANIFEST).unlink(missing_ok=True)
    sizes = {entry.name: entry.bytes for entry in shared.entries}
    for path in folder.iterdir():
        if sizes.get(path.name) != path.stat().st_size:
            path.unlink()
    needed = sum(size for name, size in sizes.items() if not (folder / name).exists())
    if needed > (free := shutil.disk_usage(folder).free):
        raise UsageError(
            f"Copying {shared.corpus} needs {needed / 1e9:,.1f} GB, and {folder.parent} has "
            f"{free / 1e9:,.1f} GB free. Free some space, or change or leave out --local-cache."
        )
    with meter(f"Copying {shared.corpus} to {folder.parent}", shared.bytes, in_bytes=True) as add:
        threads = ThreadPoolExecutor(_STREAMS)
        try:
            entries = tuple(threads.map(lambda e: _bring(shared, e, folder, add), shared.entries))
        finally:
            threads.shutdown(cancel_futures=True)
    dataclasses.replace(shared, folder=folder, entries=entries).write_manifest()


def _bring(shared: Cache, entry: Entry, folder: Path, advance: Callable[[int], None]) -> Entry:
    """Return the entry of the file's copy, keeping a good one that an interrupted run left."""
    origin, path = shared.folder / entry.name, folder / entry.name
    if path.exists() and Entry.of(path).crc32 == entry.crc32:
        advance(entry.bytes)
        return dataclasses.replace(entry, mtime_ns=path.stat().st_mtime_ns)
    # A new file, since another run may have the old one mapped.
    path.unlink(missing_ok=True)
    crc = 0
    try:
        if origin.exists():
            with origin.open("rb") as source, path.open("wb") as file:
                while block := source.read(1 << 22):
                    crc = zlib.crc32(block, crc)
                    advance(file.write(block))
                file.flush()
                os.fsync(file.fileno())
    except OSError as error:
        raise UsageError(
            f"Could not copy {origin} to {folder}: {error.strerror}. "
            "Mend that, or change or leave out --local-cache."
        ) from None
    if not path.exists() or crc != entry.crc32:
        raise UsageError(
            f"The data cache {shared.folder} cannot be used: {entry.name} is missing or damaged. "
            f"Prepare it again: {prepare_command(shared.folder)} --overwrite"
        )
    return dataclasses.replace(entry, mtime_ns=path.stat().st_mtime_ns)
