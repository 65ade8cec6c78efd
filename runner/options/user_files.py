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

    def construct_number(self, node: Any) -> int | float | str:
        # YAML 1.1 takes 010 for eight and 1:30 for ninety, whatever the unit.
        if ":" in node.value:
            return str(node.value)
        if node.tag.endswith("float"):
            return self.construct_yaml_float(node)
        decimal = re.fullmatch(r"[-+]?[\d_]+", node.value)
        return int(node.value.replace("_", "")) if decimal else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_number)
_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.construct_number)
_Loader.add_implicit_resolver("tag:yaml.org,2002:int", re.compile(r"^0\d+$"), ["0"])


# YAML 1.1 takes 1e-3 for text, which nobody who types a learning rate means.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float",
    re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"),
    list("-+0123456789."),
)


_SLIPS = (
    (r"\A\s*\Z", "it is empty"),
    (r"^ *```", "it has a Markdown fence (```)"),
    (r"[\u201c\u201d\u2018\u2019]", "it has curly quotes"),
    (r"\u00a0", "it has a no-break space"),
)
_JSON_SLIPS = (
    (r"^[ \t]*(//|/\*|#)|\s//", "JSON allows no comments, though a .yaml file does"),
    (r",\s*[\]}]", "JSON allows no comma before a closing bracket"),
    (r"[{,]\s*'|:\s*(True|False|None)\b", "JSON wants double quotes, and true, false and null"),
    (r"\A\s*(- )?\w+:", "this looks like YAML, which needs a name that ends in .yaml"),
)


def _cause(error: Exception, text: str) -> str:
    """Return the parser's complaint on one line, with the slip that is likely behind it."""
    complaint, slips = str(error), list(_SLIPS)
    if isinstance(error, json.JSONDecodeError):
        complaint = f"{error.msg} at line {error.lineno}, column {error.colno}"
        slips += _JSON_SLIPS
    elif isinstance(error, yaml.MarkedYAMLError) and error.problem_mark:
        complaint = f"{error.problem} at line {error.problem_mark.line + 1}"
        slips.append((r"^ *\t", "YAML is indented with spaces, not tabs"))
    elif isinstance(error, UnicodeError):
        return "it is not text in UTF-8 or UTF-16"
    found = (slip for pattern, slip in slips if re.search(pattern, text, re.MULTILINE))
    return f"{complaint} ({slip})" if (slip := next(found, None)) else complaint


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
    suffix, text = path.suffix.lower(), ""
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
            f"The {kind} {path} is not valid {form}: {_cause(error, text)}. "
            "Correct it and run again."
        ) from None
