"""Reading a workload from a user's file or an installed package, in any process."""

import functools
import hashlib
import importlib.metadata
import inspect
import re
import traceback
import types
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from algoray.runner.checkpoint.snapshot import WORKLOAD_PACKAGE
from algoray.runner.errors import AlgorayError, UsageError
from algoray.workloads.custom.definition import CustomWorkload

if TYPE_CHECKING:
    from algoray.compat.code.bundle import Bundle
    from algoray.compat.code.keeping import KeptCode
    from algoray.compat.code.project import Project

GROUP = "algoray.workloads"
# Frames that say nothing to the user.
_LOADING = re.compile(r"/(workloads/custom|compat/code)/\w+\.py$|importlib|contextlib")
# The workloads that this process has read or been sent, so that their names find them.
_known: dict[str, "Origin"] = {}
# Those that an attempt in this process has loaded for itself.
_running: dict["Origin", CustomWorkload] = {}


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a workload is defined, with its code; a process that unpickles it knows its name."""

    # The file's path, or the entry point's `module:attribute`.
    place: str
    # None for a package that is installed, and so is not the user's code.
    bundle: "Bundle | None" = None

    @property
    def definition(self) -> CustomWorkload:
        if self in _running:
            return _running[self]
        with users_code(f"Loading the workload {self.place}"):
            if self.bundle is None:
                return self._checked(importlib.import_module(self.place.partition(":")[0]))
            return self._checked(self._kept(self.bundle).module)

    @functools.cached_property
    def file_sha256(self) -> str:
        """The hash of the file that defines it, without the modules that this imports."""
        if self.bundle:
            return hashlib.sha256(self.bundle.code[self.bundle.entry]).hexdigest()
        module = importlib.import_module(self.place.partition(":")[0])
        return hashlib.sha256(Path(inspect.getfile(module)).read_bytes()).hexdigest()

    @property
    def sha256(self) -> str:
        return self.bundle.sha256 if self.bundle else self.file_sha256

    @property
    def package(self) -> str:
        return WORKLOAD_PACKAGE + self.file_sha256[:12]

    def _kept(self, bundle: "Bundle") -> "KeptCode":
        from algoray.compat.code.keeping import KeptCode

        return KeptCode.of(bundle, self.package)

    def _checked(self, module: types.ModuleType) -> CustomWorkload:
        is_file = self.place.lower().endswith(".py")
        found: Any = module
        for name in ["WORKLOAD"] if is_file else self.place.partition(":")[2].split("."):
            found = getattr(found, name, None)
        if not isinstance(found, CustomWorkload):
            raise UsageError(
                f"{self.place} defines no WORKLOAD = algoray.CustomWorkload(...). "
                "`algoray new NAME.py --workload` writes one to start from."
            )
        return found

    def in_project(self) -> AbstractContextManager[None]:
        """Return a block in which its code finds its files by relative paths."""
        if self.bundle is None or self in _running:
            return nullcontext()
        return self._kept(self.bundle).entered()

    @contextmanager
    def run_in(self, project: "Project") -> Iterator[None]:
        """Have the workload loaded anew for an attempt, whose project sees all that it uses."""
        from algoray.compat.code.importing import Importer

        importer = Importer(project, self.package)
        with importer.installed(), importer.active():
            with users_code(f"Loading the workload {self.place}"):
                definition = _running[self] = self._checked(importer.entry_module())
            before, _known[definition.name] = _known.get(definition.name, self), self
            try:
                yield
            finally:
                _known[definition.name] = before
                del _running[self]

    def __reduce__(self) -> tuple[Any, ...]:
        name = next((name for name, known in _known.items() if known.place == self.place), None)
        return _received, (name or self.definition.name, self.place, self.bundle)


def _received(name: str, place: str, bundle: "Bundle | None") -> Origin:
    # Its code runs only when it is used.
    origin = _known[name] = Origin(place, bundle)
    return origin


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Turn an exception into an error that shows the user's own frames."""
    try:
        yield
    except AlgorayError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not _LOADING.search(frame.filename)]
        lines = traceback.format_list(own) + traceback.format_exception_only(error)
        raise UsageError(f"{what} failed:\n{''.join(lines).rstrip()}") from None


@functools.cache
def installed() -> dict[str, str]:
    """Return the entry points of installed packages, by name."""
    return {point.name: point.value for point in importlib.metadata.entry_points(group=GROUP)}


def remember(origin: Origin) -> Origin:
    """Let the workload's name find it in this process."""
    _known[origin.definition.name] = origin
    return origin


def find_origin(given: str) -> Origin | None:
    """Return the origin of the workload with this path or name."""
    # The loader of all code of the user's also serves the `algoperf` names, which need workloads.
    from algoray.compat.code.bundle import gather, gather_module

    if given.lower().endswith(".py"):
        path = Path(given).expanduser()
        if not path.is_file():
            raise UsageError(f"Cannot read the workload {path}: no such file. Check the path.")
        bundle = gather(path)
        return remember(Origin(str(bundle.entry), bundle))
    if given in _known or given not in installed():
        return _known.get(given)
    place = installed()[given]
    origin = Origin(place, gather_module(place.partition(":")[0]))
    if origin.definition.name != given:
        raise UsageError(
            f"The entry point {given!r} gives the workload {origin.definition.name!r}. Give both "
            "the same name."
        )
    return remember(origin)
