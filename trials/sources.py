"""Opening a trial's data on the node that will read it."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from algoray.datasets.local_cache import corpora_of, local_copy
from algoray.runner.data import Source
from algoray.runner.errors import UsageError
from algoray.runner.facts import Facts
from algoray.runner.options.config import Options, cache_home, default_data_dir
from algoray.runner.system import storage
from algoray.workloads.registry import origin_of

# Picklable, so that any process on the node can open the same data.
Opener: TypeAlias = Callable[[], Source]


def resolve_locations(options: Options) -> Options:
    """Return the options with the data's locations checked, for a command without a plan."""
    data_dir = storage.resolve(options.data_dir or default_data_dir(), "--data-dir")
    cache = options.local_cache and storage.resolve(options.local_cache, "--local-cache")
    return options.changed(data_dir=data_dir, local_cache=cache)


def opener(facts: Facts[Any], options: Options) -> Opener:
    """Return the way to the workload's data, after copying it to this node if that is due."""
    if options.synthetic:
        return facts.dataset.synthetic
    location = options.data_dir or default_data_dir()
    corpora = [] if origin_of(facts) else corpora_of(facts.name)
    folder = Path(location)
    if storage.is_remote(options.local_cache or ""):
        raise UsageError(
            f"--local-cache cannot be {options.local_cache}. Give a node's own folder."
        )
    if corpora and (options.local_cache or storage.is_remote(location)):
        folder = local_copy(location, corpora, Path(options.local_cache or cache_home() / "copies"))
    return functools.partial(facts.dataset.open, folder)


def open_source(facts: Facts[Any], options: Options) -> Source:
    """Return the workload's data, checked, or raise an error that says how to prepare it."""
    return opener(facts, options)()
