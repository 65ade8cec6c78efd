"""Which files are private, being hidden or ignored by git, and what git has committed."""

import functools
import os
import subprocess
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path

from algoray.runner.options.user_files import decode

# A rule that ignores a file of this name ignores all that lies in its folder.
ANY_NAME = "algoray-probe-7c1e"


def read_rule(ignore_file: Path) -> Callable[[str], bool] | None:
    """Return the test of an ignore file, for paths from its folder; a folder's ends in a slash."""
    try:
        lines = decode(ignore_file.read_bytes()).splitlines()
    except OSError:
        return None
    from pathspec import GitIgnoreSpec

    try:
        return GitIgnoreSpec.from_lines(lines).match_file
    except ValueError:
        return lambda path: True  # What the file means to hide is unknown.


def private_among(paths: Collection[Path], entry: Path, named: Iterable[Path]) -> set[Path]:
    """Return the files that must reach no results.

    The user has named the entry and the `named` folders, so a dot in their own paths hides nothing.
    """
    anchors = {place for folder in (entry.parent, *named) for place in (folder, folder.resolve())}
    names = _real_names(paths)
    real_entry = entry.resolve()
    probes = [folder / ANY_NAME for folder in real_entry.parents]
    ignored = _ignored({real_entry, *probes}.union(*names.values()))
    if real_entry in ignored:
        # Where git ignores everything, it tells no file from another.
        whole = [probe.parent for probe in probes if probe in ignored]
        ignored = {path for path in ignored if not any(map(path.is_relative_to, whole))}
    ignored |= _ignored_from_outside(set().union(*names.values()), probes)
    return {
        path
        for path, real in names.items()
        if path != entry and (real & ignored or any(_is_hidden(p, anchors) for p in (path, *real)))
    }


def _real_names(paths: Iterable[Path]) -> dict[Path, set[Path]]:
    """Return the names by which git knows each file: a link has its own, and its target's."""
    resolved = functools.cache(Path.resolve)  # Thousands of files share a few folders.
    names = {}
    for path in paths:
        own = resolved(path.parent) / path.name
        names[path] = {own, own.resolve()} if os.path.islink(own) else {own}  # noqa: PTH114
    return names


def _is_hidden(path: Path, anchors: Collection[Path]) -> bool:
    dotted = [end for end, part in enumerate(path.parts, 1) if part.startswith(".")]
    return any(all(anchor.parts[:end] != path.parts[:end] for anchor in anchors) for end in dotted)


def _by_repository(paths: Collection[Path]) -> dict[Path | None, list[Path]]:
    repositories = {folder: _repository_of(folder) for folder in {path.parent for path in paths}}
    by_repository = defaultdict(list)
    for path in paths:
        by_repository[repositories[path.parent]].append(path)
    return by_repository


def _ignored(paths: Collection[Path]) -> set[Path]:
    ignored: set[Path] = set()
    for top, members in _by_repository(paths).items():
        answer = _ignored_by_git(top, members)
        ignored |= _by_ignore_files(members) if answer is None else answer
    return ignored


def _ignored_by_git(top: Path | None, paths: Collection[Path]) -> set[Path] | None:
    answer = _ask_git(top, "check-ignore", "-z", "--stdin", given=paths) if top else None
    return None if answer is None else set(map(Path, answer))


def _ignored_from_outside(paths: Collection[Path], probes: Collection[Path]) -> set[Path]:
    """Return the files of inner repositories that the project around them ignores.

    The `probes` lie in the folders around the entry, of which none is hidden as a whole.
    """
    ignored: set[Path] = set()
    for top, members in _by_repository(paths).items():
        if top is None or top / ANY_NAME in probes:
            continue
        around = [probe for probe in probes if top.is_relative_to(probe.parent)]
        outers = {_repository_of(folder) for folder in top.parents}
        for outer in (outers - {None}) or outers:
            within = [probe for probe in around if outer is None or probe.is_relative_to(outer)]
            found = _ignored_by_git(outer, [*members, *within])
            if found is None:
                # Git answers nothing about a submodule's files, which have rules of their own.
                found = _by_ignore_files([top / ANY_NAME, *within])
                found.update(members if top / ANY_NAME in found else ())
            if found.isdisjoint(within):
                ignored |= found
    return ignored


def _by_ignore_files(paths: Collection[Path]) -> set[Path]:
    """Stand in for git where it is missing, or a project was copied without its repository."""
    folders = {
        folder for parent in {p.parent for p in paths} for folder in (parent, *parent.parents)
    }
    rules = {folder: rule for folder in folders if (rule := read_rule(folder / ".gitignore"))}
    return {
        path
        for folder, rule in rules.items()
        for path in paths
        if path.is_relative_to(folder) and rule(path.relative_to(folder).as_posix())
    }


def _repository_of(folder: Path) -> Path | None:
    return next((top for top in (folder, *folder.parents) if os.path.lexists(top / ".git")), None)


def _ask_git(top: Path, *arguments: str, given: Iterable[Path] = ()) -> list[str] | None:
    """Return the names that git prints, or None if it cannot answer."""
    command = ["git", "--no-optional-locks", "-C", str(top), *arguments]
    names = b"\0".join(map(os.fsencode, given))
    try:
        done = subprocess.run(command, input=names, capture_output=True, timeout=30, check=False)
    except (OSError, subprocess.SubprocessError):
        return None
    if done.returncode > 1:  # With 1, `check-ignore` says that nothing is ignored.
        return None
    return [name for name in os.fsdecode(done.stdout).split("\0") if name]


def committed(entry: Path, paths: Iterable[Path]) -> tuple[str | None, set[Path]]:
    """Return the commit that is checked out around the entry, and the files that are as in it."""
    top = _repository_of(entry.resolve().parent)
    if top is None or not (head := _ask_git(top, "rev-parse", "--verify", "--quiet", "HEAD")):
        return None, set()
    tracked = set(_ask_git(top, "ls-files", "-z") or ())
    edited = set(_ask_git(top, "diff", "--name-only", "-z", "HEAD") or ())
    unchanged = {top / name for name in tracked - edited}
    return head[0].strip(), {path for path, real in _real_names(paths).items() if real <= unchanged}
