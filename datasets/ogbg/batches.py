"""Batches of molecules, one pack for each device."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from algoray.datasets import order
from algoray.datasets.cache import Cache
from algoray.datasets.ogbg.molecules import ATOM_CODES, BOND_CODES, TASKS, UNKNOWN, Molecules, runs
from algoray.datasets.ogbg.packs import PackedStream, Room, lay_out
from algoray.datasets.ogbg.preparing import CORPUS
from algoray.runner.data import STORED_SPLITS, Batch, BatchShard, Source, Split
from algoray.runner.facts import OFFICIAL_GPUS

EVAL_TRAIN, EVAL_BATCH = 43_793, 32_768
_FILES, _BUFFER = 8, 32_768

# A split's molecules as stored, and the positions that give its official order.
_Stored = tuple[Molecules, NDArray[np.int64]]


@functools.lru_cache(maxsize=4)
def _shuffle(seed: int, epoch: int, size: int) -> NDArray[np.int64]:
    files = np.array_split(np.arange(size), _FILES)
    entering = np.concatenate([files[i] for i in order.permutation(seed, epoch, _FILES)])
    return entering[order.buffered(seed, epoch, size, _BUFFER)]


class _Graphs(Source):
    def __init__(
        self, sizes: Mapping[Split, int], load: Callable[[Split], _Stored], data: "MoleculeGraphs"
    ) -> None:
        self._sizes = {**sizes, "eval_train": min(sizes["train"], EVAL_TRAIN)}
        self._data = data
        self._load = functools.cache(load)
        self._training = functools.lru_cache(maxsize=4)(self._plan_training)

    def examples(self, split: Split) -> int:
        size = self._sizes[split]
        return size if split == "train" else min(size, self._data.eval_limit or size)

    def _plan_training(
        self, seed: int, batch_size: int, devices: int
    ) -> tuple[PackedStream, int, Room]:
        """Return the stream, how many of its packs a device takes at a time, and their room."""
        molecules, ordered = self._load("train")
        room, joined = Room.official(batch_size // devices).widened(molecules), 1
        quarter = Room.official(batch_size // OFFICIAL_GPUS)
        # One or two devices join the packs of four, and so train on the scored runs' batches.
        divides = OFFICIAL_GPUS % devices == batch_size % OFFICIAL_GPUS == 0
        if divides and quarter.widened(molecules) == quarter:
            joined = OFFICIAL_GPUS // devices

        def read(start: int, count: int) -> NDArray[np.int64]:
            return ordered[order.stream(seed, start, count, len(ordered), _shuffle)]

        return PackedStream(molecules, quarter if joined > 1 else room, read), joined, room

    def train_batch(self, seed: int, index: int, shard: BatchShard) -> Batch:
        stream, joined, room = self._training(seed, shard.batch_size, shard.devices)
        first, packs = shard.rank * shard.devices_per_worker, []
        for device in range(first, first + shard.devices_per_worker):
            number = (index * shard.devices + device) * joined
            chosen = np.concatenate([stream.pack(number + i) for i in range(joined)])
            packs.append(self._load("train")[0].take(chosen))
        return lay_out(packs, room, first)

    def _officially_scored(self, molecules: Molecules, ordered: NDArray[np.int64]) -> int:
        """Return how many leading graphs fill the one batch that four GPUs ever score."""
        room = Room.official(self._data.official_eval_batch // OFFICIAL_GPUS).widened(molecules)
        cuts = room.cut(molecules, ordered)
        return cuts[OFFICIAL_GPUS] if len(cuts) > OFFICIAL_GPUS else len(ordered)

    def eval_batches(self, split: Split, seed: int, shard: BatchShard) -> Iterator[Batch]:
        molecules, ordered = self._load("train" if split == "eval_train" else split)
        if split == "eval_train":
            ordered = ordered[order.subset(seed, self.examples(split), len(ordered))]
            scored = len(ordered)
        else:
            ordered = ordered[: self.examples(split)]
            scored = self._officially_scored(molecules, ordered)
        # One room for all splits, so that evaluation compiles once.
        splits = (self._load(name)[0] for name in STORED_SPLITS if self.examples(name))
        room = Room.official(shard.batch_size // shard.devices).widened(*splits)
        cuts = room.cut(molecules, ordered)
        places = np.split(np.arange(len(ordered)), cuts[1:] + [len(ordered)] * shard.devices)
        first = shard.rank * shard.devices_per_worker
        for start in range(0, len(cuts), shard.devices):
            own = places[start + first :][: shard.devices_per_worker]
            batch = lay_out([molecules.take(ordered[pack]) for pack in own], room, first)
            counts = np.array([(pack < scored).sum() for pack in own])
            official = np.arange(room.graphs + 1) < counts[:, None]
            yield {**batch, "_official": official.ravel()}


def _stored(cache: Cache, split: Split) -> _Stored:
    table = cache.table(split)
    return Molecules.from_table(table), np.argsort(table["place"].to_numpy())


def _generated(size: int) -> _Stored:
    """Return chains of atoms, whose labels say which of four elements they are made of."""
    rng = np.random.default_rng(size)
    atom_counts, elements = rng.integers(1, 49, size), rng.integers(0, 4, size)
    atoms = rng.integers(0, 2, (atom_counts.sum(), ATOM_CODES), np.uint8)
    atoms[np.arange(len(atoms)), np.repeat(elements, atom_counts)] += 4
    links = runs(np.zeros(size, np.int64), atom_counts - 1)
    bonds = rng.integers(0, 3, (len(links), BOND_CODES), np.uint8)
    ends = np.stack([links, links + 1], 1).astype(np.uint16)
    labels = (elements[:, None] == np.arange(TASKS) % 4).astype(np.int8)
    labels[rng.random(labels.shape) < 0.4] = UNKNOWN
    return Molecules(atom_counts, atom_counts - 1, atoms, bonds, ends, labels), np.arange(size)


@dataclass(frozen=True)
class MoleculeGraphs:
    """The data of the `ogbg` workloads."""

    # The most graphs of any split that are evaluated.
    eval_limit: int | None = None
    # It decides which graphs the official figures cover, whatever batch this run evaluates in.
    official_eval_batch: int = EVAL_BATCH

    def open(self, data_dir: Path) -> Source:
        cache = Cache.open(data_dir, CORPUS.name, CORPUS.revision)
        sizes = {split: cache.rows(split) for split in STORED_SPLITS}
        # Now, or the first batch would read and join the whole split on the clock.
        splits = {split: _stored(cache, split) for split in STORED_SPLITS if sizes[split]}
        source = _Graphs(sizes, splits.__getitem__, self)
        source.fingerprint, source.departures = cache.fingerprint, cache.departures
        return source

    def synthetic(self) -> Source:
        sizes = dict(zip(STORED_SPLITS, (509, 101, 67), strict=True))
        return _Graphs(sizes, lambda split: _generated(sizes[split]), self)
