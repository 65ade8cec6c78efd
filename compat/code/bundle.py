"""A user's code: a submission, an optimizer or a workload, copied once when a command starts."""

import ast
import functools
import hashlib
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from algoray.compat.code import ignoring
from algoray.compat.code.import_resolver import ImportResolver, absolute, users_folders
from algoray.compat.code.source_scan import Import, SourceScan, meaning, parse
from algoray.compat.code.working_folder import WorkingFolder, read_working_folder
from algoray.runner.errors import UsageError

ENTRY = "submission.py"
# A trial stores this much at most; of further files it keeps only a hash.
LIMIT_BYTES = 256 << 20


@dataclass(frozen=True)
class Used:
    """The files that a user's code has used, by where they lie on the user's machine."""

    # What it imports.
    code: Mapping[Path, bytes] = field(default_factory=dict)
    # What it has read.
    data: Mapping[Path, bytes] = field(default_factory=dict)
    # The SHA-256 of what it has read and no trial stores, being private or too large.
    hashed: Mapping[Path, str] = field(default_factory=dict)
    # What it has written, which is therefore none of its input.
    written: frozenset[Path] = frozenset()
    # Hidden files and those that git ignores.
    private: frozenset[Path] = frozenset()

    def __or__(self, later: "Used") -> "Used":
        code, written = {**later.code, **self.code}, self.written | later.written
        no_input = written | code.keys()
        return Used(
            code,
            {p: data for p, data in {**later.data, **self.data}.items() if p not in no_input},
            {p: sha for p, sha in {**self.hashed, **later.hashed}.items() if p not in no_input},
            written,
            self.private | later.private,
        )


@dataclass(frozen=True, eq=False)
class Bundle:
    entry: Path
    # The folder from which the command was run.
    root: Path
    # Before it has run, that is the code which its import statements reach.
    used: Used
    working_folder: WorkingFolder = field(default_factory=WorkingFolder)
    # Where absolute imports are looked for.
    search: tuple[Path, ...] = ()
    # The packages from editable installs that it imports, by name.
    packages: Mapping[str, Path] = field(default_factory=dict)
    # The entry's dotted name, if the user gave that and not a path.
    module: str | None = None
    # The commit that was checked out, and the files that were as in it.
    commit: str | None = None
    committed: frozenset[Path] = frozenset()
    # The machine and the root's inode, by which a worker knows the very same folder.
    place: tuple[str, int] = ("", 0)
    # Whether the files on the disk are known to differ, so that workers must run in a copy.
    from_copy: bool = False

    @property
    def name(self) -> str:
        return name_of(self.entry)

    @property
    def code(self) -> Mapping[Path, bytes]:
        return self.used.code

    @property
    def files(self) -> dict[Path, bytes]:
        """All that it may use, as it was when the command began."""
        written = self.used.written
        around = {p: data for p, data in self.working_folder.files.items() if p not in written}
        return {**around, **self.used.data, **self.code}

    def hashes(self) -> dict[Path, str]:
        """Return the SHA-256 of each file that it has used."""
        held = {**self.used.data, **self.code}
        return {**self.used.hashed, **{path: sha256_of(data) for path, data in held.items()}}

    @functools.cached_property
    def sha256(self) -> str:
        """The hash of the code and its data, wherever they lie; for one file, that file's."""
        digest = hashlib.sha256(self.code[self.entry])
        for path, sha in sorted(self.hashes().items()):
            if path != self.entry:
                digest.update(os.fsencode(self.relative(path)))
                digest.update(bytes.fromhex(sha))
        return digest.hexdigest()

    def digests(self) -> dict[str, str]:
        """Return a hash of what each file means, by its way from the entry, which has no name."""
        means = self.hashes() | {path: _meaning_sha256(text) for path, text in self.code.items()}
        return {
            "" if path == self.entry else self.relative(path): sha[:16]
            for path, sha in sorted(means.items())
        }

    def relative(self, path: Path) -> str:
        """Name a file by its way from the entry's folder, so that the project may move."""
        return os.path.relpath(path, self.entry.parent)

    def trees(self) -> dict[Path, ast.Module]:
        """Return the code, without files that only a branch never taken could import."""
        return {
            path: tree
            for path, source in self.code.items()
            if (tree := _tree(path, source, self.entry))
        }

    def without_unused_secrets(self, data_dir: Path) -> "Bundle":
        """Return a bundle that others may write down, as Ray Tune does with a trainable."""
        around, private = self.working_folder, self.used.private
        private |= {p for p in around.files if p.is_relative_to(data_dir) and p.suffix != ".py"}
        files = {path: data for path, data in around.files.items() if path not in private}
        return replace(self, working_folder=replace(around, files=files))


def name_of(entry: Path) -> str:
    return entry.parent.name if entry.name.lower() == ENTRY else entry.stem


def sha256_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def sha256_on_disk(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return None


@functools.lru_cache(1024)  # A sweep asks again for each trial that it skips.
def _meaning_sha256(source: bytes) -> str:
    return sha256_of(source if (text := meaning(source)) is None else text.encode())


def _tree(path: Path, source: bytes, entry: Path) -> ast.Module | None:
    try:
        return parse(path, source)
    except UsageError:
        if path.is_relative_to(entry.parent):
            raise
        return None  # If it is ever imported, Python says what is wrong.


def gather(given: Path) -> Bundle:
    """Return the bundle of a file, or of a submission's folder, in the working folder's project."""
    return _gathered(_resolver_for(_entry(absolute(given))), None)


def gather_module(name: str) -> Bundle | None:
    """Return the bundle of the module with this dotted name, unless it is an installed one."""
    finder = _resolver_for(Path.cwd() / ENTRY)
    finder.note_editable(name)
    found = finder.on_the_path(name)
    if found is None or (entry := finder.source_of(found)) is None:
        return None
    return _gathered(ImportResolver(entry, finder.search, packages=finder.packages), name)


def around(entry: Path) -> Bundle:
    """Return the project as it is now, without code, for a stored copy to be put into."""
    return _bundle(_resolver_for(entry), {}, None)


def _resolver_for(entry: Path) -> ImportResolver:
    root = Path.cwd()
    return ImportResolver(entry, (root, *users_folders(root)))


def _gathered(resolver: ImportResolver, module: str | None) -> Bundle:
    entry, root = resolver.entry, Path.cwd()
    code: dict[Path, bytes] = {}
    waiting = [entry, *(resolver.files_run(root / ENTRY, Import(module)) if module else ())]
    added: list[Path] = []
    for path in waiting:
        if path in code:
            continue
        code[path] = _read(path)
        if (tree := _tree(path, code[path], entry)) is None:
            continue
        scan = SourceScan(tree)
        added += map(absolute, scan.added_folders(path, root))
        for asked in scan.imports():
            if not asked.level:
                resolver.note_editable(asked.name)
                resolver.look_further(path, asked, added)
            waiting += resolver.files_run(path, asked)
    return _bundle(resolver, code, module)


def _bundle(resolver: ImportResolver, code: dict[Path, bytes], module: str | None) -> Bundle:
    entry, root = resolver.entry, Path.cwd()
    folder = read_working_folder([entry.parent, root, *(path.parent for path in code)], entry)
    paths = {*code, *folder.files}
    named = (root, *users_folders(root), *(path.parent for path in resolver.packages.values()))
    commit, committed = ignoring.committed(entry, paths)
    return Bundle(
        entry,
        root,
        Used(code, private=frozenset(ignoring.private_among(paths, entry, named))),
        folder,
        resolver.search,
        resolver.packages,
        module,
        commit,
        frozenset(committed),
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
