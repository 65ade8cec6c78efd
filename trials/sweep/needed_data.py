"""The data sets that a sweep's workloads read, and whether they are there."""

from collections.abc import Iterable

import pydantic

from algoray.datasets import catalogue
from algoray.datasets.corpus import find_corpus
from algoray.datasets.disk import gigabytes
from algoray.datasets.local_cache import corpora_of
from algoray.runner.errors import AlgorayError
from algoray.runner.options.config import Options, default_data_dir
from algoray.workloads.registry import find_facts, origin_of


class NeededData(pydantic.BaseModel, frozen=True):
    """One data set, at the rough sizes of the whole official one."""

    name: str
    # None where its folder cannot be seen from here.
    prepared: bool | None
    download_gb: float
    disk_gb: float
    # What preparing holds besides, until it is done.
    unpacked_gb: float
    command: str

    def __str__(self) -> str:
        download, disk = (gigabytes(1e9 * size) for size in (self.download_gb, self.disk_gb))
        return f"a download of {download} and a cache of {disk}: {self.command}"


def needed_data(
    options: Options, workloads: Iterable[str], *, visible: bool
) -> dict[str, NeededData]:
    """Return the data set of each workload that needs one prepared.

    `visible` says that this machine sees the data folder as the workers will.
    """
    built_in = (name for name in workloads if not origin_of(find_facts(name)))
    names = {name: corpora[0] for name in built_in if (corpora := corpora_of(name))}
    if options.synthetic or not names:
        return {}
    try:
        found = (
            catalogue.survey(options.data_dir or default_data_dir(), every_byte=False)
            if visible
            else []
        )
    except (AlgorayError, OSError):
        found = []  # A plan can be shown without its bucket, and a trial will say what is wrong.
    # A damaged cache is no reason to pass a workload over in silence, so it counts as there.
    prepared = {each.name: each.state not in ("missing", "interrupted") for each in found}

    def described(name: str) -> NeededData:
        corpus = find_corpus(name)
        return NeededData(
            name=name,
            prepared=prepared.get(name),
            download_gb=corpus.sizes.source_gb,
            disk_gb=corpus.sizes.cache_gb,
            unpacked_gb=corpus.sizes.unpacked_gb,
            command=catalogue.command_for(corpus),
        )

    return {workload: described(name) for workload, name in names.items()}
