"""Importing a submission so that each of its files is one module, whatever name leads to it."""

import builtins
import importlib
import itertools
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from algoray.compat.code.bundle import absolute
from algoray.compat.code.import_resolver import ImportResolver
from algoray.compat.code.project import Project
from algoray.compat.code.source_scan import Import
from algoray.compat.official_names import Alias, official_names, take_modules
from algoray.runner.checkpoint.snapshot import SUBMISSION_PACKAGE

# Checkpoints name classes by their module, so these may not depend on where the files lie.
_ENTRY = "__entry__"
_UP = "__parent__"
_DOT = "__dot__"


class _Importer:
    """Finds and loads the modules below `SUBMISSION_PACKAGE`, and gives them its `__import__`."""

    def __init__(self, project: Project) -> None:
        self._project, bundle = project, project.bundle
        self._around = ImportResolver(bundle.entry, bundle.search, bundle.files)
        self._builtins = {**vars(builtins), "__import__": self._import}
        self._invented: dict[str, ModuleType] = {}
        self._found: dict[Any, ModuleType] = {}
        self._libraries: dict[Any, Import] = {}
        self._on_the_path = set(sys.path)
        # The user's packages that were asked for by their plain names, as `import_module` does.
        self.aliased: set[str] = set()

    def module(self, path: Path) -> ModuleType:
        around = self._around
        relative = Path(os.path.relpath(path, around.folder).removesuffix(".py"))
        parts = [_UP if part == ".." else part.replace(".", _DOT) for part in relative.parts]
        if path == around.entry:
            parts = [_ENTRY]
        elif around.folder.is_relative_to(path) and around.source_of(path):
            parts.append("__init__")
        return importlib.import_module(".".join([SUBMISSION_PACKAGE, *parts]))

    def from_fork(self, name: str) -> Alias | None:
        path = self._around.in_fork(name)
        return Alias(lambda: self.module(path)) if path else None

    def _follow_the_path(self) -> None:
        if added := [place for place in sys.path if place not in self._on_the_path]:
            appended = itertools.takewhile(added.__contains__, reversed(sys.path))
            self._on_the_path.update(added)
            self._around.widen(map(absolute, added), set(map(absolute, appended)))

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        package, *parts = name.split(".")
        around = self._around
        if package != SUBMISSION_PACKAGE:
            self._follow_the_path()
            if (parts and package not in self.aliased) or not (own := around.on_the_path(name)):
                return None
            self.aliased.add(package)
            return ModuleSpec(name, Alias(lambda: self.module(own)))
        base, parts = around.folder, [part.replace(_DOT, ".") for part in parts]
        while parts[:1] == [_UP]:
            base, parts = base.parent, parts[1:]
        if (found := around.entry if parts == [_ENTRY] else around.at(base, parts)) is None:
            return None
        file = around.source_of(found) if parts else None
        spec = ModuleSpec(name, self, origin=file and str(file))  # type: ignore[arg-type]
        spec.has_location = file is not None
        if around.is_dir(found) or parts == ["__init__"]:
            spec.submodule_search_locations = [str(found if around.is_dir(found) else base)]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        if file := getattr(module, "__file__", None):
            vars(module)["__builtins__"] = self._builtins
            module.__package__ = (module.__package__ or "").removesuffix(".__init__")
            exec(self._project.compiled(Path(file)), vars(module))

    def get_resource_reader(self, name: str) -> Any:
        """Let `importlib.resources` find the files beside a module."""
        file = sys.modules[name].__file__ or ""
        return importlib.machinery.SourceFileLoader(name, file).get_resource_reader(name)

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        file = (globals or {}).get("__file__")
        # An import inside `update_params` is on the clock, so the disk is asked only once.
        key = file, name, tuple(fromlist or ()), level
        if key in self._found:
            return self._found[key]
        if (asked := self._libraries.get(key)) is None:
            self._follow_the_path()
            importer = Path(file) if file else self._around.entry
            asked = self._around.spelled_out(importer, Import(*key[1:]))
            if path := self._around.find(importer, asked):
                self._found[key] = self._bind(asked, path)
                return self._found[key]
        module = builtins.__import__(asked.name, globals, locals, asked.members, asked.level)
        self._libraries[key] = asked
        return module

    def _bind(self, asked: Import, path: Path) -> ModuleType:
        """Run what the import names, and return the module that its statement takes names from."""
        for package in self._around.packages_of(asked.name, path):
            self.module(package)
        module = self.module(path)
        if not asked.members:
            return self._chain(asked.name.split("."), path, module)
        members = getattr(module, "__all__", ()) if "*" in asked.members else asked.members
        for member in members if self._around.is_dir(path) else ():
            if member not in vars(module) and (child := self._around.at(path, [member])):
                setattr(module, member, self.module(child))
        return module

    def _chain(self, parts: list[str], path: Path, module: ModuleType) -> ModuleType:
        """Return what `import a.b.c` binds to `a`; folders that exist nowhere are made up."""
        while len(parts) > 1:
            member, path = parts.pop(), path.parent
            if path.name == parts[-1]:
                parent = self.module(path)
            else:
                name = ".".join(parts)
                parent = self._invented.setdefault(name, ModuleType(name))
            vars(parent).setdefault(member, module)
            module = parent
        return module


@contextmanager
def imported(project: Project) -> Iterator[ModuleType]:
    """Yield the submission's module, loaded anew; its own imports work until the block ends."""
    importer: Any = _Importer(project)
    hidden = take_modules([SUBMISSION_PACKAGE])
    sys.meta_path.insert(0, importer)
    try:
        with official_names(importer.from_fork):
            yield importer.module(project.bundle.entry)
    finally:
        sys.meta_path.remove(importer)
        take_modules([SUBMISSION_PACKAGE, *importer.aliased])
        sys.modules.update(hidden)
