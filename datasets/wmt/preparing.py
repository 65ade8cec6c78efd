"""Preparing WMT from the publisher's files, or from the folder that TFDS prepared."""

import array
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from algoray.datasets import subwords, tfds, unpacking
from algoray.datasets.cache import Cache
from algoray.datasets.corpus import Corpus, Job, Output, Plan, Request
from algoray.datasets.disk import Sizes
from algoray.datasets.download import Download
from algoray.datasets.ragged import to_lists
from algoray.datasets.source_files import walk
from algoray.datasets.wmt import reading_order, texts
from algoray.runner.errors import UsageError

VOCABULARY = 32_000
LENGTH = 256
OFFICIAL_PAIRS = {"train": 5_906_184, "validation": 3_000, "test": 3_003}
OFFICIAL_TOKENIZER = "wmt_sentencepiece_model"
JOB_LINES = 100_000
_BLOCK_PAIRS = 4_000
# Pairs that are looked at for the tokenizer's sample, which ends after about 35,000.
_SAMPLE_PLACES = 100_000
_ARCHIVES = {
    "http://www.statmt.org/wmt13/training-parallel-europarl-v7.tgz": (
        "0224c7c710c8a063dfd893b0cc0830202d61f4c75c17eb8e31836103d27d96e7"
    ),
    "http://www.statmt.org/wmt13/training-parallel-commoncrawl.tgz": (
        "c7a74e2ea01ac6c920123108627e35278d4ccb5701e15428ffa34de86fa3a9e5"
    ),
    "http://data.statmt.org/wmt17/translation-task/training-parallel-nc-v12.tgz": (
        "2b45f30ef1d550d302fd17dd3a5cbe19134ccc4c2cf50c2dae534aee600101a2"
    ),
    "http://data.statmt.org/wmt18/translation-task/rapid2016.tgz": (
        "41557dd5d8f0ed3a6d98bce3b798b1a9d3b68361eb99d902329ddbb943a6b55a"
    ),
    "http://data.statmt.org/wmt19/translation-task/dev.tgz": (
        "7a7deccf82ebb05ba508dba5eb21356492224e8f630ec4f992132b029b4b25e7"
    ),
}

# Yields pairs: the place in the reading order, the German and the English.
_Reader = Callable[[], Iterator[tuple[int, str, str]]]


@dataclass
class _Found:
    """What a source holds, in either form."""

    readers: dict[str, list[_Reader]] = field(default_factory=dict)
    pairs: dict[str, int] = field(default_factory=dict)
    inputs: list[Path] = field(default_factory=list)


def _read_shard(shard: tfds.Shard, number: int, shards: int) -> Iterator[tuple[int, str, str]]:
    for record, example in enumerate(tfds.examples(shard)):
        try:
            german, english = example["de"][0].decode(), example["en"][0].decode()
        except (KeyError, IndexError, UnicodeDecodeError):
            raise UsageError(
                f"{shard.path}, record {record + 1}: it is no pair of German and English UTF-8 "
                "sentences. Give the folder of the de-en configuration."
            ) from None
        yield reading_order.place(number, record, shards), german, english


def _tfds_folder(source: Path, name: str) -> Path | None:
    # A TFDS folder may hold other language pairs beside ours.
    ours = [path for path in source.glob(f"{name}/de-en") if path.is_dir()]
    return tfds.find_folder(ours[0] if ours else source, name)


def _find_tfds(source: Path, training: Path, holdout: float) -> _Found:
    folders = {"train": training}
    if evaluation := _tfds_folder(source, "wmt14_translate"):
        folders |= {"test": evaluation} | ({} if holdout else {"validation": evaluation})
    found = _Found()
    for split, folder in folders.items():
        shards = tfds.shards(folder, split)
        found.readers[split] = [
            functools.partial(_read_shard, shard, number, len(shards))
            for number, shard in enumerate(shards)
        ]
        found.pairs[split] = sum(shard.records for shard in shards)
        found.inputs += [shard.path for shard in shards]
    return found


def _read_lines(
    text: texts.Parallel, start: texts.Mark, lines: int, places: Path, before: int
) -> Iterator[tuple[int, str, str]]:
    whole = (pair for pair in itertools.islice(text.read(start), lines) if pair[1] and pair[2])
    ahead = np.load(places, mmap_mode="r")[before : before + lines].tolist()
    for place, (_, german, english) in zip(ahead, whole, strict=False):
        yield place, german, english


def _find_texts(request: Request, holdout: float) -> _Found:
    splits = texts.find(request)
    if holdout:
        pool = next((split for split in splits if splits[split]), "train")
        splits = {"train": splits[pool], "test": splits["test"] if pool != "test" else []}
    found = _Found()
    for split, parallels in splits.items():
        places, hashes = request.scratch / f"{split}-places.npy", array.array("Q")
        readers = found.readers[split] = []
        for text in parallels:
            corpus = texts.TRAINING.get(text.stem, text.stem)
            for mark, german, english in text.read():
                if mark.line % JOB_LINES == 0:
                    where = text, mark, JOB_LINES, places, len(hashes)
                    readers.append(functools.partial(_read_lines, *where))
                if german and english:
                    hashes.append(reading_order.pair_hash(corpus, mark.line))
            found.inputs += [text.german, text.english]
        pairs = found.pairs[split] = len(hashes)
        ordered = reading_order.places(np.asarray(hashes)) if split == "train" else np.arange(pairs)
        np.save(places, ordered)
    return found


def _train_tokenizer(found: _Found, holdout: float, scratch: Path) -> Path:
    path = scratch / f"{unpacking.stamp(found.inputs)}.model"
    if not path.exists():
        everything = itertools.chain.from_iterable(read() for read in found.readers["train"])
        first = sorted(pair for pair in everything if pair[0] < _SAMPLE_PLACES)
        held = reading_order.held_out(np.array([pair[0] for pair in first]), holdout)
        lines = subwords.sample(pair[1:] for pair in itertools.compress(first, ~held))
        subwords.train(list(lines), VOCABULARY, path)
    return path


def _convert(read: _Reader, split: str, model: Path, holdout: float, output: Output) -> None:
    tokenizer, pairs = subwords.Tokenizer(model), read()
    while block := list(itertools.islice(pairs, _BLOCK_PAIRS)):
        numbers, german, english = zip(*block, strict=True)
        places = np.array(numbers, np.int64)
        sides = {"inputs": tokenizer.encode(german), "targets": tokenizer.encode(english)}
        fits = np.max([list(map(len, side)) for side in sides.values()], 0) <= LENGTH
        held = reading_order.held_out(places, holdout if split == "train" else 0)
        for name, chosen in ((split, fits & ~held), ("validation", fits & held)):
            if chosen.any():
                columns: dict[str, Any] = {"place": places[chosen]}
                for key, side in sides.items():
                    columns |= side_columns(key, list(itertools.compress(side, chosen)))
                if name != "train":
                    columns["reference"] = list(itertools.compress(english, chosen))
                output.write(name, columns)


def side_columns(key: str, sentences: Sequence[list[int]]) -> dict[str, Any]:
    """Return the stored form of one language's token ids."""
    known = [len(ids) - ids.count(subwords.UNKNOWN) for ids in sentences]
    return {key: to_lists(sentences, np.uint16), f"{key}_known": np.array(known, np.int16)}


def _review(cache: Cache) -> list[str]:
    for split in ("train", "validation"):
        if not cache.rows(split):
            raise UsageError(
                f"These files give no {split} pair of at most {LENGTH} tokens a side. Add "
                "sentences, one a line, or give a --holdout that leaves some for both splits."
            )
    return []


def _require_splits(source: Path, pairs: Mapping[str, int], holdout: float) -> None:
    if not any(pairs.values()):
        raise UsageError(
            f"{source} holds no German and English text. Give --source a folder with the "
            "publisher's archives, with files <name>.de and <name>.en, or with wmt17_translate; "
            "or leave it out to download."
        )
    for split in ("train",) if holdout else ("train", "validation"):
        if not pairs.get(split):
            what = "training text" if split == "train" else "newstest2013 (wmt14_translate)"
            raise UsageError(
                f"{source} has no {what}. Add it, or add --holdout 0.1 to set a tenth of these "
                "pairs aside for validation."
            )


def _plan(request: Request) -> Plan:
    source, holdout = request.source, request.options.get("holdout", 0.0)
    own = next((p for p in walk(source, 2) if p.name.lower() == OFFICIAL_TOKENIZER), None)
    model, departures = own, []
    if named := request.options.get("tokenizer"):
        model = subwords.given(Path(named), OFFICIAL_TOKENIZER)
        subwords.review(model, VOCABULARY)
        if own and own.read_bytes() != model.read_bytes():
            departures.append("data: a tokenizer other than the prepared folder's")
    training = _tfds_folder(source, "wmt17_translate")
    if training and not model:
        raise UsageError(
            f"{source} has wmt17_translate but no {OFFICIAL_TOKENIZER}. Copy that file there "
            "from the officially prepared folder, or give its path as --tokenizer."
        )
    found = _find_tfds(source, training, holdout) if training else _find_texts(request, holdout)
    _require_splits(source, found.pairs, holdout)
    if not model:
        model = _train_tokenizer(found, holdout, request.scratch)
        departures.append("data: a tokenizer trained here, not an officially prepared one")
    departures += subwords.review(model, VOCABULARY)
    if holdout:
        departures.append(f"data: {holdout:g} of the pairs held out for validation")
    departures += [
        f"data: {found.pairs.get(split, 0):,} {split} pairs, not {official:,}"
        for split, official in OFFICIAL_PAIRS.items()
        if found.pairs.get(split) != official and not (holdout and split == "validation")
    ]
    jobs = [
        Job(f"{split}{number:04}", functools.partial(_convert, read, split, model, holdout))
        for split, readers in found.readers.items()
        for number, read in enumerate(readers)
    ]
    return Plan(
        [*jobs, subwords.copying(model)],
        inputs=[*found.inputs, model],
        bytes_needed=160 * sum(found.pairs.values()),
        departures=departures,
        review=_review,
    )


CORPUS = Corpus(
    "wmt",
    revision=1,
    plan=_plan,
    sizes=Sizes(source_gb=1.9, cache_gb=1, unpacked_gb=2),
    downloads=[Download(url, f"sha256:{digest}") for url, digest in _ARCHIVES.items()],
    options=["holdout", "tokenizer"],
    needs={"sentencepiece": "wmt"},
)
CORPORA = (CORPUS,)
