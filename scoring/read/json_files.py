"""Reading the JSON files of a results folder."""

import json
from pathlib import Path
from typing import Any

from algoray.runner.options.user_files import decode
from algoray.scoring.read.errors import UnreadableError


def read_object(path: Path | str) -> dict[str, Any]:
    """Return the JSON object in a file."""
    try:
        with open(path, "rb") as file:  # noqa: PTH123 (thousands are read, and Path is slow)
            content = json.loads(decode(file.read()))
    except (OSError, ValueError, RecursionError) as error:
        raise UnreadableError(f"it is not readable JSON: {error}") from None
    if not isinstance(content, dict):
        raise UnreadableError("it is not a JSON object")
    return content
