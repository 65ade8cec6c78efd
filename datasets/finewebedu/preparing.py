"""Preparing FineWeb-Edu from the publisher's Parquet files, or from the official folder."""

import functools
import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from algoray.datasets import mapping
from algoray.datasets.cache import Cache
from algoray.datasets.corpus import Corpus, Job, Output, Plan, Request
from algoray.datasets.disk import Sizes
from algoray.datasets.download import Download
from algoray.datasets.finewebedu import snapshots, text
from algoray.datasets.ragged import to_lists
from algoray.datasets.source_files import walk
from algoray.runner.errors import UsageError

LENGTH = 1_024
TRAIN_SEQUENCES = 8_749_870
# The declared 10,000 and 100,000, rounded up to whole official batches of 256.
EVALUATED = {"eval_train": 10_240, "validation": 100_096}
JOB_BYTES = 1 << 29
BLOCK_TOKENS = 1 << 21
_HOLDOUT = 0.1

_Read: TypeAlias = Callable[[], Iterator[NDArray[np.uint16]]]


def document_lengths(cache: Cache, split: str) -> NDArray[np.int64]:
    """Return the number of tokens in each of the split's documents."""
    shards = (cache.shard(entry) for entry in cache.entries if entry.split == split)
    return np.concatenate([_lengths(shard) for shard in shards])


def _lengths(shard: pa.Table) -> NDArray[np.int64]:
    chunks = [mapping.read_ahead(chunk.to_numpy()) for chunk in shard["length"].chunks]
    return np.concatenate(chunks, dtype=np.int64)


def _drawn(tokens: NDArray[np.uint16], fraction: float, draw: int = 0) -> bool:
    # By content, so that copies of one page, which the crawls hold, fall on one side.
    digest = hashlib.sha256(tokens.tobytes()).digest()
    return int.from_bytes(digest[8 * draw : 8 * draw + 8]) < fraction * 2**64


def _homes(
    tokens: NDArray[np.uint16], split: str, holdout: float | None, overlap: bool
) -> list[str]:
    """Return the splits that get the document."""
    if not holdout:
        return [split]
    held_out = _drawn(tokens, holdout)
    # The official preparation shuffles anew for each split, so the two draws are independent.
    trained_on = not (_drawn(tokens, holdout, draw=1) if overlap else held_out)
    return ["validation"] * held_out + [split] * trained_on


def _convert(read: _Read, split: str, holdout: float | None, overlap: bool, output: Output) -> None:
    waiting: dict[str, list[NDArray[np.uint16]]] = {}
    count = 0

    def flush() -> None:
        while waiting:
            name, block = waiting.popitem()
            lengths = np.array([len(tokens) for tokens in block], np.int32)
            output.write(name, {"tokens": to_lists(block, np.uint16), "length": lengths})

    for tokens in read():
        for home in _homes(tokens, split, holdout, overlap):
            waiting.setdefault(home, []).append(tokens)
        if (count := count + len(tokens)) >= BLOCK_TOKENS:
            flush()
            count = 0
    flush()


def _review(promises: Mapping[tuple[str, ...], snapshots.Snapshot], cache: Cache) -> list[str]:
    for splits, snapshot in promises.items():
        if (found := sum(map(cache.rows, splits))) != snapshot.documents:
            raise UsageError(
                f"{snapshot.folder} is cut off: it has {found:,} documents, and its metadata "
                f"promises {snapshot.documents:,}. Copy it again."
            )
    sequences = {}
    for split in ("train", "validation"):
        tokens = int(document_lengths(cache, split).sum()) if cache.rows(split) else 0
        sequences[split] = tokens // (LENGTH + 1)
        if not sequences[split]:
            raise UsageError(
                f"The {split} split gets {tokens:,} tokens, and one sequence takes {LENGTH + 1:,}. "
                "Add text, or give a --holdout that leaves enough for both splits."
            )
    departures = []
    # Each official preparation draws its own documents, so its size is only near the declared.
    if abs(sequences["train"] / TRAIN_SEQUENCES - 1) > 0.01:
        departures.append(f"data: {sequences['train']:,} train sequences, not {TRAIN_SEQUENCES:,}")
    if sequences["validation"] < (official := EVALUATED["validation"]):
        departures.append(
            f"data: {sequences['validation']:,} validation sequences, not {official:,}"
        )
    return departures


def _jobs(
    pieces: Sequence[tuple[_Read, str]], holdout: float | None, overlap: bool = False
) -> list[Job]:
    return [
        Job(f"{number:04}", functools.partial(_convert, read, split, holdout, overlap))
        for number, (read, split) in enumerate(pieces)
    ]


def _clean_holdout(options: Mapping[str, Any]) -> float | None:
    """Return the fraction that a clean split holds out, or None for the official split."""
    recipe = options.get("validation_split")
    if recipe == "official" and "holdout" in options:
        raise UsageError("--holdout makes a clean split. Leave out --validation-split official.")
    holdout: float | None = options.get("holdout", _HOLDOUT if recipe == "clean" else None)
    return holdout


def _plan_official(train: Path, request: Request) -> Plan:
    holdout, val = _clean_holdout(request.options), train.with_name("val")
    if "tokenizer" in request.options:
        raise UsageError(f"{train.parent} holds tokens already. Leave --tokenizer out.")
    if not (holdout or (val / snapshots.METADATA).exists()):
        raise UsageError(
            f"{train.parent} has no val/{snapshots.METADATA}. Copy the whole folder, or add "
            "--holdout 0.1 to set a tenth of the training documents aside for validation."
        )
    folders: dict[tuple[str, ...], Path] = {("train",): train, ("validation",): val}
    if holdout:  # `val` overlaps `train`, so it adds nothing.
        folders = {("train", "validation"): train}
    saved = {splits: snapshots.Snapshot.read(folder) for splits, folder in folders.items()}
    pieces: list[tuple[_Read, str]] = [
        (functools.partial(snapshots.documents, path, start, start + JOB_BYTES), splits[0])
        for splits, snapshot in saved.items()
        for path in snapshot.files
        for start in range(0, path.stat().st_size, JOB_BYTES)
    ]
    inputs = [path for snapshot in saved.values() for path in snapshot.files]
    return Plan(
        _jobs(pieces, holdout),
        inputs,
        bytes_needed=sum(path.stat().st_size for path in inputs) // 4,
        departures=[f"data: {holdout:g} of the documents held out for validation"]
        if holdout
        else [],
        details={"shuffled": True},
        review=functools.partial(_review, saved),
    )


def _plan_text(files: Sequence[Path], request: Request) -> Plan:
    sizes = {path: text.group_sizes(path) for path in files}
    given, tokenizer = request.options.get("tokenizer"), request.scratch / "tokenizer.json"
    departures = text.keep_tokenizer(given and Path(given), tokenizer)
    pieces: list[tuple[_Read, str]] = []
    for path, groups in sizes.items():
        jobs = (np.cumsum(groups) - groups) // JOB_BYTES
        cuts = [*np.unique(jobs, return_index=True)[1].tolist(), len(groups)]
        for own in itertools.starmap(range, itertools.pairwise(cuts)):
            pieces.append((functools.partial(text.documents, path, own, tokenizer), "train"))
    if holdout := _clean_holdout(request.options):
        departures.append(
            f"data: {holdout:g} of the raw documents held out for validation; the official "
            "validation set overlaps the training set"
        )
    return Plan(
        _jobs(pieces, holdout or _HOLDOUT, overlap=not holdout),
        files,
        bytes_needed=sum(map(sum, sizes.values())) // 2,
        departures=departures,
        details={"shuffled": False},
        review=functools.partial(_review, {}),
    )


def _plan(request: Request) -> Plan:
    files = list(walk(request.source))
    for path in files:
        if path.name == snapshots.METADATA and path.parent.name == "train":
            return _plan_official(path.parent, request)
    if texts := [path for path in files if path.suffix.lower() == ".parquet"]:
        return _plan_text(texts, request)
    raise UsageError(
        f"{request.source} holds no .parquet files and no train/{snapshots.METADATA}. Give "
        "--source the publisher's files or the official fineweb_edu_10B folder, or leave it out "
        "to download."
    )


_FILES = "https://huggingface.co/datasets/HuggingFaceFW/fineweb-edu/resolve/main/sample/10BT"
CORPUS = Corpus(
    "finewebedu",
    revision=1,
    plan=_plan,
    sizes=Sizes(source_gb=29, cache_gb=20),
    downloads=[Download(f"{_FILES}/{number:03}_00000.parquet") for number in range(14)],
    options=["holdout", "tokenizer", "validation_split"],
    needs={"tokenizers": "finewebedu"},
)
CORPORA = (CORPUS,)
