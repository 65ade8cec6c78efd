"""The caches in a data folder or bucket: which there are, and adding one."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from algoray.datasets.cache import MANIFEST, Cache, cache_folder
from algoray.datasets.corpus import MODULES, Corpus, find_corpus
from algoray.datasets.disk import gigabytes
from algoray.datasets.preparation import Executor, prepare
from algoray.runner.errors import StorageError, UsageError
from algoray.runner.options.config import cache_home
from algoray.runner.system import storage


class State(NamedTuple):
    name: str
    state: str
    details: str


def corpus_for(name: str) -> str:
    """Return the corpus that a workload's name, or an official data set's, stands for."""
    name = {"cifar": "cifar10", "fineweb_edu": "finewebedu", "criteo": "criteo1tb"}.get(name, name)
    return max((known for known in MODULES if name.startswith(known)), key=len, default=name)


def describe(cache: Cache) -> str:
    splits = ", ".join(f"{cache.rows(split):,} {split}" for split in cache.splits)
    return f"{splits} rows, {cache.bytes / 1e6:,.1f} MB"


def prepare_in(
    location: str,
    name: str,
    source: Path | str | None,
    options: Mapping[str, Any],
    *,
    overwrite: bool,
    execute: Executor,
) -> Cache:
    """Prepare a corpus in a folder, or in a bucket by way of this machine's disk."""
    corpus = find_corpus(corpus_for(name.lower()))
    if not storage.is_remote(location):
        return prepare(
            corpus, Path(location), source, options, overwrite=overwrite, execute=execute
        )
    # It outlasts the command, so that an interruption loses nothing.
    staging = cache_home() / "uploads" / hashlib.sha256(location.encode()).hexdigest()[:12]
    try:
        if not overwrite and (stored := _in_bucket(location, corpus.name)):
            if stored.revision == corpus.revision and not (source or options):
                return stored
            raise UsageError(
                f"{location} has {corpus.name} already. Add --overwrite to replace it."
            )
        return prepare(corpus, staging, source, options, execute=execute, bucket=location)
    except OSError as error:
        raise StorageError(
            f"Cannot write to {location}: {error}. Mend that, and run again."
        ) from None


def _in_bucket(location: str, name: str) -> Cache | None:
    folder = cache_folder(Path(), name).name
    with storage.opened(location) as store:
        store.pull(f"{folder}/{MANIFEST}")
        return Cache.read(store.path / folder) if (store.path / folder).exists() else None


def survey(location: str, *, every_byte: bool) -> list[State]:
    """Return the state of every corpus."""
    states = [State("digits", "ready", "built in")]
    with storage.opened(location) as store:
        try:
            present = store.names()
        except OSError as error:
            raise UsageError(f"Cannot list {location}: {error}. Check --data-dir.") from None
        for name in MODULES:
            folder = cache_folder(store.path, name).name
            if folder in present:
                states.append(_state(store, name, every_byte))
            else:
                state = "interrupted" if f"{folder}.partial" in present else "missing"
                states.append(State(name, state, _how_to_prepare(name)))
    return states


def command_for(corpus: Corpus) -> str:
    return f"algoray data prepare {corpus.name}" + ("" if corpus.downloads else " --source PATH")


def _how_to_prepare(name: str) -> str:
    corpus = find_corpus(name)
    sizes, command = corpus.sizes, command_for(corpus)
    cache, source = gigabytes(1e9 * sizes.cache_gb), gigabytes(1e9 * sizes.source_gb)
    return f"{cache}, from {source}: {command}"


def _state(store: storage.Store, name: str, every_byte: bool) -> State:
    try:
        if store.remote:
            if not (cache := _in_bucket(store.location, name)):
                return State(name, "interrupted", _how_to_prepare(name))
        else:
            cache = Cache.open(store.path, name, find_corpus(name).revision)
            if every_byte:
                cache.verify(every_byte=True)
    except UsageError as error:
        return State(name, "damaged", str(error))
    return State(name, "ready", "; ".join([describe(cache), *cache.departures]))
