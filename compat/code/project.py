"""A user's project at work on one node: its working folder, and its files as they were copied."""

import builtins
import contextlib
import io
import linecache
import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib.machinery import SourceFileLoader
from importlib.util import decode_source
from pathlib import Path
from types import CodeType
from typing import IO, Any

import filelock
import numpy as np

from algoray.compat.code.bundle import Bundle, absolute, place_of
from algoray.compat.code.import_resolver import subfolders
from algoray.runner.system import storage
from algoray.runner.system.patches import patched


class Project:
    """Works in the project's own folder if this node has it, else in a copy under `scratch`.

    Either way, code and data come from the bundle. A node's workers share `scratch`.
    """

    def __init__(
        self, bundle: Bundle, scratch: Path, warn: Callable[[str], None] = warnings.warn
    ) -> None:
        self._original, self._scratch, self._warn = bundle, scratch, warn
        host, inode = place_of(bundle.root)
        self._in_place = inode == bundle.place[1] or bool(inode and os.path.isfile(bundle.entry))  # noqa: PTH113
        lasts = storage.lasting(str(bundle.root)) == str(bundle.root)
        # Whether what is written here would not be found in the user's own folder afterwards.
        self.apart = inode != bundle.place[1] or not lasts
        self._other_host = host != bundle.place[0]
        self.bundle = bundle if self._in_place else bundle.moved(self._copy_of)
        self._files = self.bundle.files
        self._data = {str(path): content for path, content in self.bundle.data.items()}
        self._ran: dict[Path, bytes] = {}
        self._adopted: dict[Path, bytes] = {}
        self._written: set[str] = set()
        self._open: weakref.WeakSet[IO[Any]] = weakref.WeakSet()
        if not self._in_place:
            self._lay_out()
        self._seen = self._stamps()

    def _copy_of(self, path: Path) -> Path:
        return self._scratch / "project" / path.relative_to(path.anchor)

    def _original_of(self, path: Path) -> Path:
        top = self._scratch / "project"
        return "/" / path.relative_to(top) if path.is_relative_to(top) else path

    def _lay_out(self) -> None:
        with filelock.FileLock(self._scratch / "project.lock"):
            if (self._scratch / "project").exists():
                return
            for folder in (self.bundle.root, *self.bundle.folders):
                folder.mkdir(parents=True, exist_ok=True)
            for path, content in self._files.items():
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(content)

    def compiled(self, file: Path) -> CodeType:
        """Return a module's code from the copy, or else from the disk, and note that it ran."""
        if (source := self._files.get(file)) is None:
            source = file.read_bytes()
        self._ran[file] = source
        code = compile(source, file, "exec", dont_inherit=True)
        # Tracebacks and `inspect` show these lines; without a time they are never read again.
        lines = decode_source(source).splitlines(keepends=True)
        linecache.cache[str(file)] = len(source), None, lines, str(file)
        return code

    def is_theirs(self, file: str) -> bool:
        return Path(file) in self._ran

    def as_run(self) -> Bundle:
        """Return the bundle with all code that has run, and without files that it has written."""
        bundle = self._original
        ran = {self._original_of(path): source for path, source in self._ran.items()}
        written = {self._original_of(Path(path)) for path in self._written}
        data = {
            path: content
            for path, content in (self._adopted | dict(bundle.data)).items()
            if path not in written
        }
        return replace(bundle, code={**ran, **bundle.code}, data=data)

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        """Make the project's root the working folder, and serve its files from the copy."""
        real_open, real_code = builtins.open, SourceFileLoader.get_code

        def open_file(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            if not isinstance(file, str | os.PathLike):
                return real_open(file, mode, *args, **kwargs)
            path = os.path.abspath(file)  # noqa: PTH100
            if set(mode) & set("wax+"):
                opened = real_open(file, mode, *args, **kwargs)
                if path in self._data or self._is_inside(path):
                    self._written.add(path)
                    self._open.add(opened)
                return opened
            self._adopt(path)
            if path in self._data and path not in self._written:
                file = self._as_copied(path, real_open)
            return real_open(file, mode, *args, **kwargs)

        # `numpy.loadtxt` and its like took hold of the real `open` when NumPy was imported.
        sources: Any = vars(np.lib)["_datasource"]
        real_source = sources.open

        def open_source(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
            path = os.path.abspath(file)  # noqa: PTH100
            if mode.startswith("r"):
                self._adopt(path)
            if mode.startswith("r") and path in self._data and path not in self._written:
                file = self._as_copied(path, real_open)
            return real_source(file, mode, *args, **kwargs)

        def get_code(loader: SourceFileLoader, name: str) -> CodeType | None:
            file = absolute(loader.path)
            return self.compiled(file) if file in self._files else real_code(loader, name)

        path = sys.path[:]
        # Last, so that only the user's own imports find the project before a library.
        sys.path.append(str(self.bundle.root))
        try:
            with (
                contextlib.chdir(self.bundle.root),
                patched(builtins, "open", open_file),
                patched(io, "open", open_file),
                patched(sources, "open", open_source),
                patched(SourceFileLoader, "get_code", get_code),
            ):
                yield
        finally:
            sys.path[:] = path
            for file in self._ran:
                linecache.cache.pop(str(file), None)

    def _is_inside(self, path: str) -> bool:
        """Say whether a file in the project is being opened by the user's code."""
        if not (self.apart or self._other_host) or not Path(path).is_relative_to(self.bundle.root):
            return False
        frame: Any = sys._getframe()
        while frame and not self.is_theirs(frame.f_code.co_filename):
            frame = frame.f_back
        return frame is not None

    def _adopt(self, path: str) -> None:
        """Take a file for data that the user's code reads under a name that it has computed."""
        if path in self._data or path in self._written or (file := Path(path)) not in self._files:
            return
        frame: Any = sys._getframe(2)
        # What algoray reads on a submission's behalf, such as a batch, is not its data.
        while frame and not self.is_theirs(frame.f_code.co_filename):
            ours = frame.f_globals.get("__name__", "").startswith("algoray.")
            frame = None if ours else frame.f_back
        if frame and file not in self.bundle.code:
            self._data[path] = self._adopted[self._original_of(file)] = self._files[file]

    def _as_copied(self, path: str, real_open: Callable[..., IO[Any]]) -> str:
        """Return where the data file can be read as it was when the command began."""
        with contextlib.suppress(OSError), real_open(path, "rb") as file:
            if file.read(len(self._data[path]) + 1) == self._data[path]:
                return path
        self._warn(f"{path} has changed since the trial's code was copied; the copy is read.")
        copy = self._scratch / f"data-{os.getpid()}" / path.lstrip("/")
        copy.parent.mkdir(parents=True, exist_ok=True)
        with real_open(copy, "wb") as file:
            file.write(self._data[path])
        return str(copy)

    def _tops(self) -> list[Path]:
        root, folder = self.bundle.root, self.bundle.entry.parent
        return [root] if folder.is_relative_to(root) else [root, folder]

    def _stamps(self) -> dict[Path, tuple[int, int]]:
        paths = set(map(Path, self._written)) if self.apart or self._other_host else set()
        for top in self._tops() if self.apart else ():
            paths.update(path for folder in subfolders(top) for path in folder.glob("[!.]*"))
        stamps = {}
        for path in paths:
            with contextlib.suppress(OSError):
                if path.is_file():
                    stamps[path] = path.stat().st_mtime_ns, path.stat().st_size
        return stamps

    def outputs(self) -> dict[str, Path]:
        """Return, by name, the files written since the last call that the user cannot reach."""
        for file in list(self._open):
            with contextlib.suppress(ValueError, OSError):  # It may be closed already.
                file.flush()
        before, self._seen = self._seen, self._stamps()
        return {
            path.relative_to(top).as_posix(): path
            for top in reversed(self._tops())
            for path, stamp in self._seen.items()
            if before.get(path) != stamp and path.is_relative_to(top)
        }
