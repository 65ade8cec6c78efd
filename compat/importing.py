"""Importing a submission so that each of its files is one module, whatever name leads to it."""

import builtins
import importlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from algoray.compat import siblings
from algoray.compat.official_names import take_modules
from algoray.runner.checkpoint.snapshot import SUBMISSION_PACKAGE

# Checkpoints name classes by their module, so these may not depend on where the files lie.
_ENTRY = "__entry__"
_UP = "__parent__"


class _Importer:
    """Finds and loads the modules below `SUBMISSION_PACKAGE`, and gives them its `__import__`."""

    def __init__(self, entry: Path) -> None:
        self._around = siblings.Siblings(entry)
        self._builtins = {**vars(builtins), "__import__": self._import}
        self._invented: dict[str, ModuleType] = {}
        self._found: dict[Any, Path | None] = {}

    def module(self, path: Path) -> ModuleType:
        folder = self._around.folder
        if path == self._around.entry:
            parts = [_ENTRY]
        elif path == folder:
            parts = ["__init__"] if (folder / "__init__.py").is_file() else []
        else:
            relative = Path(os.path.relpath(path, folder).removesuffix(".py"))
            parts = [_UP if part == ".." else part for part in relative.parts]
        return importlib.import_module(".".join([SUBMISSION_PACKAGE, *parts]))

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        package, *parts = name.split(".")
        if package != SUBMISSION_PACKAGE:
            return None
        base = self._around.folder
        while parts[:1] == [_UP]:
            base, parts = base.parent, parts[1:]
        if (found := self._around.entry if parts == [_ENTRY] else siblings.at(base, parts)) is None:
            return None
        file = found / "__init__.py" if found.is_dir() and parts else found
        origin = str(file) if file.is_file() else None
        spec = ModuleSpec(name, self, origin=origin, is_package=found.is_dir())  # type: ignore[arg-type]
        spec.has_location = origin is not None
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if file := getattr(module, "__file__", None):
            vars(module)["__builtins__"] = self._builtins
            # Never from cached bytecode, which an edit within the same second leaves stale.
            exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(module))

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        file = (globals or {}).get("__file__")
        members = tuple(fromlist or ())
        # An import inside `update_params` is on the clock, so the disk is asked only once.
        if (asked := (file, name, members, level)) not in self._found:
            self._found[asked] = file and self._around.find(Path(file), name, members, level)
        if not (path := self._found[asked]):
            return builtins.__import__(name, globals, locals, members, level)
        module = self.module(path)
        if not members:
            return self._chain(name.split("."), path, module)
        for member in members if path.is_dir() else ():
            if member not in vars(module) and (child := siblings.at(path, [member])):
                setattr(module, member, self.module(child))
        return module

    def _chain(self, parts: list[str], path: Path, module: ModuleType) -> ModuleType:
        """Return what `import a.b.c` binds to `a`; folders that exist nowhere are made up."""
        while len(parts) > 1:
            member, path = parts.pop(), path.parent
            if self._around.folder in path.parents and path.name == parts[-1]:
                parent = self.module(path)
            else:
                name = ".".join(parts)
                parent = self._invented.setdefault(name, ModuleType(name))
            setattr(parent, member, module)
            module = parent
        return module


@contextmanager
def imported(entry: Path) -> Iterator[ModuleType]:
    """Yield the submission's module, loaded anew; its own imports work until the block ends."""
    importer: Any = _Importer(entry)
    take_modules([SUBMISSION_PACKAGE])
    sys.meta_path.insert(0, importer)
    try:
        yield importer.module(entry)
    finally:
        sys.meta_path.remove(importer)
        take_modules([SUBMISSION_PACKAGE])
