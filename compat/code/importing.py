"""Importing a user's code so that each of its files is one module, whatever name leads to it."""

import builtins
import functools
import importlib
import itertools
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from algoray.compat.code.import_resolver import absolute
from algoray.compat.code.project import Project
from algoray.compat.code.source_scan import Import
from algoray.compat.official_names import Alias, official_names, take_modules
from algoray.runner.checkpoint.own_state import note_import
from algoray.runner.checkpoint.snapshot import SUBMISSION_PACKAGE, is_own

# Checkpoints name classes by their module, so these may not depend on where the files lie.
_ENTRY = "__entry__"
_UP = "__parent__"
_DOT = "__dot__"


class Importer:
    """Finds and loads a project's modules below one package, and gives them its `__import__`.

    So the modules of two projects never meet, though they have one name.
    """

    def __init__(self, project: Project, package: str) -> None:
        self._project, self._package = project, package
        self._around = project.resolver()
        self._active = 0
        self._builtins = {**vars(builtins), "__import__": self._import}
        self._invented: dict[str, ModuleType] = {}
        self._found: dict[Any, ModuleType] = {}
        self._libraries: dict[Any, Import] = {}
        self._on_the_path = set(sys.path)
        # The user's packages that were asked for by their plain names, as `import_module` does.
        self._aliased: set[str] = set()

    def install(self) -> Callable[[], None]:
        """Serve the package in the place of any other of its name, until the result is called."""
        hidden = take_modules([self._package])
        sys.meta_path.insert(0, self)

        def uninstall() -> None:
            sys.meta_path.remove(self)
            take_modules([self._package, *self._aliased])
            sys.modules.update(hidden)

        return uninstall

    @contextmanager
    def installed(self) -> Iterator[None]:
        uninstall = self.install()
        try:
            yield
        finally:
            uninstall()

    @contextmanager
    def active(self) -> Iterator[None]:
        """Be in the project, whose modules then answer anyone who asks by their plain names."""
        self._active += 1
        try:
            with self._project.entered(self._package):
                self._on_the_path.update(sys.path)
                yield
        finally:
            self._active -= 1
            if not self._active:
                take_modules([*self._aliased])

    def entry_module(self) -> ModuleType:
        entry, name = self._around.entry, self._project.bundle.module
        named = entry.parent if entry.name == "__init__.py" else entry
        for package in self._around.packages_of(name, named) if name else ():
            self.module(package)  # As in Python, a package runs before its modules.
        module = self.module(entry)
        if self._package != SUBMISSION_PACKAGE:
            # Checkpoints of release 0.2 name a workload's classes as members of its package.
            vars(sys.modules[self._package])["__getattr__"] = functools.partial(getattr, module)
        return module

    def _is_asked(self) -> bool:
        """Say whether an import by a plain name is this project's to answer."""
        names = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
        asker = next((name for name in names if isinstance(name, str) and is_own(name)), None)
        return asker.partition(".")[0] == self._package if asker else bool(self._active)

    def module(self, path: Path) -> ModuleType:
        around = self._around
        relative = Path(os.path.relpath(path, around.folder).removesuffix(".py"))
        parts = [_UP if part == ".." else part.replace(".", _DOT) for part in relative.parts]
        if around.source_of(path) == around.entry:
            parts = [_ENTRY]
        elif around.folder.is_relative_to(path) and around.source_of(path):
            parts.append("__init__")
        return importlib.import_module(".".join([self._package, *parts]))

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
        if package != self._package:
            if is_own(package) or not self._is_asked():
                return None
            self._follow_the_path()
            if (parts and package not in self._aliased) or not (own := around.on_the_path(name)):
                return None
            self._aliased.add(package)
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
            note_import(module)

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
                if level == 1 and importer.name == "__init__.py" and (part := name.split(".")[0]):
                    # A package gains the modules that it imports from, as attributes.
                    inner = self.module(self._around.at(importer.parent, [part]) or path)
                    vars(self.module(importer.parent)).setdefault(part, inner)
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
    importer = Importer(project, SUBMISSION_PACKAGE)
    with importer.installed(), importer.active(), official_names(importer.from_fork):
        yield importer.entry_module()
