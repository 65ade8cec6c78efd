"""Finding and reading the publisher's parallel text files."""

import codecs
import functools
import itertools
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from algoray.datasets import unpacking
from algoray.datasets.corpus import Request
from algoray.datasets.source_files import walk
from algoray.runner.errors import UsageError

# Each training corpus by its files' stem, with the name under which TFDS hashes its pairs.
TRAINING = {
    "europarl-v7.de-en": "europarl_v7",
    "commoncrawl.de-en": "commoncrawl",
    "news-commentary-v12.de-en": "newscommentary_v12",
    "rapid2016.de-en": "rapid_2016",
}
VALIDATION, TEST = "newstest2013", "newstest2014"
# Each of the publisher's archives, with a stem that shows it has been unpacked already.
_ARCHIVES = {
    "training-parallel-europarl-v7": "europarl-v7.de-en",
    "training-parallel-commoncrawl": "commoncrawl.de-en",
    "training-parallel-nc-v12": "news-commentary-v12.de-en",
    "rapid2016": "rapid2016.de-en",
    "dev": VALIDATION,
}
LINE_LIMIT_BYTES = 1 << 20
_TEXT = re.compile(r"([^.].*)\.(de|en)(?:\.txt)?")
_OTHER_LANGUAGES = re.compile(r".*\.(?!de-en)[a-z]{2}-[a-z]{2}")
_SGML = re.compile(rf"{TEST}-deen-(?:src\.(de)|ref\.(en))\.sgm")
_SEGMENT = re.compile(rb'<seg id="\d+">(.*)</seg>')


class Mark(NamedTuple):
    """A place in a pair of files: the lines before it, and each file's bytes before it."""

    line: int = 0
    german: int = 0
    english: int = 0


@dataclass(frozen=True)
class Parallel:
    """Two files whose lines translate each other."""

    stem: str
    german: Path
    english: Path

    def read(self, start: Mark | None = None) -> Iterator[tuple[Mark, str, str]]:
        """Yield each pair of lines with its place; either may be empty."""
        mark = start or Mark()
        with self.german.open("rb") as first, self.english.open("rb") as second:
            sides = _lines(first, mark.german, mark.line), _lines(second, mark.english, mark.line)
            for german, english in itertools.zip_longest(*sides):
                if german is None or english is None:
                    if not (german or english)[0].strip():
                        continue  # Editors leave empty lines at the end.
                    short, long = (first, second) if german is None else (second, first)
                    raise UsageError(
                        f"{short.name} ends after line {mark.line:,}, but {long.name} goes on, "
                        "so their lines do not pair up. Get both files again; a carriage return "
                        "alone ends no line."
                    )
                yield mark, german[0], english[0]
                mark = Mark(mark.line + 1, german[1], english[1])


def _lines(file: BinaryIO, offset: int, before: int) -> Iterator[tuple[str, int]]:
    """Yield each line's text, and the offset at which the next begins."""
    # The publisher's sentences hold carriage returns, so only a Windows file's are line ends.
    windows = file.readline(LINE_LIMIT_BYTES).endswith(b"\r\n")
    file.seek(offset)
    read = functools.partial(file.readline, LINE_LIMIT_BYTES)
    for number, raw in enumerate(iter(read, b""), before + 1):
        offset += len(raw)
        if len(raw) == LINE_LIMIT_BYTES:
            raise UsageError(
                f"{file.name}, line {number}: it has {LINE_LIMIT_BYTES:,} bytes or more. Save "
                "the file with one sentence a line."
            )
        try:
            text = raw.decode("utf-8-sig" if number == 1 else "utf-8").removesuffix("\n")
        except UnicodeDecodeError as error:
            raise UsageError(
                f"{file.name}, line {number}: it is not UTF-8 ({error.reason}). Save the file "
                "as UTF-8, or get it again."
            ) from None
        yield text.removesuffix("\r") if windows else text, offset


def _side(name: str) -> tuple[str, str] | None:
    """Return the stem and the language of a file that may be wanted."""
    if match := _SGML.fullmatch(name.lower()):
        return TEST, match[1] or match[2]
    match = _TEXT.fullmatch(name.lower())
    return (match[1], match[2]) if match and not _OTHER_LANGUAGES.fullmatch(match[1]) else None


def _by_stem(files: Iterable[Path]) -> dict[str, dict[str, Path]]:
    found: dict[str, dict[str, Path]] = {}
    # The benchmark reads the SGML, where there is a text file of the same set too.
    for path in sorted(files, key=lambda path: path.suffix.lower() != ".sgm"):
        if side := _side(path.name):
            found.setdefault(side[0], {}).setdefault(side[1], path)
    return found


def _plain(path: Path, scratch: Path) -> Path:
    """Return a file with one sentence a line; the SGML is no XML, and its entities stay."""
    if path.suffix.lower() != ".sgm":
        return path
    plain = scratch / f"{unpacking.stamp([path])}-{path.name}.segments"
    lines = path.read_bytes().removeprefix(codecs.BOM_UTF8).split(b"\n")
    text = b"".join(match[1] + b"\n" for line in lines if (match := _SEGMENT.match(line)))
    if not plain.exists() or plain.read_bytes() != text:
        plain.write_bytes(text)
    return plain


def find(request: Request) -> dict[str, list[Parallel]]:
    """Return each split's texts, unpacking the archives that have not been."""
    source, scratch = request.source, request.scratch
    files = list(walk(source))
    loose = {stem for stem, sides in _by_stem(files).items() if len(sides) == 2}
    archives = [
        path
        for path in filter(unpacking.is_archive, files)
        if path == source
        or (stem := _ARCHIVES.get(path.name.lower().partition(".")[0])) not in {None, *loose}
        or (stem == VALIDATION and TEST not in loose)
    ]
    for folder in unpacking.unpack_all(archives, request, _side):
        files += walk(folder)
    found = _by_stem(files)
    # Other texts only stand in: the publisher's folders hold many that must not be trained on.
    train = [stem for stem in TRAINING if stem in found] or sorted(
        stem for stem, sides in found.items() if "de" in sides and stem not in (VALIDATION, TEST)
    )

    def texts(stems: Iterable[str]) -> Iterator[Parallel]:
        for stem in filter(found.__contains__, stems):
            sides = found[stem]
            for lacking in {"de", "en"} - set(sides):
                raise UsageError(
                    f"{next(iter(sides.values()))} has no translation beside it. Add "
                    f"{stem}.{lacking}, or move the file away."
                )
            yield Parallel(stem, _plain(sides["de"], scratch), _plain(sides["en"], scratch))

    stems = {"train": train, "validation": [VALIDATION], "test": [TEST]}
    return {split: list(texts(names)) for split, names in stems.items()}
