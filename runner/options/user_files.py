"""Reading the JSON, YAML and TOML files that people write by hand."""

import json
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import webencodings

from algoray.runner.errors import UsageError

LIMIT_BYTES = 1 << 20
# YAML 1.2 takes these for text, and to Python the text "no" is true.
_SWITCHES = {"yes": True, "on": True, "no": False, "off": False}
_RULES = {
    "JSON": "JSON wants straight double quotes, and allows no comments, no comma before a closing "
    "bracket and nothing around it; a YAML file needs a name that ends in .yaml",
    "YAML": "YAML is indented with plain spaces, not tabs, and allows nothing around it",
    "TOML": "TOML wants a name = value on each line, and text in quotes",
}


def decode(raw: bytes) -> str:
    """Return the text of a file in UTF-8, or in UTF-16 with a byte order mark.

    Bytes that are neither become U+FFFD, which does no harm in a comment or a title.
    """
    text: str = webencodings.decode(raw, "utf-8")[0]
    return text


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} is given twice")
        found[key] = value
    return found


def _plain(value: Any) -> Any:
    """Return a YAML value in Python's own types; only text without quotes is a bare `str`."""
    if isinstance(value, dict):
        return {str(key) if isinstance(key, str) else key: _plain(v) for key, v in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if type(value) is str:
        return _SWITCHES.get(value.lower(), value)
    kind = next((kind for kind in (bool, int, float, str) if isinstance(value, kind)), None)
    return kind(value) if kind else value


def parse_yaml(text: str) -> Any:
    """Return the value that the text stands for, or raise `ValueError`."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    reader = YAML()
    reader.preserve_quotes = True
    try:
        return _plain(reader.load(text))
    except YAMLError as error:
        problem, mark = getattr(error, "problem", error), getattr(error, "problem_mark", None)
        raise ValueError(f"{problem} at line {mark.line + 1}" if mark else problem) from None


def read_document(path: Path, kind: str) -> Any:
    """Return the content of a JSON, YAML or TOML file; `kind` names it in errors."""
    try:
        with path.expanduser().open("rb") as file:
            raw = file.read(LIMIT_BYTES + 1)
    except OSError as error:
        raise UsageError(
            f"Cannot read the {kind} {path}: {error.strerror}. Check the path."
        ) from None
    if len(raw) > LIMIT_BYTES:
        raise UsageError(f"The {kind} {path} is over the limit of 1 MiB. Is it the right file?")
    if not (text := decode(raw)).strip():
        raise UsageError(f"The {kind} {path} is empty. Is it the right file?")
    form = {".yaml": "YAML", ".yml": "YAML", ".toml": "TOML"}.get(path.suffix.lower(), "JSON")
    try:
        if form == "JSON":
            document = json.loads(text, object_pairs_hook=_unique)
        else:
            document = parse_yaml(text) if form == "YAML" else tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(
            f"The {kind} {path} is not valid {form}: {error}. {_RULES[form]}."
        ) from None
    if "\ufffd" in repr(document):
        raise UsageError(f"The {kind} {path} is not text in UTF-8 or UTF-16. Save it as UTF-8.")
    return document
