"""Deciding which of a submission's own files an import means.

Authors spell out where they once kept their folder, so the start of a dotted name may be anything.
Its end is a real path inside the folder.
"""

import functools
import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from algoray.compat.official_names import PACKAGES

# A submission may lie in a home folder, which must not be walked whole.
_MOST_FOLDERS = 500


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
            foreign = name.startswith((".", "__", "study_")) or name.endswith(".cache")
            if not foreign and not os.path.exists(folder / name / "pyvenv.cfg"):  # noqa: PTH110
                found.append(folder / name)


def at(base: Path, parts: Sequence[str]) -> Path | None:
    """Return the file or folder that these parts of a dotted name lead to from `base`."""
    path = base.joinpath(*parts)
    file = path.with_name(f"{path.name}.py") if parts else path
    # `os.path` answers no where `Path` would raise, as for a folder that may not be read.
    if parts and os.path.isfile(file) and not os.path.isfile(path / "__init__.py"):  # noqa: PTH113
        return file
    return path if os.path.isdir(path) else None  # noqa: PTH112


def requirements(folder: Path) -> list[str]:
    """Return the lines of the folder's `requirements.txt`."""
    from algoray.runner.options.user_files import decode

    path = folder / "requirements.txt"
    lines = decode(path.read_bytes()).splitlines() if path.is_file() else []
    return [text for line in lines if (text := re.sub(r"(^|\s)#.*", "", line).strip())]


class Siblings:
    """The files around one submission."""

    def __init__(self, entry: Path) -> None:
        self.entry = entry
        self.folder = entry.parent

    def find(self, importer: Path, name: str, members: Sequence[str], level: int) -> Path | None:
        """Return the path that `from name import members` means; None for a library."""
        parts = name.split(".") if name else []
        if level:
            return at(importer.parents[level - 1], parts)
        if parts[0] in (*sys.stdlib_module_names, *PACKAGES, "algoray"):
            return None
        # As for a script, a file next to the submission hides a library of its name.
        beside = at(self.folder, parts)
        if beside and beside != importer and beside.is_file():
            return beside
        if self._is_library(parts):
            return None
        for base in (*self._near(importer), *self._subfolders):
            if (found := at(base, parts)) and found != importer and _holds_code(found):
                return found
        return self._under_a_root(parts) or self._by_tail(parts, members)

    def _near(self, importer: Path) -> list[Path]:
        return [folder for folder in importer.parents if folder.is_relative_to(self.folder)]

    @functools.cached_property
    def _subfolders(self) -> list[Path]:
        return list(subfolders(self.folder))

    def _is_library(self, parts: Sequence[str]) -> bool:
        try:
            spec = importlib.util.find_spec(parts[0])
        except (ImportError, ValueError):
            return True  # A module that was made in memory.
        if spec is None:
            declared = " ".join(requirements(self.folder)).lower().replace("-", "_")
            return parts[0].lower() in re.findall(r"\w+", declared)
        places = [Path(place) for place in spec.submodule_search_locations or ()]
        if not places:
            return len(parts) == 1 and not Path(spec.origin or "").is_relative_to(self.folder)
        if any(_is_installed(place) for place in places):
            # A namesake of a folder of the submission's does not have its members.
            return (
                len(parts) == 1
                or any(at(place, parts[1:2]) for place in places)
                or not any(at(base, parts) for base in self._subfolders)
            )
        mine = any(p.is_relative_to(self.folder) or self.folder.is_relative_to(p) for p in places)
        return spec.origin is not None and not mine

    def _under_a_root(self, parts: Sequence[str]) -> Path | None:
        """Return what the name means in a clone of the repository that holds the submission."""
        for base in self.folder.parents:
            if self.folder.is_relative_to(base / parts[0]) and (found := at(base, parts)):
                return found
        return None

    def _by_tail(self, parts: Sequence[str], members: Sequence[str]) -> Path | None:
        for start in range(1, len(parts)):
            if (found := at(self.folder, parts[start:])) and _holds_code(found):
                return found
        if len(parts) > 1 and members and all(at(self.folder, [name]) for name in members):
            return self.folder
        return None


def _holds_code(path: Path) -> bool:
    return path.is_file() or any(any(folder.glob("*.py")) for folder in subfolders(path))


def _is_installed(path: Path) -> bool:
    return bool({"site-packages", "dist-packages"} & set(path.parts))
