"""Finding and reading utterances, in the publisher's layout or the officially prepared one."""

import csv
import io
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from algoray.datasets import unpacking
from algoray.datasets.corpus import Request
from algoray.datasets.source_files import walk
from algoray.runner.errors import UsageError
from algoray.runner.options.user_files import decode

RATE_HZ = 16_000
SAMPLES = 320_000
CHARACTERS = 256
# The publisher's subsets that the benchmark uses, in its order, with their utterances.
SUBSETS = {
    "train-clean-100": 28_539,
    "train-clean-360": 104_014,
    "train-other-500": 148_688,
    "dev-clean": 2_703,
    "dev-other": 2_864,
    "test-clean": 2_620,
}
_UNUSED = "test-other"
_TRANSCRIPT = ".trans.txt"


class Utterance(NamedTuple):
    """A recording, with its transcript unless the official preparation has tokenised it."""

    folder: Path
    file: str
    text: str | None = None

    @property
    def path(self) -> Path:
        return self.folder / self.file


Subsets: TypeAlias = dict[str, list[Utterance]]


def _text(path: Path) -> str:
    text = decode(path.read_bytes())
    if "\ufffd" in text:
        line = text.count("\n", 0, text.index("\ufffd")) + 1
        raise UsageError(
            f"{path}, line {line}: it is not UTF-8. Save the file as UTF-8, or get it again."
        )
    return text


def _listed(index: Path) -> Iterator[Utterance]:
    folder = index.with_suffix("")
    # No id holds the separators that spreadsheets put for commas.
    text = _text(index).replace(";", ",").replace("\t", ",")
    rows = csv.reader(io.StringIO(text, newline=""))
    header = [name.strip().lower() for name in next(rows, [])]
    if "id" not in header:
        raise UsageError(
            f"{index}, line 1: it has no column 'id'. Copy the file again from "
            "the officially prepared folder."
        )
    column = header.index("id")
    for row in rows:
        if not "".join(row).strip():
            continue
        name = row[column].strip() if column < len(row) else ""
        utterance = Utterance(folder, f"{name}_audio.npy")
        if not utterance.path.is_file():
            raise UsageError(
                f"{index}, line {rows.line_num}: {utterance.path} is missing. Copy the whole "
                "folder, or remove the line."
            )
        yield utterance


def find_prepared(source: Path) -> tuple[Subsets, list[Path]]:
    """Return the utterances of an officially prepared folder, and the files that list them."""

    def is_index(path: Path) -> bool:
        return path.suffix.lower() == ".csv" and path.stem.lower() in SUBSETS

    first = next(filter(is_index, walk(source, 2)), None)
    indexes = list(filter(is_index, walk(first.parent, 0))) if first else []
    return {index.stem.lower(): list(_listed(index)) for index in indexes}, indexes


def _transcribed(transcript: Path) -> Iterator[Utterance]:
    folder = transcript.parent
    files = {path.name.lower(): path.name for path in walk(folder, 0)}
    for number, line in enumerate(_text(transcript).splitlines(), 1):
        if not (fields := line.split(maxsplit=1)):
            continue
        if len(fields) == 1:
            raise UsageError(
                f"{transcript}, line {number}: it is not an utterance's id, a space and its "
                "text. Mend or remove the line."
            )
        if (file := files.pop(f"{fields[0].lower()}.flac", None)) is None:
            raise UsageError(
                f"{transcript}, line {number}: {fields[0]}.flac is missing from its folder, or "
                "listed twice. Unpack the archive again, or remove the line."
            )
        yield Utterance(folder, file, fields[1].strip())


def _transcripts(folders: Iterable[Path]) -> dict[str, dict[str, Path]]:
    """Return each subset's transcripts by name; a subset is the folder above the speaker's."""
    found: dict[str, dict[str, Path]] = defaultdict(dict)
    for path in itertools.chain.from_iterable(walk(folder, 6) for folder in folders):
        if path.name.lower().endswith(_TRANSCRIPT):
            found[path.absolute().parent.parent.parent.name.lower()].setdefault(path.name, path)
    return dict(found)


def _is_wanted(name: str) -> bool:
    return name.lower().endswith((".flac", _TRANSCRIPT)) and not name.startswith(".")


def find_published(request: Request) -> tuple[Subsets, list[Path]]:
    """Return the utterances of the publisher's archives or folders, and their transcripts."""
    source = request.source
    found = _transcripts([source])
    archives = [
        path
        for path in filter(unpacking.is_archive, walk(source, 2))
        if path == source
        or (
            (name := path.name.lower().partition(".")[0]).startswith(tuple(SUBSETS))
            # An archive that was unpacked beside itself need not be unpacked again.
            and not any(name.startswith(subset) for subset in found.keys() & SUBSETS)
        )
    ]
    found |= _transcripts(unpacking.unpack_all(archives, request, _is_wanted, levels=3))
    # Other folders only stand in: the publisher has more than the benchmark uses.
    names = sorted(found.keys() & SUBSETS or found.keys() - {_UNUSED} or found)
    files = {name: [found[name][key] for key in sorted(found[name])] for name in names}
    subsets = {name: [u for path in files[name] for u in _transcribed(path)] for name in names}
    return subsets, [path for name in names for path in files[name]]


def _integers(path: Path, low: int, high: int, what: str) -> NDArray[Any]:
    try:
        values: NDArray[Any] = np.load(path)
    except (OSError, ValueError, EOFError) as error:
        raise UsageError(f"{path} is missing or damaged ({error}). Copy it again.") from None
    whole = values.ndim == 1 and values.size and values.dtype.kind in "iu"
    if not (whole and low <= values.min() and values.max() <= high):
        raise UsageError(
            f"{path} is not a list of {what} from {low:,} to {high:,}. Copy it again from the "
            "officially prepared folder, together with that folder's tokenizer."
        )
    return values


def stored_tokens(utterance: Utterance, pieces: int) -> list[int]:
    """Return the ids that the official preparation stored beside the recording."""
    path = utterance.folder / f"{utterance.file.removesuffix('_audio.npy')}_targets.npy"
    return list(_integers(path, 0, pieces - 1, "token ids").tolist())


def audio(utterance: Utterance) -> NDArray[np.int16] | None:
    """Return the samples, or None if there are too many."""
    import soundfile

    path = utterance.path
    if utterance.text is None:
        stored = _integers(path, -(2**15), 2**15 - 1, "16-bit samples")
        return stored.astype(np.int16) if len(stored) <= SAMPLES else None
    try:
        with soundfile.SoundFile(path) as file:
            if (file.samplerate, file.channels) != (RATE_HZ, 1):
                raise UsageError(
                    f"{path} has {file.channels} channel(s) at {file.samplerate:,} Hz, not one "
                    f"at {RATE_HZ:,} Hz. Convert it, or remove its line from the transcript."
                )
            if file.frames > SAMPLES:
                return None
            samples: NDArray[np.int16] = file.read(dtype="int16")
            if not 0 < len(samples) == file.frames:
                raise soundfile.SoundFileError(f"{len(samples):,} of {file.frames:,} samples")
    except soundfile.SoundFileError as error:
        raise UsageError(f"{path} is cut off or no FLAC file ({error}). Get it again.") from None
    return samples
