"""Preparing LibriSpeech from the publisher's files, or from the officially prepared folder."""

import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from algoray.datasets import order, subwords, unpacking
from algoray.datasets.cache import Cache
from algoray.datasets.corpus import Corpus, Job, Output, Plan, Request
from algoray.datasets.disk import Sizes
from algoray.datasets.download import Download
from algoray.datasets.librispeech import utterances
from algoray.datasets.librispeech.utterances import CHARACTERS, SUBSETS, Subsets, Utterance
from algoray.datasets.ragged import to_lists
from algoray.datasets.source_files import walk
from algoray.runner.errors import UsageError

CLASSES = 1_024
TOKENS = 256
OFFICIAL_UTTERANCES = {"train": 263_840, "validation": 5_348, "test": 2_472}
OFFICIAL_TOKENIZER = "spm_model.vocab"
JOB_UTTERANCES = 1_024
_BLOCK_UTTERANCES = 64
_MEAN_BYTES = 390_000
_TOKENIZER_SUBSET = "train-clean-100"
_SHA256 = {
    "train-clean-100": "d4ddd1d5a6ab303066f14971d768ee43278a5f2a0aa43dc716b0e64ecbbbf6e2",
    "train-clean-360": "146a56496217e96c14334a160df97fffedd6e0a04e66b9c5af0d40be3c792ecf",
    "train-other-500": "ddb22f27f96ec163645d53215559df6aa36515f26e01dd70798188350adcb6d2",
    "dev-clean": "76f87d090650617fca0cac8f88b9416e0ebf80350acb97b343a85fa903728ab3",
    "dev-other": "12661c48e8c3fe1de2c1caa4c3e135193bfb1811584f11f569dd12645aa84365",
    "test-clean": "39fde525e59672dc6d1551919b1478f724438a95aa55f874b576be21967e6c23",
}


def _convert(listed: Sequence[Utterance], split: str, model: Path, output: Output) -> None:
    tokenizer = subwords.Tokenizer(model)
    for start in range(0, len(listed), _BLOCK_UTTERANCES):
        recordings, transcripts = [], []
        for utterance in listed[start : start + _BLOCK_UTTERANCES]:
            if utterance.text is None:
                ids = utterances.stored_tokens(utterance, tokenizer.pieces)
            elif len(utterance.text) <= CHARACTERS:
                [ids] = tokenizer.encode([utterance.text])
            else:
                continue
            if len(ids) <= TOKENS and (samples := utterances.audio(utterance)) is not None:
                recordings.append(samples)
                transcripts.append(ids)
        if recordings:
            audio, tokens = to_lists(recordings, np.int16), to_lists(transcripts, np.int16)
            output.write(split, {"audio": audio, "tokens": tokens})


def _split(subsets: Subsets, holdout: float | None, source: Path) -> dict[str, list[Utterance]]:
    splits: dict[str, list[Utterance]] = {split: [] for split in OFFICIAL_UTTERANCES}
    for name in [name for name in SUBSETS if name in subsets] or subsets:
        split = {"dev": "validation", "test": "test"}.get(name.partition("-")[0], "train")
        splits[split] += subsets[name]
    if not any(splits.values()):
        raise UsageError(
            f"{source} holds no LibriSpeech utterances. Give --source the publisher's archives, "
            "the folder LibriSpeech that they unpack to, or the officially prepared folder with "
            "train-clean-100.csv; or leave it out to download."
        )
    if holdout:
        pool = splits.pop(next(split for split in splits if splits[split]))
        count = min(max(round(holdout * len(pool)), 1), len(pool) - 1)
        held = np.isin(np.arange(len(pool)), order.subset(0, count, len(pool)))
        splits["train"] = list(itertools.compress(pool, ~held))
        splits["validation"] = list(itertools.compress(pool, held))
    elif not (splits["train"] and splits["validation"]):
        lacking = "dev-clean or dev-other" if splits["train"] else "training subset"
        raise UsageError(
            f"{source} has no {lacking}. Add it, or add --holdout 0.1 to set a tenth of these "
            "utterances aside for validation."
        )
    return splits


def _tokenizer(request: Request, indexes: Sequence[Path]) -> Path | None:
    """Return the user's or the official folder's tokenizer; that folder must have one."""
    files = walk(indexes[0].parent, 0) if indexes else walk(request.source, 1)
    own = next((path for path in files if path.name.lower() == OFFICIAL_TOKENIZER), None)
    named = request.options.get("tokenizer")
    model = subwords.given(Path(named), OFFICIAL_TOKENIZER) if named else own
    if model:
        subwords.review(model, CLASSES)
    if indexes and not model:
        raise UsageError(
            f"{indexes[0].parent} has no {OFFICIAL_TOKENIZER}, without which its token ids are no "
            "words and there is no error rate. Copy that file there, or give it as --tokenizer."
        )
    if indexes and own and model and own.read_bytes() != model.read_bytes():
        raise UsageError(
            f"--tokenizer {model} differs from {own}, which made this folder's token ids. Leave "
            "--tokenizer out, or prepare from the publisher's files."
        )
    return model


def _train_tokenizer(subsets: Subsets, train: Sequence[Utterance], path: Path) -> Path:
    if not path.exists():
        official = set(subsets.get(_TOKENIZER_SUBSET, ()))
        chosen = [utterance for utterance in train if utterance in official] or train
        subwords.train(list(subwords.sample([u.text or ""] for u in chosen)), CLASSES, path)
    return path


def _review(cache: Cache) -> list[str]:
    for split in ("train", "validation"):
        if not cache.rows(split):
            raise UsageError(
                f"These files give no {split} utterance of at most 20 seconds and {CHARACTERS} "
                "characters. Add some, or give a --holdout that leaves some for both splits."
            )
    # The official sizes were never checked against the official folder.
    return [
        f"data: {cache.rows(split):,} {split} utterances, not {official:,}"
        for split, official in OFFICIAL_UTTERANCES.items()
        if not math.isclose(cache.rows(split), official, rel_tol=0.001)
    ]


def _plan(request: Request) -> Plan:
    holdout = request.options.get("holdout")
    subsets, inputs = utterances.find_prepared(request.source)
    model = _tokenizer(request, inputs)
    departures = [f"data: {holdout:g} of the utterances held out for validation"] if holdout else []
    if not inputs:
        subsets, inputs = utterances.find_published(request)
        departures += [
            f"data: {len(listed):,} utterances in {name}, not {SUBSETS[name]:,}"
            for name, listed in subsets.items()
            if len(listed) != SUBSETS.get(name, len(listed))
        ]
    splits = _split(subsets, holdout, request.source)
    if not splits["train"]:
        raise UsageError("--holdout needs at least two utterances, and there is one. Add more.")
    trained = request.scratch / f"{unpacking.stamp(inputs)}.model"
    model = model or _train_tokenizer(subsets, splits["train"], trained)
    jobs = [
        Job(
            f"{split}{start // JOB_UTTERANCES:04}",
            functools.partial(_convert, listed[start : start + JOB_UTTERANCES], split, model),
        )
        for split, listed in splits.items()
        for start in range(0, len(listed), JOB_UTTERANCES)
    ]
    return Plan(
        [*jobs, subwords.copying(model)],
        inputs=[*inputs, model],
        bytes_needed=_MEAN_BYTES * sum(map(len, splits.values())),
        departures=departures + subwords.review(model, CLASSES),
        review=_review,
    )


CORPUS = Corpus(
    "librispeech",
    revision=1,
    plan=_plan,
    sizes=Sizes(source_gb=61, cache_gb=105, unpacked_gb=60),
    downloads=[
        Download(f"http://www.openslr.org/resources/12/{subset}.tar.gz", f"sha256:{digest}")
        for subset, digest in _SHA256.items()
    ],
    options=["holdout", "tokenizer"],
    needs={"soundfile": "librispeech", "sentencepiece": "librispeech"},
)
CORPORA = (CORPUS,)
