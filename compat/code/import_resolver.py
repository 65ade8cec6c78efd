"""Deciding which of a user's own files an import means.

The project's root is on the path, as under the official runner. Besides, authors spell out where
they once kept their folder, so a dotted name may start with anything and end in a real path.
"""

import functools
import importlib.machinery
import itertools
import os
import re
import site
import sys
import sysconfig
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from algoray.compat.code.source_scan import Import
from algoray.compat.official_names import PACKAGES, may_come_from_a_fork
from algoray.runner.checkpoint.snapshot import SUBMISSION_PACKAGE

# A submission may lie in a home folder, which must not be walked whole.
_MOST_FOLDERS = 500
_NEVER_THEIRS = frozenset({*sys.stdlib_module_names, *PACKAGES, "algoray", SUBMISSION_PACKAGE})
# These are libraries, however they were installed.
_FRAMEWORKS = frozenset({"torch", "jax", "jaxlib", "flax", "optax", "numpy", "ray"})


def subfolders(root: Path) -> Iterator[Path]:
    """Yield the root and the folders below it that may be a submission's, shallowest first."""
    found = [root]
    for folder in found:
        yield folder
        try:
            with os.scandir(folder) as scan:
                names = sorted(entry.name for entry in scan if entry.is_dir(follow_symlinks=False))
        except OSError:
            continue
        for name in names[: _MOST_FOLDERS - len(found)]:
            foreign = re.fullmatch(r"(\.|__|study_).*|trial_\d+|.*\.cache|site-packages", name)
            if not foreign and not os.path.exists(folder / name / "pyvenv.cfg"):  # noqa: PTH110
                found.append(folder / name)


def requirements(folder: Path) -> list[str]:
    """Return the lines of the folder's `requirements.txt`."""
    from algoray.runner.options.user_files import decode

    path = folder / "requirements.txt"
    lines = decode(path.read_bytes()).splitlines() if path.is_file() else []
    return [text for line in lines if (text := re.sub(r"(^|\s)#.*", "", line).strip())]


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))  # noqa: PTH100, PTH111 (links keep their names)


def users_folders(root: Path) -> list[Path]:
    """Return the folders on `sys.path` that hold the user's code rather than libraries.

    An editable install adds its folder behind the libraries, so only its packages count.
    """
    editable: set[str] = set()
    for folder in (*site.getsitepackages(), site.getusersitepackages()):
        for file in Path(folder).glob("*.pth"):
            with suppress(OSError):
                editable.update(os.fsdecode(file.read_bytes()).splitlines())
    folders = map(absolute, sys.path)
    return [folder for folder in folders if root in folder.parents or str(folder) not in editable]


@functools.cache
def _pythons_folders() -> tuple[str, ...]:
    own = (sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "scripts"))
    return (*own, *(os.path.join(sys.prefix, name) for name in ("lib", "share", "etc")))  # noqa: PTH118


def is_installed(path: Path) -> bool:
    """Say whether the path is part of Python, or of a package that was copied into it."""
    in_a_package = bool({"site-packages", "dist-packages"} & set(path.parts))
    return in_a_package or any(map(path.is_relative_to, _pythons_folders()))


def is_part_of_a_framework(path: Path) -> bool:
    """Say whether the file is one of algoray's or a framework's, as in an editable install."""
    files = (getattr(sys.modules.get(name), "__file__", None) for name in (*_FRAMEWORKS, "algoray"))
    return any(path.is_relative_to(Path(file).parent) for file in files if file)


def _is_our_checkout(folder: Path) -> bool:
    """An editable install puts it on the path, with folders called `algorithms` and `datasets`."""
    return os.path.islink(folder / "algoray" / "runner")  # noqa: PTH114


def _holds_libraries(folder: Path) -> bool:
    return (
        is_installed(folder)
        or _is_our_checkout(folder)
        or folder.suffix in (".zip", ".egg")
        or (os.access(folder, os.R_OK) and any(folder.glob("*.dist-info")))
    )


class ImportResolver:
    """The files around one submission: those in its copy, and those on the disk."""

    def __init__(
        self,
        entry: Path,
        search: Sequence[Path],
        copied: Collection[Path] = (),
        packages: Mapping[str, Path] = {},
    ) -> None:
        """`search` begins with the project's root, and `packages` are from editable installs."""
        self.entry = entry
        self.folder = entry.parent
        self.packages = dict(packages)
        self._copied = frozenset(copied)
        parents = {path.parent for path in copied}
        self._copied_folders = parents.union(*(folder.parents for folder in parents))
        self.search = tuple(dict.fromkeys([*search[:1], *self._own(search[1:])]))

    def _own(self, folders: Iterable[Path]) -> list[Path]:
        return [f for f in dict.fromkeys(folders) if self.is_dir(f) and not _holds_libraries(f)]

    def widen(self, folders: Iterable[Path], appended: Collection[Path]) -> None:
        """Search these folders too, first unless they were appended."""
        own = self._own(folders)
        first = [folder for folder in own if folder not in appended]
        self.search = tuple(dict.fromkeys([*first, *self.search, *own]))

    def look_further(self, importer: Path, asked: Import, folders: Sequence[Path]) -> None:
        """Also search the first of these folders that has a module which nothing else has."""
        parts = asked.name.split(".")
        if not folders or parts[0] in _NEVER_THEIRS:
            return
        if self.find(importer, asked) or self.is_library(parts):
            return
        having = (f for f in folders if (found := self.at(f, parts)) and self._holds_code(found))
        self.search += tuple(self._own(itertools.islice(having, 1)))

    def note_editable(self, name: str) -> None:
        """Take the module's package for the user's own, if it is installed from their folder."""
        top = name.partition(".")[0]
        if top in self.packages or top in _NEVER_THEIRS or top in _FRAMEWORKS:
            return
        if (spec := self._installed(top)) is None:
            return
        if not (place := next(iter(spec.submodule_search_locations or ()), spec.origin)):
            return
        path = absolute(place)
        if _holds_libraries(path.parent) or not self._holds_code(path):
            return
        # Compiled modules work only under their package's real name.
        compiled = (file for folder in subfolders(path) for file in folder.glob("*.so"))
        if path.suffix == ".py" or (path.is_dir() and not any(compiled)):
            self.packages[top] = path

    def _in_a_package(self, parts: Sequence[str]) -> Path | None:
        package = self.packages.get(parts[0])
        return self.at(package, parts[1:]) if package and parts[1:] else package

    def is_file(self, path: Path) -> bool:
        # `os.path` answers no where `Path` would raise, as for a folder that may not be read.
        return path in self._copied or os.path.isfile(path)  # noqa: PTH113

    def is_dir(self, path: Path) -> bool:
        return path in self._copied_folders or os.path.isdir(path)  # noqa: PTH112

    def at(self, base: Path, parts: Sequence[str]) -> Path | None:
        """Return the file or folder that these parts of a dotted name lead to from `base`."""
        path = base.joinpath(*parts)
        file = path.with_name(f"{path.name}.py") if parts else path
        if parts and self.is_file(file) and not self.is_file(path / "__init__.py"):
            return file
        return path if self.is_dir(path) else None

    def source_of(self, path: Path) -> Path | None:
        """Return the file that is run for a module or package."""
        if self.is_file(path):
            return path
        file = path / "__init__.py"
        return file if self.is_file(file) and path.name not in PACKAGES else None

    def spelled_out(self, importer: Path, asked: Import) -> Import:
        """Give a relative import inside a fork's `algoperf` its official name."""
        for base in self.search if asked.level else ():
            home = importer.parents[min(asked.level, len(importer.parents)) - 1]
            if any(home.is_relative_to(base / package) for package in PACKAGES):
                name = ".".join([*home.relative_to(base).parts, asked.name]).rstrip(".")
                return Import(name, asked.members)
        return asked

    def in_fork(self, name: str) -> Path | None:
        """Return the module of this official name that the project itself supplies."""
        parts = name.split(".")
        if parts[0] not in PACKAGES or not may_come_from_a_fork(parts[1:]):
            return None
        return next(filter(None, (self.at(base, parts) for base in self.search)), None)

    def find(self, importer: Path, asked: Import) -> Path | None:
        """Return the path that the import means; None for a library."""
        parts = asked.name.split(".") if asked.name else []
        if asked.level:
            return self.at(importer.parents[min(asked.level, len(importer.parents)) - 1], parts)
        if parts[0] in _NEVER_THEIRS:
            return None
        for base in self.search:
            top = self.at(base, parts[:1])
            if top and top != importer and self.source_of(top) and (found := self.at(base, parts)):
                return found
        # As for a script, a file next to the submission hides a library of its name.
        beside = self.at(self.folder, parts)
        inside = importer.is_relative_to(self.folder)
        if inside and beside and beside != importer and self.is_file(beside):
            return beside
        if found := self._in_a_package(parts):
            return found
        if self.is_library(parts):
            return None
        for base in (*self._near(importer), *self.search, *self._subfolders):
            if (found := self.at(base, parts)) and found != importer and self._holds_code(found):
                return found
        return self._under_a_root(parts) or self._by_tail(parts, asked.members)

    def on_the_path(self, name: str) -> Path | None:
        """Return what the name means to code that may be a library's, where libraries win."""
        parts = name.split(".")
        if parts[0] in _NEVER_THEIRS:
            return None
        found = (self.at(base, parts) for base in (*self.search, self.folder))
        path = next((path for path in found if path and self._holds_code(path)), None)
        return path if path and not self.is_library(parts[:1]) else self._in_a_package(parts)

    def packages_of(self, name: str, path: Path) -> list[Path]:
        """Return the folders that the dotted name passes through, outermost first."""
        pairs = zip(reversed(name.split(".")[:-1]), path.parents, strict=False)
        return [folder for part, folder in pairs if part == folder.name][::-1]

    def files_run(self, importer: Path, asked: Import) -> Iterator[Path]:
        """Yield the user's files that the import would run."""
        asked = self.spelled_out(importer, asked)
        found = [home := self.find(importer, asked) or self.in_fork(asked.name)]
        for member in asked.members:
            found.append(self.in_fork(f"{asked.name}.{member}"))
            if home and self.is_dir(home) and not self.in_fork(asked.name):
                found.append(self.at(home, [member]))
        for target in filter(None, found):
            above = [p for p in target.parents if not self.folder.is_relative_to(p)]
            named = self.packages_of(asked.name, home) if home else []
            yield from filter(None, map(self.source_of, (target, *above, *named)))

    def _near(self, importer: Path) -> list[Path]:
        return [folder for folder in importer.parents if folder.is_relative_to(self.folder)]

    @functools.cached_property
    def _subfolders(self) -> list[Path]:
        copied = sorted(folder for folder in self._copied_folders if self.folder in folder.parents)
        return sorted(
            dict.fromkeys([*subfolders(self.folder), *copied]), key=lambda path: len(path.parts)
        )

    def is_library(self, parts: Sequence[str]) -> bool:
        """Say whether something that is installed, or is to be, answers to the name."""
        module = sys.modules.get(parts[0])
        if module and getattr(module, "__spec__", None) is None:
            return True  # It was made in memory.
        if (spec := self._installed(parts[0])) is None:
            declared = " ".join(requirements(self.folder)).lower().replace("-", "_")
            return parts[0].lower() in re.findall(r"\w+", declared)
        places = [Path(place) for place in spec.submodule_search_locations or ()]
        if not places or len(parts) == 1:
            return len(parts) == 1
        # A namesake of one of the user's folders does not have its members.
        return any(self.at(place, parts[1:2]) for place in places) or not any(
            self.at(base, parts) for base in (*self.search, *self._subfolders)
        )

    def _installed(self, name: str) -> importlib.machinery.ModuleSpec | None:
        theirs = {*self.search, self.folder}
        folders = map(absolute, sys.path)
        places = [str(f) for f in folders if f not in theirs and not _is_our_checkout(f)]
        spec = importlib.machinery.PathFinder.find_spec(name, places)
        # Editable installs may have finders of their own, which come after Python's.
        for finder in sys.meta_path[sys.meta_path.index(importlib.machinery.PathFinder) + 1 :]:
            spec = spec or finder.find_spec(name, None)
        return spec

    def _under_a_root(self, parts: Sequence[str]) -> Path | None:
        """Return what the name means in a clone of the repository that holds the submission."""
        for base in self.folder.parents:
            if self.folder.is_relative_to(base / parts[0]) and (found := self.at(base, parts)):
                return found
        return None

    def _by_tail(self, parts: Sequence[str], members: Sequence[str]) -> Path | None:
        for start in range(1, len(parts)):
            if (found := self.at(self.folder, parts[start:])) and self._holds_code(found):
                return found
        if len(parts) > 1 and members and all(self.at(self.folder, [name]) for name in members):
            return self.folder
        return None

    def _holds_code(self, path: Path) -> bool:
        return (
            self.is_file(path)
            or any(file.suffix == ".py" and path in file.parents for file in self._copied)
            or any(any(folder.glob("*.py")) for folder in subfolders(path))
        )
