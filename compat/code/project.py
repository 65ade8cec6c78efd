"""A user's code at work on one node: where it runs, and which files it uses."""

import contextlib
import linecache
import os
import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from importlib.util import decode_source, source_from_cache
from pathlib import Path
from types import CodeType

import filelock

from algoray.compat.code import auditing, ignoring
from algoray.compat.code.bundle import (
    LIMIT_BYTES,
    Bundle,
    Used,
    place_of,
    sha256_of,
    sha256_on_disk,
)
from algoray.compat.code.import_resolver import (
    ImportResolver,
    absolute,
    is_installed,
    is_part_of_a_framework,
)
from algoray.runner.errors import AlgorayError, EditedFileError, UsageError


def runs_in_place(bundle: Bundle) -> bool:
    """Say whether this node has the project's own folder, with the data that the code needs."""
    same_data = all(_content(path) == data for path, data in bundle.used.data.items())
    return _sees(bundle) and bundle.entry.parent.is_dir() and same_data and not bundle.from_copy


def _sees(bundle: Bundle) -> bool:
    _, inode = place_of(bundle.root)
    return inode == bundle.place[1] or bool(inode and os.path.isfile(bundle.entry))  # noqa: PTH113


def _content(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except OSError:
        return None


def stamp_of(path: Path) -> tuple[int, int] | None:
    """Return a file's time and size, or None if there is no such file."""
    try:
        found = path.stat()
        return (found.st_mtime_ns, found.st_size) if path.is_file() else None
    except (OSError, ValueError):
        return None


class Project:
    """Works in the project's own folder, or else in a copy under `copy_in`.

    Either way its code comes from the bundle. A node's workers share `copy_in`. No file in the
    `foreign` folders, such as the prepared data's, is the code's own. Where `data_dir` holds the
    project itself, the code's data cannot be told from the workload's, so all of it is only hashed.
    """

    def __init__(
        self,
        bundle: Bundle,
        copy_in: Path | None = None,
        warn: Callable[[str], None] = warnings.warn,
        foreign: Collection[Path] = (),
        data_dir: Path | None = None,
    ) -> None:
        self.bundle, self._warn = bundle, warn
        self._copy = copy_in and copy_in.resolve() / "project"
        around = {bundle.root, *bundle.root.parents, *bundle.entry.parents}
        self._foreign = [f for f in (*foreign, data_dir) if f and f not in around]
        self._data_dir = data_dir
        self._files = bundle.files
        self._tops = {bundle.root, *(path.parent for path in bundle.code)} - {Path("/")}
        self._began_ns = time.time_ns()
        # The files that have run and been read, where they lie on this node.
        self._ran: set[str] = set()
        self._stamps: dict[Path, tuple[int, int]] = {}
        self.written = set(bundle.used.written)
        # Those that it has opened to read and write, which are its input until they change.
        self._updatable: set[Path] = set()
        # What `take_news` has yet to report; None stands for a file that is too large to hold.
        self._new_code: dict[Path, bytes] = {}
        self._new_data: dict[Path, bytes | None] = {}
        self._room = LIMIT_BYTES - sum(map(len, bundle.used.data.values()))
        self._error: AlgorayError | None = None
        if self._copy:
            self._lay_out(self._copy)

    @property
    def in_place(self) -> bool:
        return self._copy is None

    def here(self, path: Path) -> Path:
        """Return where a path of the user's machine lies for this worker."""
        return self._copy / path.relative_to(path.anchor) if self._copy else path

    def _original_of(self, path: Path) -> Path:
        if self._copy and path.is_relative_to(self._copy):
            return "/" / path.relative_to(self._copy)
        folder = self.bundle.entry.parent
        real = folder.resolve()  # Code often resolves its `__file__`.
        return folder / path.relative_to(real) if path.is_relative_to(real) else path

    def _lay_out(self, copy: Path) -> None:
        bundle = self.bundle
        holding = {bundle.root, *(path.parent for path in self._files)}
        folders = holding | bundle.working_folder.folders
        if _sees(bundle):
            # Any other becomes a link, so that what is written into it reaches the user.
            above = {parent for folder in holding for parent in folder.parents}
            folders = holding | (folders & above)
        with filelock.FileLock(copy.with_suffix(".lock")):
            done = copy.with_name(f"laid-out-{sha256_of(os.fsencode(bundle.entry))[:12]}")
            if done.exists():
                return
            for folder in sorted(folders):
                _make_folder(self.here(folder), copy)
            for path, content in self._files.items():
                if path in bundle.used.data or not os.path.lexists(self.here(path)):
                    self.here(path).unlink(missing_ok=True)  # Never write through a link.
                    self.here(path).write_bytes(content)
            # What the copy lacks, such as a large or an ignored file, is still within reach.
            for folder in folders if _sees(bundle) else ():
                for path in folder.glob("*"):
                    with contextlib.suppress(FileExistsError):
                        self.here(path).symlink_to(path)
            done.touch()

    def resolver(self) -> ImportResolver:
        bundle, here = self.bundle, self.here
        packages = {name: here(path) for name, path in bundle.packages.items()}
        search, copied = [*map(here, bundle.search)], [*map(here, self._files)]
        return ImportResolver(here(bundle.entry), search, copied, packages)

    def compiled(self, file: Path) -> CodeType:
        """Return a module's code from the bundle, or else from the disk, and note that it ran."""
        path = self._original_of(file)
        if (source := self._files.get(path)) is None:
            source = file.read_bytes()
        self._ran.add(str(file))
        self._tops.add(path.parent)
        if path not in self.bundle.code:
            self._new_code[path] = source
        code = compile(source, file, "exec", dont_inherit=True)
        # Tracebacks and `inspect` show these lines; without a time they are never read again.
        lines = decode_source(source).splitlines(keepends=True)
        linecache.cache[str(file)] = len(source), None, lines, str(file)
        return code

    def is_theirs(self, file: str) -> bool:
        return file in self._ran

    @contextlib.contextmanager
    def entered(self, package: str) -> Iterator[None]:
        """Make the project's root the working folder, and watch what this package's code opens."""
        root, path = self.here(self.bundle.root), sys.path[:]
        # Last, so that only the user's own imports find the project before a library.
        sys.path.append(str(root))
        try:
            with contextlib.chdir(root), auditing.watched(package, self):
                yield
        finally:
            sys.path[:] = path
            for file in self._ran:
                linecache.cache.pop(file, None)

    def _is_own(self, path: Path) -> bool:
        """Say whether a file lies in the project, or beside its code."""
        within = path.is_relative_to
        if "__pycache__" in path.parts or any(map(within, self._foreign)) or is_installed(path):
            return False
        if path.suffix == ".py":
            return not is_part_of_a_framework(path)
        return any(map(within, self._tops))

    def will_write(self, path: str) -> None:
        if self._is_own(original := self._original_of(absolute(path))):
            self.written.add(original)

    def will_update(self, path: str) -> None:
        self.will_read(path)
        if (file := absolute(path)) in self._stamps:
            self._updatable.add(file)

    def _note_if_updated(self, file: Path) -> None:
        if file in self._updatable and stamp_of(file) != self._stamps[file]:
            self.written.add(self._original_of(file))

    def will_read(self, path: str) -> None:
        file = absolute(path)
        if file.parent.name == "__pycache__":
            with contextlib.suppress(ValueError):
                file = Path(source_from_cache(file))  # Python's own loader asks for this first.
        stamp = stamp_of(file)
        if stamp and stamp == self._stamps.get(file):
            return
        self._note_if_updated(file)
        original = self._original_of(file)
        if original in self.written or not self._is_own(original):
            return
        if original in self._files:
            self._read_as_copied(file, original)
        elif stamp:
            self._read_from_disk(file, original, *stamp)
        elif original in self.bundle.working_folder.left_out and not self.in_place:
            self._fail(
                UsageError(
                    f"The code reads {original}, which this node does not see. It was not sent, "
                    "since .gitignore or .rayignore lists it, or the project is over the limit. "
                    "Put it where every node can reach it, and open it by its absolute path."
                )
            )
        if stamp:
            self._stamps[file] = stamp

    def _read_as_copied(self, file: Path, original: Path) -> None:
        content = self._files[original]
        if _content(file) == content:
            (self._new_code if original.suffix == ".py" else self._new_data)[original] = content
        elif self.in_place:
            self._fail(EditedFileError(f"{original} has changed since the command began."))
        elif file != original:
            self.written.add(original)  # Nobody else writes to the copy, but a library in C may.
        else:
            self._fail(
                UsageError(
                    f"{original} has changed, and the code opens it by its absolute path, so it "
                    "cannot be given the trial's copy. Restore the file."
                )
            )

    def _read_from_disk(self, file: Path, original: Path, written_ns: int, size: int) -> None:
        if file in self._stamps:
            self._warn(f"{original} has changed while the trial ran, and there is no copy of it.")
        elif written_ns > self._began_ns:
            self.written.add(original)  # By another worker, or by a library in C.
            return
        content = _content(file) if size <= self._room else None
        self._room -= len(content or b"")
        if content is not None and original.suffix == ".py":
            self._new_code[original] = content
        else:
            self._new_data[original] = content

    def _fail(self, error: AlgorayError) -> None:
        self._error = error  # The code may catch it.
        raise error

    def take_news(self) -> Used:
        """Return what the code has used since the last call; call this off the clock."""
        if self._error:
            raise self._error
        for file in self._updatable:
            self._note_if_updated(file)
        code, self._new_code = self._new_code, {}
        read, self._new_data = self._new_data, {}
        unknown = (code.keys() | read.keys()) - self._files.keys()
        private = self.private_among(unknown) | self.bundle.used.private & {*code, *read}
        if self._data_dir:
            private |= {path for path in read if path.is_relative_to(self._data_dir)}
        data, hashed = {}, {}
        for path, content in read.items():
            if content is None and (sha := sha256_on_disk(path)):
                hashed[path] = sha
                self._warn(
                    f"{path} is hashed but not stored: a trial stores {LIMIT_BYTES >> 20} MiB."
                )
            elif content is not None and path in private:
                hashed[path] = sha256_of(content)
            elif content is not None:
                data[path] = content
        return Used(code, data, hashed, frozenset(self.written), frozenset(private))

    def private_among(self, paths: Collection[Path]) -> set[Path]:
        """Return those of the user's paths that are hidden or ignored."""
        if not paths:
            return set()
        # A copy has no repository, but it has the ignore files.
        place = (lambda path: path) if _sees(self.bundle) else self.here
        placed = {place(path): path for path in paths}
        found = ignoring.private_among(placed, place(self.bundle.entry), [place(self.bundle.root)])
        return {placed[path] for path in found}


def _make_folder(folder: Path, top: Path) -> None:
    """Make a real folder in a copy, also where another bundle has put a link to the original."""
    for step in (*reversed(folder.parents), folder):
        if step.is_relative_to(top) and step.is_symlink():
            step.unlink()
    folder.mkdir(parents=True, exist_ok=True)
