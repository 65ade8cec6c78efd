"""The SentencePiece tokenizers of the translation and speech workloads."""

import functools
import io
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

from algoray.datasets.corpus import Job, Output
from algoray.datasets.source_files import walk
from algoray.runner.errors import UsageError

# The unknown piece is also the padding, and CTC's blank.
UNKNOWN, EOS = 0, 2
FIRST_PIECE = 3
# The tokenizer's name in a cache.
ASSET = "tokenizer.model"
# The official tokenizers are trained on this many bytes of text.
SAMPLE_BYTES = 10**7
_LIMIT_BYTES = 1 << 26


class Speller(Protocol):
    """What a metric needs of a tokenizer."""

    def decode(self, ids: Sequence[int]) -> str: ...


class NumberedWords:
    """Stands for the tokenizer of generated data: each id is a word.

    >>> NumberedWords().decode([7, 12, EOS])
    'w7 w12'
    """

    def decode(self, ids: Sequence[int]) -> str:
        return " ".join(f"w{piece}" for piece in ids if not UNKNOWN < piece < FIRST_PIECE)


class Tokenizer:
    """A SentencePiece model with the benchmark's special ids."""

    def __init__(self, path: Path) -> None:
        import sentencepiece

        self._model: Any = sentencepiece.SentencePieceProcessor()
        try:
            with path.open("rb") as file:
                self._model.load_from_serialized_proto(file.read(_LIMIT_BYTES))
        except (OSError, RuntimeError):
            raise UsageError(
                f"{path} cannot be read as a SentencePiece model. Give the binary model, not "
                "the list of pieces that is saved beside it, or copy the file again."
            ) from None
        self.pieces: int = self._model.get_piece_size()
        if (found := (self._model.unk_id(), self._model.eos_id())) != (UNKNOWN, EOS):
            raise UsageError(
                f"The tokenizer {path} has the ids {found} for unknown pieces and the end, not "
                f"{UNKNOWN, EOS}. Give one that was trained with SentencePiece's defaults."
            )

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        """Return each text's ids, ending in EOS."""
        encoded: list[list[int]] = self._model.encode(list(texts), add_eos=True, num_threads=1)
        return encoded

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text; a model may emit ids that a small tokenizer lacks."""
        return str(self._model.decode([i if i < self.pieces else UNKNOWN for i in ids]))


def given(path: Path, official_name: str) -> Path:
    """Return the model that `--tokenizer` names, as a file or as the folder that holds it."""
    if path.is_file():
        return path
    files = list(walk(path, depth=0)) if path.is_dir() else []
    models = [file for file in files if file.name.lower() == official_name] or [
        file for file in files if file.suffix.lower() == ".model"
    ]
    if len(models) != 1:
        raise UsageError(
            f"--tokenizer {path} is neither a file nor a folder with one SentencePiece model. "
            f"Give the path of the model, such as the official folder's {official_name}."
        )
    return models[0]


def review(path: Path, classes: int) -> list[str]:
    """Return the tokenizer's departures, or refuse one whose ids the model cannot take."""
    if (pieces := Tokenizer(path).pieces) > classes:
        raise UsageError(
            f"The tokenizer {path} has {pieces:,} pieces, and the model only {classes:,}. Give "
            "--tokenizer the one of this data set."
        )
    return [f"data: a tokenizer of {pieces:,} pieces, not {classes:,}"] * (pieces != classes)


def sample(groups: Iterable[Sequence[str]]) -> Iterator[str]:
    """Yield the lines that a tokenizer learns from: whole groups, until the limit is reached."""
    size = 0
    for group in groups:
        if size >= SAMPLE_BYTES:
            return
        size += sum(len(line.encode()) + 1 for line in group)
        yield from group


def train(lines: Sequence[str], pieces: int, path: Path) -> None:
    """Write a tokenizer by the official recipe; little text gives fewer pieces."""
    import sentencepiece

    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type="unigram",
            vocab_size=pieces,
            character_coverage=1.0,
            hard_vocab_limit=False,
            minloglevel=2,
        )
    except RuntimeError as error:
        raise UsageError(
            f"No tokenizer could be trained on these {len(lines):,} lines ({error}). Add text, "
            "or give a model as --tokenizer."
        ) from None
    draft = path.with_name(f"{path.name}.part")
    draft.write_bytes(model.getvalue())
    draft.replace(path)


def _copy(path: Path, output: Output) -> None:
    shutil.copyfile(path, output.asset(ASSET))


def copying(path: Path) -> Job:
    """Return the job that puts the tokenizer into the cache."""
    return Job("tokenizer", functools.partial(_copy, path))
