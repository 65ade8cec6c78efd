"""Reading a workload from a user's file or an installed package, in any process."""

import functools
import hashlib
import importlib.metadata
import inspect
import sys
import traceback
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from algoray.runner.errors import UsageError
from algoray.workloads.custom.definition import CustomWorkload

GROUP = "algoray.workloads"
LIMIT_BYTES = 1 << 20
# The workloads that this process has read or been sent, so that their names find them.
_known: dict[str, "Origin"] = {}


@dataclass(frozen=True)
class Origin:
    """A file with its content, or an entry point; a process that unpickles it knows its name."""

    # The file's path, or the entry point's `module:attribute`.
    place: str
    code: bytes | None = None

    @property
    def definition(self) -> CustomWorkload:
        return _load(self)

    @property
    def sha256(self) -> str:
        code = self.code
        if code is None:
            module = importlib.import_module(self.place.partition(":")[0])
            code = Path(inspect.getfile(module)).read_bytes()
        return hashlib.sha256(code).hexdigest()

    def __reduce__(self) -> tuple[Any, ...]:
        return _received, (self.definition.name, self.place, self.code)


def _received(name: str, place: str, code: bytes | None) -> Origin:
    # Its code runs only when it is used, once the worker has set its framework up.
    origin = _known[name] = Origin(place, code)
    return origin


@contextmanager
def users_code(what: str) -> Iterator[None]:
    """Turn an exception into an error that shows the user's own frames."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]
        lines = traceback.format_list(own) + traceback.format_exception_only(error)
        raise UsageError(f"{what} failed:\n{''.join(lines).rstrip()}") from None


@functools.lru_cache(maxsize=16)
def _load(origin: Origin) -> CustomWorkload:
    with users_code(f"Loading the workload {origin.place}"):
        if origin.code is None:
            found = importlib.metadata.EntryPoint("", origin.place, GROUP).load()
        else:
            found = getattr(_run(origin.place, origin.code), "WORKLOAD", None)
    if not isinstance(found, CustomWorkload):
        raise UsageError(
            f"{origin.place} defines no WORKLOAD = algoray.CustomWorkload(...). "
            "`algoray new NAME.py --workload` writes one to start from."
        )
    return found


def _run(path: str, code: bytes) -> types.ModuleType:
    # Dataclasses, and so Flax's modules, look their module up by its name.
    name = f"algoray_workload_{hashlib.sha256(code).hexdigest()[:12]}"
    module = sys.modules[name] = types.ModuleType(name)
    module.__file__ = path
    sys.path.insert(0, folder := str(Path(path).parent))
    try:
        exec(compile(code, path, "exec", dont_inherit=True), vars(module))
    finally:
        sys.path.remove(folder)
    # Its functions import when they are called, for as long as this process knows the workload.
    if folder not in sys.path:
        sys.path.append(folder)
    return module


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
    if given.lower().endswith(".py"):
        origin = _read(Path(given).expanduser().absolute())
    elif given in _known or given not in installed():
        return _known.get(given)
    elif (origin := Origin(installed()[given])).definition.name != given:
        raise UsageError(
            f"The entry point {given!r} gives the workload {origin.definition.name!r}. Give both "
            "the same name."
        )
    return remember(origin)


def _read(path: Path) -> Origin:
    try:
        if path.stat().st_size > LIMIT_BYTES:
            raise UsageError(f"The workload {path} is over the limit of 1 MiB. Move its data out.")
        return Origin(str(path), path.read_bytes())
    except OSError as error:
        raise UsageError(
            f"Cannot read the workload {path}: {error.strerror}. Check the path."
        ) from None
