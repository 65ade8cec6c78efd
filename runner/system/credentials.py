"""Keeping the environment's keys and tokens out of a trial's folder, which people share.

A text that holds one is stored with the variable's name in its place. A resume reads the variable
again.
"""

import os
import re
from collections.abc import Callable, Sequence
from typing import Any

from algoray.runner.errors import UsageError

# What marks such a text among a pickle's persistent ids.
FROM_ENVIRONMENT = "#environment"
_NAME = re.compile(r"(?:^|_)(?:(?:API)?KEY|TOKEN|SECRET|PASS(?:WORD|WD)?|WEBHOOK)(?:_|$)", re.I)
_PLACES = ("_DIR", "_FILE", "_PATH")
# A plain word, as in SORT_KEY=learning_rate, may well stand in a state for another reason.
_VALUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\S{12,}|\S{20,}")


class Credentials:
    """Those that the environment holds now."""

    def __init__(self) -> None:
        self._variables = {
            value: name
            for name, value in sorted(os.environ.items())
            if _NAME.search(name) and not name.upper().endswith(_PLACES) and _VALUE.fullmatch(value)
        }
        longest_first = sorted(self._variables, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def pieces_of(self, text: str | bytes) -> list[Any] | None:
        """Return pieces of the text and variables' names in turns, or None if it holds none."""
        if not self._variables or len(pieces := self._pattern.split(os.fsdecode(text))) == 1:
            return None
        pieces[1::2] = [self._variables[value] for value in pieces[1::2]]
        if isinstance(text, bytes):
            pieces[::2] = map(os.fsencode, pieces[::2])
        return pieces

    def hidden_in(self, value: Any) -> Any:
        """Return a value that JSON can hold, with placeholders in its texts."""
        if isinstance(value, dict):
            return {name: self.hidden_in(each) for name, each in value.items()}
        if isinstance(value, list):
            return [self.hidden_in(each) for each in value]
        pieces = self.pieces_of(value) if isinstance(value, str) else None
        return with_placeholders(pieces) if pieces else value


def restored(pieces: Sequence[Any]) -> str | bytes:
    return _joined(pieces, _variable)


def with_placeholders(pieces: Sequence[Any]) -> str | bytes:
    """Return the text for a reader who need not have the credentials.

    >>> with_placeholders(["Bearer ", "HF_TOKEN", ""])
    'Bearer ${HF_TOKEN}'
    """
    return _joined(pieces, lambda name: "${" + name + "}")


def _joined(pieces: Sequence[Any], value_of: Callable[[str], str]) -> str | bytes:
    filled = list(pieces)
    filled[1::2] = map(value_of, pieces[1::2])
    return b"".join(map(os.fsencode, filled)) if isinstance(pieces[0], bytes) else "".join(filled)


def _variable(name: str) -> str:
    if name not in os.environ:
        raise UsageError(
            f"Cannot resume: your code kept the value of {name}, which checkpoints leave out, and "
            "that variable is not set now. Set it, and resume again."
        )
    return os.environ[name]
