"""The modules, folders and files that a piece of source names, found without running it."""

import ast
import os
import pathlib
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

_IMPORTERS = {"import_module", "__import__"}
_LOADERS = {*_IMPORTERS, "spec_from_file_location", "run_path", "run_module", "addsitedir", "exec"}
# The only calls that are made to work out a folder; none of them changes anything.
_PURE = {
    *("Path", "str", "fspath", "getcwd", "cwd", "home", "getenv", "get", "join", "joinpath"),
    *("dirname", "abspath", "realpath", "normpath", "expanduser", "resolve", "absolute"),
    *("with_name", "as_posix"),
}
_KNOWN = {"os": os, "pathlib": pathlib, "Path": Path, "str": str, "osp": os.path, "path": os.path}
_READERS = re.compile(r"open|load(txt)?|read_\w+|(gen)?from(txt|file)")
_WRITERS = re.compile(r"save.*|to_(csv|json|pickle)|tofile|\w*FileHandler|basicConfig")


class Import(NamedTuple):
    """`from name import members`, with `level` dots before the name."""

    name: str
    members: tuple[str, ...] = ()
    level: int = 0


def _called(node: ast.Call) -> str:
    return str(getattr(node.func, "attr", getattr(node.func, "id", "")))


def _appends(node: ast.AST) -> bool:
    if isinstance(node, ast.Call):
        return _called(node) in ("append", "extend", "addsitedir")
    return isinstance(node, ast.AugAssign)


def _texts(node: ast.AST) -> Iterator[str]:
    for inner in ast.walk(node):
        if isinstance(inner, ast.Constant) and isinstance(inner.value, str):
            yield inner.value


class SourceScan:
    def __init__(self, tree: ast.Module, file: Path) -> None:
        self._tree, self._file = tree, file
        self._nodes = list(ast.walk(tree))
        self._calls = [node for node in self._nodes if isinstance(node, ast.Call)]
        self._values: dict[str, list[ast.expr]] = defaultdict(list)
        for node in self._nodes:
            if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    self._values[ast.unparse(target)].append(node.value)

    def statements(self) -> Iterator[Import]:
        for node in self._nodes:
            if isinstance(node, ast.Import):
                yield from (Import(alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield Import(node.module or "", tuple(a.name for a in node.names), node.level)

    def imports(self) -> Iterator[Import]:
        """Yield the import statements, and the calls that import a fixed name."""
        yield from self.statements()
        for call in self._calls:
            with suppress(ValueError):
                name = self._value(call.args[0]) if _called(call) in _IMPORTERS and call.args else 0
                if isinstance(name, str) and re.fullmatch(r"\.*\w[\w.]*", name):
                    yield Import(name.lstrip("."), (), len(name) - len(name.lstrip(".")))

    def loads_code(self) -> bool:
        """Say whether running it may reach code that its import statements do not show."""
        return any(_called(call) in _LOADERS for call in self._calls) or any(self._additions())

    def search_folders(self, *, appended_only: bool = False) -> Iterator[Path]:
        """Yield what it adds to `sys.path`."""
        for node in self._additions(appended_only):
            with suppress(ValueError):
                if isinstance(folder := self._value(node), str | Path):
                    yield Path(os.path.abspath(folder))  # noqa: PTH100 (a link keeps its name)

    def _additions(self, appended_only: bool = False) -> Iterator[ast.expr]:
        for node in filter(_appends, self._nodes) if appended_only else self._nodes:
            if isinstance(node, ast.Call) and node.args:
                changes = ast.unparse(node.func).startswith("sys.path.")
                added = node.args[-1] if changes or _called(node) == "addsitedir" else None
            elif isinstance(node, ast.Assign | ast.AugAssign):
                target = node.targets[0] if isinstance(node, ast.Assign) else node.target
                added = node.value if ast.unparse(target).startswith("sys.path") else None
            else:
                continue
            lists = [n for n in ast.walk(added) if isinstance(n, ast.List)] if added else []
            yield from [item for some in lists for item in some.elts] or filter(None, [added])

    def _value(self, node: ast.expr, depth: int = 0) -> Any:
        """Return the value of an expression that only puts a path together."""
        space: dict[str, Any] = {"__builtins__": {}, "__file__": str(self._file), **_KNOWN}
        for inner in ast.walk(node):
            if depth > 8 or (isinstance(inner, ast.Call) and _called(inner) not in _PURE):
                raise ValueError
            if isinstance(inner, ast.Name) and (values := self._values.get(inner.id)):
                space[inner.id] = self._value(values[0], depth + 1)
            elif isinstance(inner, ast.Name) and inner.id in _PURE - space.keys():
                space[inner.id] = getattr(os.path, inner.id, None)
        try:
            return eval(compile(ast.Expression(node), self._file, "eval"), space)
        except Exception:
            raise ValueError from None

    def names(self) -> set[str]:
        """Return the strings that could be paths."""
        return {text for text in _texts(self._tree) if re.fullmatch(r"[^\n\0]{1,200}", text)}

    def written(self) -> set[str]:
        """Return the last parts of the paths that it plainly writes to."""
        waiting: list[ast.AST] = []
        for call in self._calls:
            given = [*call.args, *(keyword.value for keyword in call.keywords)]
            modes = [str(node.value) for node in given if isinstance(node, ast.Constant)]
            if _called(call) in ("write_text", "write_bytes", "touch"):
                waiting.append(call.func)
            elif _called(call) == "open" and any(re.fullmatch(r"[wax][bt+]*", m) for m in modes):
                waiting.append(call)
            elif ast.unparse(call.func) in ("os.replace", "os.rename", "shutil.move"):
                waiting += given[1:2]
            elif _called(call) in ("replace", "rename") and len(call.args) == 1:
                waiting += call.args  # A path's; that of a string takes two.
            elif _WRITERS.fullmatch(_called(call)):
                # `torch.save` takes the path second.
                waiting += given[1:] if ast.unparse(call.func) == "torch.save" else given[:1]
        return self._last_parts(waiting)

    def opened(self) -> set[str]:
        """Return the last parts of the paths that it plainly opens."""
        return self._last_parts([call for call in self._calls if _READERS.fullmatch(_called(call))])

    def _last_parts(self, waiting: list[ast.AST]) -> set[str]:
        seen: set[str] = set()
        for node in waiting:
            for inner in ast.walk(node):
                name = ast.unparse(inner) if isinstance(inner, ast.Name | ast.Attribute) else None
                if name and name not in seen:
                    seen.add(name)
                    waiting += self._values.get(name, ())
        return {text.rpartition("/")[2] for node in waiting for text in _texts(node)}
