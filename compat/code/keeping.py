"""Code that stays loaded beyond any trial, as a workload's must."""

import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType

from algoray.compat.code.bundle import Bundle
from algoray.compat.code.importing import Importer
from algoray.compat.code.project import Project, runs_in_place
from algoray.runner.errors import EditedFileError

# What is loaded under each package's name outside a trial.
_kept: dict[str, "KeptCode"] = {}


class KeptCode:
    """A bundle's modules, whose functions can import from it for as long as they are in use."""

    def __init__(self, bundle: Bundle, package: str, *, from_copy: bool = False) -> None:
        self.bundle, self._package = bundle, package
        copy_in = None
        if from_copy or not runs_in_place(bundle):
            scratch = tempfile.TemporaryDirectory(prefix="algoray-project-")
            weakref.finalize(self, scratch.cleanup)
            copy_in = Path(scratch.name)
        self._importer = Importer(Project(bundle, copy_in), package)
        with ExitStack() as stack:
            stack.callback(self._importer.install())
            with self.entered():
                self.module: ModuleType = self._importer.entry_module()
            self._stack = stack.pop_all()

    @classmethod
    def of(cls, bundle: Bundle, package: str) -> "KeptCode":
        """Return the bundle's code, loaded in the place of any other under that name."""
        if (kept := _kept.get(package)) and kept.bundle is bundle:
            return kept
        if kept:
            _kept.pop(package)._stack.close()
        try:
            _kept[package] = cls(bundle, package)
        except EditedFileError:
            _kept[package] = cls(bundle, package, from_copy=True)
        return _kept[package]

    @contextmanager
    def entered(self) -> Iterator[None]:
        """Be in the project's working folder."""
        with self._importer.active():
            yield
