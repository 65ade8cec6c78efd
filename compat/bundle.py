"""A submission's files as they were when the command began, to be sent to every worker."""

import ast
import hashlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from algoray.compat import siblings
from algoray.runner.errors import UsageError

ENTRY = "submission.py"
LIMIT_BYTES = 256 << 20
# The rest of a submission's own folder travels too, as far as this allows.
SPARE_BYTES = 32 << 20
# Read by us, or written by a run; naming one in a comment must not make it part of the code.
_NOT_DATA = ("requirements.txt", "hparams.json", "result.json", "tuning_search_space.json")


@dataclass(frozen=True)
class Bundle:
    entry: Path
    # The code that the entry imports, itself included.
    code: Mapping[Path, bytes]
    # Files beside it that the code names.
    data: Mapping[Path, bytes]
    spare: Mapping[Path, bytes]

    @property
    def name(self) -> str:
        return self.entry.parent.name if self.entry.name.lower() == ENTRY else self.entry.stem

    @property
    def sha256(self) -> str:
        """The hash of the code and its data, wherever they lie; for one file, that file's."""
        digest = hashlib.sha256(self.code[self.entry])
        for path, content in sorted({**self.code, **self.data}.items()):
            if path != self.entry:
                digest.update(os.path.relpath(path, self.entry.parent).encode())
                digest.update(hashlib.sha256(content).digest())
        return digest.hexdigest()

    def trees(self) -> dict[Path, ast.Module]:
        return {path: parse(path, source) for path, source in self.code.items()}

    def lay_out(self, scratch: Path) -> Path:
        """Return the entry's path here: its own if the files are unchanged, else in a copy."""
        try:
            if all(path.read_bytes() == held for path, held in {**self.code, **self.data}.items()):
                return self.entry
        except OSError:
            pass
        for path, content in {**self.spare, **self.data, **self.code}.items():
            copy = scratch / path.relative_to(path.anchor)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(content)
        return scratch / self.entry.relative_to(self.entry.anchor)


def parse(path: Path, source: bytes) -> ast.Module:
    try:
        compile(source, path, "exec", dont_inherit=True)  # Finds more than parsing does.
        return ast.parse(source, path)
    except SyntaxError as error:
        where = f"line {error.lineno}: {error.msg}" if error.lineno else error.msg
        shown = f"\n    {error.text.strip()}" if error.text else ""
        hint = " Save it as UTF-8." if b"\0" in source else ""
        raise UsageError(
            f"{path} has a syntax error (SyntaxError), {where}.{hint}{shown}"
        ) from None
    except ValueError as error:
        raise UsageError(f"{path} is not Python source: {error}. Save it as UTF-8.") from None


def gather(given: Path) -> Bundle:
    """Return the bundle of a submission's file or folder."""
    entry = _entry(Path(os.path.abspath(given.expanduser())))  # noqa: PTH100 (a link keeps its name)
    around = siblings.Siblings(entry)
    code: dict[Path, bytes] = {}
    data: dict[Path, bytes] = {}
    waiting = [entry]
    while waiting:
        if (path := waiting.pop()) in code:
            continue
        code[path] = _read(path, LIMIT_BYTES)
        tree = parse(path, code[path])
        waiting += _imported(tree, path, around)
        for named in _named_files(tree, path):
            data[named] = _read(named, LIMIT_BYTES - sum(map(len, data.values())))
    return Bundle(entry, code, data, dict(_spare_files(entry)))


def _entry(path: Path) -> Path:
    if path.is_dir():
        named = [file for file in path.iterdir() if file.name.lower() == ENTRY]
        if not named:
            raise UsageError(
                f"The folder {path} has no {ENTRY}. Give --submission the file itself."
            )
        return named[0]
    return path


def _read(path: Path, room: int) -> bytes:
    try:
        if path.stat().st_size > room:
            raise UsageError(
                f"With {path}, the submission is over the limit of {LIMIT_BYTES >> 20} MiB. "
                "Keep large files on shared storage, outside its folder."
            )
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _imported(tree: ast.Module, path: Path, around: siblings.Siblings) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found = [around.find(path, alias.name, (), 0) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            members = [alias.name for alias in node.names]
            found = [home := around.find(path, node.module or "", members, node.level)]
            if home and home.is_dir():
                found += [siblings.at(home, [member]) for member in members]
        else:
            continue
        for target in filter(None, found):
            packages = [p for p in target.parents if around.folder in p.parents]
            files = [target, *(folder / "__init__.py" for folder in (target, *packages))]
            yield from (file for file in files if file.is_file())


def _named_files(tree: ast.Module, path: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        text = node.value if isinstance(node, ast.Constant) else None
        if not isinstance(text, str) or "." not in text[1:] or ".." in text or len(text) > 200:
            continue
        # Joined to `__file__`'s folder, a name may begin with a slash.
        named = path.parent / text.lstrip("/")
        written = named.suffix in (".py", ".log", ".jsonl") or named.name in _NOT_DATA
        if not written and os.path.isfile(named):  # noqa: PTH113 (any text may be tried)
            yield named


def _spare_files(entry: Path) -> Iterator[tuple[Path, bytes]]:
    """Yield what else lies in a folder that is the submission's own."""
    room = SPARE_BYTES
    for folder in siblings.subfolders(entry.parent) if entry.name.lower() == ENTRY else ():
        for path in sorted(folder.glob("[!.]*"))[:1000]:
            if path.is_file() and os.access(path, os.R_OK) and path.stat().st_size <= room:
                room -= path.stat().st_size
                yield path, path.read_bytes()
