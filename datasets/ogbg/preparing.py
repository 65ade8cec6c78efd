"""Preparing molecules from the publisher's zip or folder, or from the official TFDS folder."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from algoray.datasets import order, tfds
from algoray.datasets.cache import Cache
from algoray.datasets.corpus import Corpus, Job, Output, Plan, Request
from algoray.datasets.disk import Sizes
from algoray.datasets.download import Download
from algoray.datasets.ogbg import molecules
from algoray.datasets.ogbg.molecules import ATOM_CODES, BOND_CODES, MAX_ATOMS, TASKS, Molecules
from algoray.datasets.ogbg.tables import Reader, Table, find_tables
from algoray.runner.errors import UsageError

OFFICIAL_GRAPHS = {"train": 350_343, "validation": 43_793, "test": 43_793}
BLOCK_GRAPHS = 1_024
# A job must unpack all lines before its own, so there are few.
JOB_GRAPHS, MOST_JOBS = 50_000, 8
_COUNTS = ("num-node-list", "num-edge-list")
_FILES = {"atoms": "node-feat", "bonds": "edge-feat", "ends": "edge", "labels": "graph-label"}
_FEATURES = {"atoms": "node_feat", "bonds": "edge_feat", "ends": "edge_index", "labels": "labels"}
_WIDTHS = {"atoms": ATOM_CODES, "bonds": BOND_CODES, "ends": 2, "labels": TASKS}
_SPLIT_FILES = {"train": "train", "validation": "valid", "test": "test"}

# For each split, every graph's place in it, or -1.
_Places: TypeAlias = Mapping[str, NDArray[np.int64]]


def _places(members: Mapping[str, Any], graphs: int) -> _Places:
    places = {split: np.full(graphs, -1) for split in members}
    for split, numbers in members.items():
        places[split][numbers] = np.arange(len(numbers))
    return places


def _held_out(graphs: int, fraction: float) -> dict[str, Any]:
    shuffled, count = order.permutation(0, 0, graphs), max(round(fraction * graphs), 1)
    return {"train": shuffled[count:], "validation": shuffled[:count]}


def _write(blocks: Iterator[Molecules], places: _Places, output: Output) -> None:
    done = 0
    for block in blocks:
        here = slice(done, done := done + len(block))
        for split, all_places in places.items():
            if len(chosen := np.flatnonzero(all_places[here] >= 0)):
                output.write(split, block.take(chosen).to_table(all_places[here][chosen]))


def _line_counts(counts: NDArray[np.int64]) -> dict[str, int]:
    atoms, bonds = counts.sum(0).tolist()
    return {"atoms": atoms, "bonds": bonds, "ends": bonds, "labels": len(counts)}


def _from_tables(
    tables: Mapping[str, Table],
    tasks: int,
    skip: Mapping[str, int],
    counts: NDArray[np.int64],
    last: bool,
    places: _Places,
    output: Output,
) -> None:
    widths = _WIDTHS | {"labels": tasks}
    readers = {part: Reader(tables[part], widths[part], skip[part]) for part in tables}

    def blocks() -> Iterator[Molecules]:
        for start in range(0, len(counts), BLOCK_GRAPHS):
            block = counts[start : start + BLOCK_GRAPHS]
            parts = {part: readers[part].read(rows) for part, rows in _line_counts(block).items()}
            yield molecules.checked(
                block[:, 0], block[:, 1], parts, lambda part, *fault: readers[part].fault(*fault)
            )

    _write(blocks(), places, output)
    for reader in readers.values() if last else ():
        reader.require_end()


def _molecule(path: Path, number: int, example: Mapping[str, Any]) -> tuple[Any, ...]:
    def blame(_part: str, _row: int, what: str) -> UsageError:
        return UsageError(f"{path}, record {number}: {what}. Copy the file again.")

    try:
        (atoms,), (bonds,) = example["num_nodes"], example["num_edges"]
        rows = {"atoms": atoms, "bonds": bonds, "ends": bonds, "labels": 1}
        parts = {
            part: np.array(example[name], np.float32).reshape(rows[part], _WIDTHS[part])
            for part, name in _FEATURES.items()
        }
    except (KeyError, ValueError) as error:
        raise blame("", 0, f"it is no molecule of ogbg_molpcba ({error})") from None
    if atoms > MAX_ATOMS:
        raise blame("", 0, f"it has {atoms:,} atoms, and the limit is {MAX_ATOMS:,}")
    return np.array([atoms]), np.array([bonds]), parts, blame


def _from_tfds(shard: tfds.Shard, places: _Places, output: Output) -> None:
    records = (_molecule(shard.path, *record) for record in enumerate(tfds.examples(shard), 1))

    def blocks() -> Iterator[Molecules]:
        while block := list(itertools.islice(records, BLOCK_GRAPHS)):
            atoms, bonds, parts, _ = zip(*block, strict=True)
            joined = {part: np.concatenate([one[part] for one in parts]) for part in _FEATURES}
            try:
                yield molecules.checked(
                    np.concatenate(atoms), np.concatenate(bonds), joined, ValueError
                )
            except ValueError:
                for record in block:  # One at a time is slow, but names the record.
                    molecules.checked(*record)
                raise

    _write(blocks(), places, output)


def _plan_tfds(folder: Path, holdout: float | None) -> tuple[list[Job], list[Path], list[str]]:
    by_split = {split: tfds.shards(folder, split) for split in OFFICIAL_GRAPHS}
    shards = [shard for split in by_split.values() for shard in split]
    edges = np.cumsum([0, *(sum(shard.records for shard in s) for s in by_split.values())])
    members = dict(zip(by_split, map(np.arange, edges[:-1], edges[1:]), strict=True))
    places = _places(_held_out(edges[-1], holdout) if holdout else members, edges[-1])
    jobs, done = [], 0
    for number, shard in enumerate(shards):
        here = slice(done, done := done + shard.records)
        own = {split: all_places[here] for split, all_places in places.items()}
        jobs.append(Job(f"{number:04}", functools.partial(_from_tfds, shard, own)))
    return jobs, [shard.path for shard in shards], []


def _root(source: Path, found: Mapping[PurePosixPath, Table]) -> PurePosixPath:
    """Return the key of the folder that holds `raw/`."""
    marks = [key for key in found if key.parts[-2:] == ("raw", f"{_COUNTS[0]}.csv")]
    if not marks:
        raise UsageError(
            f"{source} holds no raw/{_COUNTS[0]}.csv.gz and no ogbg_molpcba of TFDS. Give --source "
            "pcba.zip or its folder, or leave it out to download."
        )
    # The zip may lie beside its own unpacked copy, and beside other data sets.
    wanted = [key for key in marks if key.parts[-3].endswith("pcba")] or marks
    if len(wanted) > 1 and not wanted[0].parts[-3].endswith("pcba"):
        names = ", ".join(key.parts[-3] for key in wanted)
        raise UsageError(f"{source} holds several data sets ({names}). Give --source one of them.")
    return wanted[0].parents[1]


def _scaffold(tables: Mapping[str, Table], graphs: int) -> dict[str, Any]:
    members, seen = {}, set()
    for split, table in tables.items():
        numbers = table.numbers(graphs - 1).tolist()
        for line, number in enumerate(numbers, 1):
            if number in seen:
                raise table.fault(line, f"graph {number} is listed twice in the splits")
            seen.add(number)
        # The official figures score the first graphs in TFDS's order, not in the publisher's.
        members[split] = tfds.stored_order(split, numbers)
    return members


def _plan_tables(source: Path, holdout: float | None) -> tuple[list[Job], list[Path], list[str]]:
    found = find_tables(source)
    root, inputs = _root(source, found), set()

    def table(name: str, way_out: str = "Copy the whole data set.") -> Table:
        if (key := root / f"{name}.csv") not in found:
            raise UsageError(f"{source} has no {name}.csv.gz. {way_out}")
        inputs.add(found[key].path)
        return found[key]

    atoms, bonds = (table(f"raw/{name}") for name in _COUNTS)
    atom_counts, bond_counts = atoms.numbers(MAX_ATOMS), bonds.numbers(MAX_ATOMS)
    if (graphs := len(atom_counts)) != len(bond_counts) or not graphs:
        raise UsageError(
            f"{atoms} has {graphs:,} lines and {bonds} has {len(bond_counts):,}. Each needs one "
            "for every graph. Copy both again."
        )
    counts = np.stack([atom_counts, bond_counts], 1)
    tables = {part: table(f"raw/{name}") for part, name in _FILES.items()}
    if (tasks := next(tables["labels"].lines(), b"").count(b",") + 1) > TASKS:
        raise tables["labels"].fault(1, f"it has {tasks} labels, and the model only {TASKS}")
    if holdout:
        members = _held_out(graphs, holdout)
    else:
        way_out = "Add it, or add --holdout 0.1 to set a tenth of the graphs aside for validation."
        lists = {s: table(f"split/scaffold/{name}", way_out) for s, name in _SPLIT_FILES.items()}
        members = _scaffold(lists, graphs)
    places, size = _places(members, graphs), max(JOB_GRAPHS, -(-graphs // MOST_JOBS))
    jobs: list[Job] = []
    for start in range(0, graphs, size):
        here = slice(start, start + size)
        own = {split: all_places[here] for split, all_places in places.items()}
        job = (tables, tasks, _line_counts(counts[:start]), counts[here], here.stop >= graphs, own)
        jobs.append(Job(f"{len(jobs):04}", functools.partial(_from_tables, *job)))
    return jobs, sorted(inputs), [f"data: {tasks} of {TASKS} tasks"] if tasks != TASKS else []


def _review(cache: Cache) -> list[str]:
    for split in ("train", "validation"):
        if not cache.rows(split):
            raise UsageError(
                f"These files give no {split} graphs. Add graphs, or give a --holdout that leaves "
                "some for both training and validation."
            )
    return [
        f"data: {cache.rows(split):,} {split} graphs, not {official:,}"
        for split, official in OFFICIAL_GRAPHS.items()
        if cache.rows(split) != official
    ]


def _plan(request: Request) -> Plan:
    holdout = request.options.get("holdout")
    folder = tfds.find_folder(request.source, "ogbg_molpcba")
    jobs, inputs, departures = (
        _plan_tfds(folder, holdout) if folder else _plan_tables(request.source, holdout)
    )
    if holdout:
        departures.append(f"data: {holdout:g} of the graphs held out for validation")
    return Plan(jobs, inputs, bytes_needed=300_000_000, departures=departures, review=_review)


CORPUS = Corpus(
    "ogbg",
    revision=1,
    plan=_plan,
    sizes=Sizes(source_gb=0.04, cache_gb=0.3),
    downloads=[
        Download(
            "https://snap.stanford.edu/ogb/data/graphproppred/csv_mol_download/pcba.zip",
            "sha256:0bb12da2f3ec8b0bb80564114a6174fad2df6a3a0d3c19470b3a27813a7d4e53",
        )
    ],
    options=["holdout"],
)
CORPORA = (CORPUS,)
