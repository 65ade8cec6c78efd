"""The one copy of a user's code, taken when the command begins and sent to every worker."""

import ast
import functools
import hashlib
import itertools
import os
import socket
import subprocess
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from algoray.compat.code import import_resolver
from algoray.compat.code.source_scan import SourceScan
from algoray.runner.errors import UsageError

ENTRY = "submission.py"
LIMIT_BYTES = 256 << 20
SPARE_BYTES = 32 << 20
SPARE_FILES = 5000
# Read by us, or written by a run; naming one must not make it part of the code.
NOT_DATA = ("requirements.txt", "hparams.json", "result.json", "tuning_search_space.json")


@dataclass(frozen=True)
class Bundle:
    entry: Path
    # The folder from which the command was run.
    root: Path
    # The code that the entry imports, itself included.
    code: Mapping[Path, bytes]
    # Files that the code names and does not write.
    data: Mapping[Path, bytes] = field(default_factory=dict)
    # Files that it may turn out to need, and the folders that it names.
    spare: Mapping[Path, bytes] = field(default_factory=dict)
    folders: tuple[Path, ...] = ()
    # Where absolute imports are looked for.
    search: tuple[Path, ...] = ()
    # Named files that are over the limit, and so are read where they lie.
    left_out: tuple[Path, ...] = ()
    git: Mapping[str, Any] | None = None
    # The machine and the root's inode, by which a worker knows the very same folder.
    place: tuple[str, int] = ("", 0)

    @property
    def name(self) -> str:
        return name_of(self.entry)

    @property
    def files(self) -> dict[Path, bytes]:
        return {**self.spare, **self.data, **self.code}

    @property
    def sha256(self) -> str:
        """The hash of the code and its data, wherever they lie; for one file, that file's."""
        digest = hashlib.sha256(self.code[self.entry])
        for path, content in sorted({**self.code, **self.data}.items()):
            if path != self.entry:
                digest.update(os.fsencode(os.path.relpath(path, self.entry.parent)))
                digest.update(hashlib.sha256(content).digest())
        return digest.hexdigest()

    def digests(self) -> dict[str, str]:
        """Return a hash of what each file means, by its way from the entry, which has no name."""
        means = {path: _meaning_digest(source) for path, source in self.code.items()}
        means |= {path: _digest(content) for path, content in self.data.items()}
        return {
            "" if path == self.entry else os.path.relpath(path, self.entry.parent): digest
            for path, digest in sorted(means.items())
        }

    def trees(self) -> dict[Path, ast.Module]:
        """Return the code, without files that only a branch never taken could import."""
        return {
            path: tree
            for path, source in self.code.items()
            if (tree := _tree(path, source, self.entry))
        }

    def moved(self, move: Callable[[Path], Path]) -> "Bundle":
        def each(files: Mapping[Path, bytes]) -> dict[Path, bytes]:
            return {move(path): content for path, content in files.items()}

        return replace(
            self,
            entry=move(self.entry),
            root=move(self.root),
            code=each(self.code),
            data=each(self.data),
            spare=each(self.spare),
            folders=tuple(map(move, self.folders)),
            search=tuple(map(move, self.search)),
        )


def name_of(entry: Path) -> str:
    return entry.parent.name if entry.name.lower() == ENTRY else entry.stem


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (links keep their names)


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


def _tree(path: Path, source: bytes, entry: Path) -> ast.Module | None:
    try:
        return parse(path, source)
    except UsageError:
        if path.is_relative_to(entry.parent):
            raise
        return None  # If it is ever imported, Python says what is wrong.


def meaning(source: bytes) -> str | None:
    """Return the code without its comments, docstrings and layout; None if it is not Python.

    >>> meaning(b"'Rates.'\\nrate = (0.10)  # Tuned.") == meaning(b"rate = 1e-1")
    True
    """
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree):
        for name in ("body", "orelse", "finalbody"):
            if isinstance(body := getattr(node, name, None), list):
                body[:] = [line for line in body if not _is_idle(line)]
    return ast.dump(tree)


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@functools.lru_cache(1024)  # A sweep asks again for each trial that it skips.
def _meaning_digest(source: bytes) -> str:
    return _digest(source if (text := meaning(source)) is None else text.encode())


def _is_idle(line: ast.stmt) -> bool:
    return isinstance(line, ast.Pass) or (
        isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
    )


def gather(given: Path) -> Bundle:
    """Return the bundle of a submission's file or folder, in the working folder's project."""
    entry, root = _entry(absolute(given)), Path.cwd()
    code, said, search = _reach(entry, root)
    data: dict[Path, bytes] = {}
    files, folders = _named(said, root)
    written = set().union(*(scan.written() for scan in said.values()))
    room, left_out = LIMIT_BYTES - sum(map(len, code.values())), []
    for path in files:
        output = path.suffix in (".log", ".jsonl") or path.name in (*NOT_DATA, *written)
        if output or path.suffix == ".py" or not os.access(path, os.R_OK):
            continue
        if path.stat().st_size > room:
            left_out.append(path)
        else:
            data[path] = _read(path)
            room -= len(data[path])
    own = [entry.parent] * (entry.name.lower() == ENTRY)
    spare = [iter(files), _inside([*own, *folders], "[!.]*")]
    if any(scan.loads_code() for scan in said.values()):
        spare.insert(1, _inside([entry.parent, *search], "*.py"))
    return Bundle(
        entry,
        root,
        code,
        data,
        _as_many_as_fit(spare, {*code, *data}),
        tuple(folders),
        search,
        tuple(left_out),
        _git(entry.parent, [*code, *data]),
        place_of(root),
    )


def place_of(root: Path) -> tuple[str, int]:
    return socket.gethostname(), root.stat().st_ino if os.path.isdir(root) else 0  # noqa: PTH112


def _entry(path: Path) -> Path:
    if path.is_dir():
        named = [file for file in path.iterdir() if file.name.lower() == ENTRY]
        if not named:
            raise UsageError(
                f"The folder {path} has no {ENTRY}. Give --submission the file itself."
            )
        return named[0]
    return path


def _read(path: Path) -> bytes:
    try:
        if path.stat().st_size > LIMIT_BYTES:
            raise UsageError(
                f"{path} is over the limit of {LIMIT_BYTES >> 20} MiB. Is it the right file?"
            )
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check the path.") from None


def _reach(
    entry: Path, root: Path
) -> tuple[dict[Path, bytes], dict[Path, SourceScan], tuple[Path, ...]]:
    """Return the code that the entry leads to, what each file names, and the folders searched."""
    around = import_resolver.ImportResolver(entry, (root, *import_resolver.users_folders(root)))
    code: dict[Path, bytes] = {}
    said: dict[Path, SourceScan] = {}
    waiting = [entry]
    while waiting:
        if (path := waiting.pop()) in code:
            continue
        code[path] = _read(path)
        if (tree := _tree(path, code[path], entry)) is None:
            continue
        said[path] = SourceScan(tree, path)
        # A new folder on the path may answer imports that were seen before it.
        appended = set(said[path].search_folders(appended_only=True))
        widened = around.widen(said[path].search_folders(), appended)
        for file, scan in said.items() if widened else [(path, said[path])]:
            for asked in scan.imports():
                waiting += around.files_run(file, asked)
        if said[path].loads_code():
            waiting += (f for f in _named({path: said[path]}, root)[0] if f.suffix == ".py")
    return code, said, around.search


def _named(said: Mapping[Path, SourceScan], root: Path) -> tuple[list[Path], list[Path]]:
    """Return the files and the folders whose names stand in the code."""
    files: set[Path] = set()
    folders: set[Path] = set()
    for file, scan in said.items():
        # Joined to `__file__`'s folder, a name may begin with a slash.
        names = {name.lstrip("/") for name in scan.names()} - {""}
        bases = {root, file.parent, *(up for up in file.parents if up.is_relative_to(root))}

        def within(path: Path, home: Path = file.parent) -> bool:
            return root in path.parents or home in path.parents

        paths = {absolute(base / name) for base in bases for name in names}
        heads = {absolute(b / n.rpartition("/")[0]) for b in bases for n in names if "/" in n}
        found = {p for p in paths | heads if p not in bases and within(p) and os.path.isdir(p)}  # noqa: PTH112
        # Any word may happen to be a file's name, so one without a suffix must be opened to count.
        plain = {name for name in scan.opened() if name.strip() and "." not in name}
        inner = plain | {name for name in names if "." in name}
        paths |= {absolute(folder / name) for folder in found for name in inner}
        named = (p for p in paths if "." in p.name[1:] or p.name in plain)
        files |= {p for p in named if within(p) and os.path.isfile(p)}  # noqa: PTH113
        folders |= {folder for folder in found if not folder.name.startswith(".")}
    return sorted(files), sorted(folders)


def _inside(tops: Iterable[Path], pattern: str) -> Iterator[Path]:
    for top in tops:
        for folder in import_resolver.subfolders(top):
            with suppress(OSError):
                yield from sorted(folder.glob(pattern))[:1000]


def _as_many_as_fit(groups: Iterable[Iterator[Path]], taken: set[Path]) -> dict[Path, bytes]:
    spare: dict[Path, bytes] = {}
    room = SPARE_BYTES
    # A folder that the code names may hold a data set, which must not be walked whole.
    for path in (path for group in groups for path in itertools.islice(group, 2 * SPARE_FILES)):
        if len(spare) == SPARE_FILES:
            break
        with suppress(OSError):
            new = path not in taken and path not in spare
            if new and path.is_file() and path.stat().st_size <= room:
                spare[path] = path.read_bytes()
                room -= len(spare[path])
    return spare


def _git(folder: Path, files: Iterable[Path]) -> dict[str, Any] | None:
    """Return the commit that is checked out, and whether these files differ from it."""

    def ask(*arguments: str | Path) -> str:
        command = "git", "--no-optional-locks", "--literal-pathspecs", "-C", folder, *arguments
        return os.fsdecode(
            subprocess.run(command, capture_output=True, check=True, timeout=10).stdout
        )

    try:
        top, commit = ask("rev-parse", "--show-toplevel", "HEAD").splitlines()
        inside = [path.resolve() for path in files if path.resolve().is_relative_to(top)]
        changed = ask("status", "--porcelain", "--ignored", "--", *inside)
    except (OSError, ValueError, subprocess.SubprocessError):
        return None
    return {"commit": commit, "dirty": bool(changed)}
