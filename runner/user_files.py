"""Reading the JSON and YAML files that people write by hand."""

import codecs
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from algoray.runner.errors import UsageError

LIMIT_BYTES = 1 << 20


def decode(raw: bytes) -> str:
    """Return the text of a file as editors, PowerShell and spreadsheets save it."""
    if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return raw.decode("utf-16")
    try:
        return raw.decode("utf-8-sig")
    except UnicodeDecodeError:
        return raw.decode("cp1252")


def _unique(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key!r} is given twice")
        found[key] = value
    return found


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        _unique((key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        return super().construct_mapping(node, deep)


# YAML 1.1 takes 1e-3 for text, which nobody who types a learning rate means.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+0123456789."),
)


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
    suffix = path.suffix.lower()
    try:
        text = decode(raw)
        if suffix in (".yaml", ".yml"):
            return yaml.load(text, _Loader)
        if suffix == ".toml":
            import tomllib

            return tomllib.loads(text)
        return json.loads(text, object_pairs_hook=_unique)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        form = {".yaml": "YAML", ".yml": "YAML", ".toml": "TOML"}.get(suffix, "JSON")
        raise UsageError(
            f"The {kind} {path} is not valid {form}: {error}. Correct it and run again."
        ) from None
