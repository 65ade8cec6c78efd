"""What a piece of Python source says, without running it."""

import ast
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from algoray.runner.errors import UsageError


class Import(NamedTuple):
    """`from name import members`, with `level` dots before the name."""

    name: str
    members: tuple[str, ...] = ()
    level: int = 0


class SourceScan:
    def __init__(self, tree: ast.Module) -> None:
        self._nodes = list(ast.walk(tree))

    def imports(self) -> Iterator[Import]:
        for node in self._nodes:
            if isinstance(node, ast.Import):
                yield from (Import(alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield Import(node.module or "", tuple(a.name for a in node.names), node.level)

    def added_folders(self, file: Path, root: Path) -> list[Path]:
        """Return where code that extends `sys.path` may point it, for imports found nowhere else.

        A worker follows the real path. This only lets such code travel to other nodes.
        """
        attributes = {ast.unparse(n) for n in self._nodes if isinstance(n, ast.Attribute)}
        if not attributes & {"sys.path", "site.addsitedir"}:
            return []
        constants = (node.value for node in self._nodes if isinstance(node, ast.Constant))
        texts = [text for text in constants if isinstance(text, str) and text.isprintable()]
        return [base / text for base in (root, *file.parents) for text in texts] + [*file.parents]


def parse(path: Path, source: bytes) -> ast.Module:
    try:
        compile(source, path, "exec", dont_inherit=True)  # Finds more than parsing does.
        return ast.parse(source, path)
    except SyntaxError as error:
        where = f"line {error.lineno}: {error.msg}" if error.lineno else error.msg
        shown = f"\n    {error.text.strip()}" if error.text else ""
        hint = " Save it as UTF-8." if b"\0" in source else ""
        raise UsageError(
            f"{path} has a syntax error (SyntaxError), {where}.{hint}{shown}"
        ) from None
    except ValueError as error:
        raise UsageError(f"{path} is not Python source: {error}. Save it as UTF-8.") from None


def meaning(source: bytes) -> str | None:
    """Return the code without its comments, docstrings and layout; None if it is not Python.

    >>> meaning(b"'Rates.'\\nrate = (0.10)  # Tuned.") == meaning(b"rate = 1e-1")
    True
    """
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return None
    for node in ast.walk(tree):
        for name in ("body", "orelse", "finalbody"):
            if isinstance(body := getattr(node, name, None), list):
                body[:] = [line for line in body if not _is_idle(line)]
    return ast.dump(tree)


def _is_idle(line: ast.stmt) -> bool:
    return isinstance(line, ast.Pass) or (
        isinstance(line, ast.Expr) and isinstance(line.value, ast.Constant)
    )
