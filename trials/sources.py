"""Opening a trial's data on the node that will read it."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from algoray.datasets.local_cache import corpora_of, local_copy
from algoray.runner.data import Source
from algoray.runner.errors import UsageError
from algoray.runner.facts import Facts
from algoray.runner.options.config import Options, cache_home, default_data_dir
from algoray.runner.system import storage
from algoray.workloads.registry import all_facts

# Picklable, so that any process on the node can open the same data.
Opener: TypeAlias = Callable[[], Source]


def resolve_locations(options: Options) -> Options:
    """Return the options with the data's locations checked, for a command without a plan."""
    data_dir = storage.resolve(options.data_dir or default_data_dir(), "--data-dir")
    cache = options.local_cache and storage.resolve(options.local_cache, "--local-cache")
    return options.changed(data_dir=data_dir, local_cache=cache)


@dataclass(frozen=True)
class NodeCopy:
    """The data that a node copies to its own disk before it trains."""

    location: str
    corpora: tuple[str, ...]
    local_cache: str | None

    def make(self, wait_s: float = -1) -> Path:
        """Return this node's data folder, which is brought up to date first."""
        local = Path(self.local_cache or cache_home() / "copies")
        return local_copy(self.location, self.corpora, local, wait_s)


def node_copy(workload: str, options: Options) -> NodeCopy | None:
    """Return what each node must copy for the workload, if anything."""
    if options.synthetic:
        return None
    if storage.is_remote(options.local_cache or ""):
        raise UsageError(
            f"--local-cache cannot be {options.local_cache}. Give a node's own folder."
        )
    location = options.data_dir or default_data_dir()
    if not (options.local_cache or storage.is_remote(location)):
        return None
    is_built_in = any(facts.name == workload for facts in all_facts())
    corpora = tuple(corpora_of(workload)) if is_built_in else ()
    return NodeCopy(location, corpora, options.local_cache) if corpora else None


def opener(facts: Facts[Any], options: Options) -> Opener:
    """Return the way to the workload's data, after copying it to this node if that is due."""
    if options.synthetic:
        return facts.dataset.synthetic
    copy = node_copy(facts.name, options)
    folder = copy.make() if copy else Path(options.data_dir or default_data_dir())
    return functools.partial(facts.dataset.open, folder)


def open_source(facts: Facts[Any], options: Options) -> Source:
    """Return the workload's data, checked, or raise an error that says how to prepare it."""
    return opener(facts, options)()
