"""The hash by which release 0.1 knew a submission, so that its trials still resume.

That release stored no code, only this hash. The rules here are frozen, and use nothing of today's.
"""

import ast
import hashlib
import importlib.util
import os
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

_LIBRARIES = {*sys.stdlib_module_names, "algoperf", "algorithmic_efficiency", "algoray"}
_NOT_DATA = ("requirements.txt", "hparams.json", "result.json", "tuning_search_space.json")
_MOST_FOLDERS = 500


def hash_0_1(entry: Path) -> str:
    """Return the hash of what import statements reach, and of the files that this code names."""
    files: dict[Path, bytes] = {}
    waiting = [entry]
    for path in waiting:
        if path in files:
            continue
        files[path] = path.read_bytes()
        tree = ast.parse(files[path])
        waiting += _imported(tree, path, entry.parent)
        files |= {named: named.read_bytes() for named in _named_files(tree, path.parent)}
    digest = hashlib.sha256(files.pop(entry))
    for path, content in sorted(files.items()):
        digest.update(os.fsencode(os.path.relpath(path, entry.parent)))
        digest.update(hashlib.sha256(content).digest())
    return digest.hexdigest()


def _named_files(tree: ast.Module, folder: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        text = node.value if isinstance(node, ast.Constant) else None
        if not isinstance(text, str) or "." not in text[1:] or ".." in text or len(text) > 200:
            continue
        named = folder / text.lstrip("/")
        is_data = named.suffix not in (".py", ".log", ".jsonl") and named.name not in _NOT_DATA
        if is_data and os.path.isfile(named):  # noqa: PTH113 (any text may be tried)
            yield named


def _imported(tree: ast.Module, importer: Path, home: Path) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found = [_find(home, importer, alias.name, (), 0) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            members = [alias.name for alias in node.names]
            module = _find(home, importer, node.module or "", members, node.level)
            found = [module]
            if module and module.is_dir():
                found += [_at(module, [member]) for member in members]
        else:
            continue
        for target in filter(None, found):
            packages = [parent for parent in target.parents if home in parent.parents]
            files = [target, *(folder / "__init__.py" for folder in (target, *packages))]
            yield from filter(Path.is_file, files)


def _find(home: Path, importer: Path, name: str, members: Sequence[str], level: int) -> Path | None:
    parts = name.split(".") if name else []
    if level:
        return _at(importer.parents[level - 1], parts)
    if parts[0] in _LIBRARIES:
        return None
    beside = _at(home, parts)
    if beside and beside != importer and beside.is_file():
        return beside
    if _is_library(home, parts):
        return None
    near = [folder for folder in importer.parents if folder.is_relative_to(home)]
    for base in (*near, *_subfolders(home)):
        if (found := _at(base, parts)) and found != importer and _holds_code(found):
            return found
    for base in home.parents:
        if home.is_relative_to(base / parts[0]) and (found := _at(base, parts)):
            return found
    for start in range(1, len(parts)):
        if (found := _at(home, parts[start:])) and _holds_code(found):
            return found
    if len(parts) > 1 and members and all(_at(home, [member]) for member in members):
        return home
    return None


def _is_library(home: Path, parts: Sequence[str]) -> bool:
    try:
        spec = importlib.util.find_spec(parts[0])
    except (ImportError, ValueError):
        return True
    if spec is None:
        listed = home / "requirements.txt"
        text = listed.read_text(errors="replace") if listed.is_file() else ""
        declared = re.sub(r"(^|\s)#.*", " ", text).lower().replace("-", "_")
        return parts[0].lower() in re.findall(r"\w+", declared)
    places = [Path(place) for place in spec.submodule_search_locations or ()]
    if not places:
        return len(parts) == 1 and not Path(spec.origin or "").is_relative_to(home)
    if any({"site-packages", "dist-packages"} & set(place.parts) for place in places):
        has_member = len(parts) == 1 or any(_at(place, parts[1:2]) for place in places)
        return has_member or not any(_at(base, parts) for base in _subfolders(home))
    is_own = any(place.is_relative_to(home) or home.is_relative_to(place) for place in places)
    return spec.origin is not None and not is_own


def _at(base: Path, parts: Sequence[str]) -> Path | None:
    path = base.joinpath(*parts)
    file = path.with_name(f"{path.name}.py") if parts else path
    if parts and os.path.isfile(file) and not os.path.isfile(path / "__init__.py"):  # noqa: PTH113
        return file
    return path if os.path.isdir(path) else None  # noqa: PTH112


def _holds_code(path: Path) -> bool:
    return path.is_file() or any(any(folder.glob("*.py")) for folder in _subfolders(path))


def _subfolders(root: Path) -> Iterator[Path]:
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
