"""The files that a user's code writes where its user would not find them."""

import contextlib
import gc
import io
from collections.abc import Callable
from pathlib import Path

from algoray.compat.code.bundle import place_of
from algoray.compat.code.import_resolver import subfolders
from algoray.compat.code.project import Project, stamp_of
from algoray.runner.system import storage


class Outputs:
    def __init__(self, project: Project, warn: Callable[[str], None]) -> None:
        self._project, self._warn, bundle = project, warn, project.bundle
        host, inode = place_of(bundle.root)
        lasts = storage.lasting(str(bundle.root)) == str(bundle.root)
        # Whether what is written here would not be in the user's own folder afterwards.
        self.apart = not project.in_place or inode != bundle.place[1] or not lasts
        # A folder that only looks the same may be another machine's own.
        self._in_doubt = self.apart or host != bundle.place[0]
        folder = bundle.entry.parent
        self._tops = [bundle.root] if folder.is_relative_to(bundle.root) else [folder, bundle.root]
        self._seen = self._stamps()

    def _stamps(self) -> dict[Path, tuple[int, int] | None]:
        """Return the files that may be outputs, by their paths on the user's machine."""
        here = self._project.here
        paths = set(self._project.written) if self._in_doubt else set()
        for top in self._tops if self.apart else ():
            # A library in C writes without an audit event.
            files = (file for folder in subfolders(here(top)) for file in folder.glob("[!.]*"))
            paths.update(top / file.relative_to(here(top)) for file in files)
        return {path: stamp_of(here(path)) for path in paths if not here(path).is_symlink()}

    def take_new(self) -> dict[str, Path]:
        """Return, by name, the files written since the last call."""
        if self._in_doubt and self._project.written:
            _flush_open_files()
        before, self._seen = self._seen, self._stamps()
        new = {path for path, stamp in self._seen.items() if stamp and stamp != before.get(path)}
        private = self._project.private_among(new)
        if private:
            self._warn(
                "The code writes hidden or ignored files outside the project's own folder, in a "
                "copy of it. They are not kept with the results."
            )
        return {
            path.relative_to(top).as_posix(): self._project.here(path)
            for top in self._tops
            for path in new - private
            if path.is_relative_to(top)
        }


def _flush_open_files() -> None:
    for file in gc.get_objects():
        if type(file) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(ValueError, OSError, RuntimeError):  # It may be closed.
                file.flush()
