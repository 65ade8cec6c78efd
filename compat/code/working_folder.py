"""A project's files as they are when a command starts, by Ray's rule for a working folder.

They are held in memory and sent to the workers. A trial stores only those that it uses.
"""

import itertools
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from algoray.compat.code.ignoring import ANY_NAME, read_rule

LIMIT_BYTES = 100 << 20
LIMIT_FILES = 10_000
# The project's root may be a home folder, or hold a data set, which must not be walked whole.
_MOST_NAMES = 20_000
_MOST_NAMES_IN_A_FOLDER = 5_000
_SMALL_BYTES = 1 << 20
_IGNORE_FILES = (".gitignore", ".rayignore")
# What Ray leaves out by default, and then results, data caches and installed packages.
_NEVER_SENT = re.compile(
    r"\.git|\.?venv|__pycache__|study_\d+|trial_\d+|\.tune|.*\.cache|site-packages"
)
# An ignore file's folder, and its test.
_Rules = tuple[tuple[Path, Callable[[str], bool]], ...]


@dataclass(frozen=True)
class WorkingFolder:
    files: Mapping[Path, bytes] = field(default_factory=dict)
    # Ignored ones too, since code may write into them.
    folders: frozenset[Path] = frozenset()
    # Files that exist, and are ignored or do not fit.
    left_out: frozenset[Path] = frozenset()
    # Whether the limits have left anything out.
    over_limit: bool = False


def read_working_folder(tops: Iterable[Path], entry: Path) -> WorkingFolder:
    """Return the files below these folders. Of too many, code and small files are taken first."""
    walk = _Walk(entry)
    walk.cover(tops)
    sizes = walk.sizes
    files: dict[Path, bytes] = {}
    room = LIMIT_BYTES
    for path in sorted(sizes, key=lambda p: (p.suffix != ".py", max(sizes[p], _SMALL_BYTES))):
        if sizes[path] <= room and len(files) < LIMIT_FILES:
            room -= sizes[path]
            with suppress(OSError):
                files[path] = path.read_bytes()
    unsent = sizes.keys() - files.keys()
    over_limit = bool(unsent) or walk.cut_short
    left_out = frozenset((walk.ignored - files.keys()) | unsent)
    return WorkingFolder(files, frozenset(walk.folders), left_out, over_limit)


class _Walk:
    """Lists folders breadth first, and so finds what lies nearest before its limit."""

    def __init__(self, entry: Path) -> None:
        self._entry = entry
        self._listed: set[Path] = set()
        self._names_seen = 0
        self.sizes: dict[Path, int] = {}
        self.folders: set[Path] = set()
        self.ignored: set[Path] = set()
        self.cut_short = False

    def cover(self, tops: Iterable[Path]) -> None:
        tops = [top for top in dict.fromkeys(tops) if top != top.parent]
        waiting = deque((top, self._rules_above(top, tops)) for top in tops)
        while waiting and self._names_seen < _MOST_NAMES:
            folder, rules = waiting.popleft()
            if folder not in self._listed:
                self._listed.add(folder)
                rules += self._rules_in(folder)
                waiting += ((inner, rules) for inner in self._list(folder, rules))
        self.cut_short |= bool(waiting)

    def _rules_above(self, top: Path, tops: list[Path]) -> _Rules:
        above = [folder for folder in top.parents if any(map(folder.is_relative_to, tops))]
        rules = (rule for folder in above for rule in self._rules_in(folder))
        # Code that lies in an ignored folder is wanted all the same, with the files beside it.
        return tuple(rule for rule in rules if not _matches((rule,), top / ANY_NAME))

    def _rules_in(self, folder: Path) -> _Rules:
        found = (read_rule(folder / name) for name in _IGNORE_FILES)
        holds_entry = folder in self._entry.parents
        return tuple((folder, r) for r in found if r and not (holds_entry and r(ANY_NAME)))

    def _list(self, folder: Path, rules: _Rules) -> list[Path]:
        """Take note of the folder's files, and return the folders to go into."""
        try:
            with os.scandir(folder) as scan:
                items = list(itertools.islice(scan, _MOST_NAMES_IN_A_FOLDER))
        except OSError:
            return []
        self.folders.add(folder)
        self._names_seen += len(items)
        self.cut_short |= len(items) == _MOST_NAMES_IN_A_FOLDER
        is_home = Path.home().is_relative_to(folder)
        inner = []
        for item in sorted(items, key=lambda item: item.name):
            path = folder / item.name
            if is_home and item.name.startswith("."):
                continue  # The user's keys and settings, and no part of any project.
            with suppress(OSError):
                if item.is_file() and _matches(rules, path):
                    self.ignored.add(path)
                elif item.is_file():
                    self.sizes[path] = item.stat().st_size
                elif item.is_dir() and _matches(rules, path, "/"):
                    self.folders.add(path)
                elif item.is_dir() and _is_part_of_a_project(path):
                    inner.append(path)
        return inner


def _matches(rules: _Rules, path: Path, ending: str = "") -> bool:
    text = path.as_posix()
    return any(rule(text[len(str(folder)) :].lstrip("/") + ending) for folder, rule in rules)


def _is_part_of_a_project(folder: Path) -> bool:
    is_environment = (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()
    leads_back = folder.is_symlink() and folder.parent.resolve().is_relative_to(folder.resolve())
    return not (_NEVER_SENT.fullmatch(folder.name) or is_environment or leads_back)
