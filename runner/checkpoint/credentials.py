"""Keeping the environment's keys and tokens out of checkpoints, which people share.

A text that holds one is stored with the variable's name in its place, and a resume reads the
variable again.
"""

import os
import re
from collections.abc import Callable, Sequence

from algoray.runner.errors import UsageError

# What marks such a text among a pickle's persistent ids.
FROM_ENVIRONMENT = "#environment"
_NAME = re.compile(r"(?:^|_)(?:(?:API)?KEY|TOKEN|SECRET|PASS(?:WORD|WD)?|WEBHOOK)(?:_|$)", re.I)
# A plain word, as in SORT_KEY=learning_rate, may well stand in a state for another reason.
_VALUE = re.compile(r"(?=.*\d)(?=.*[A-Za-z])\S{12,}")


class Credentials:
    """Those that the environment holds now."""

    def __init__(self) -> None:
        self._variables = {
            value: name
            for name, value in sorted(os.environ.items())
            if _NAME.search(name) and _VALUE.fullmatch(value)
        }
        longest_first = sorted(self._variables, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    def pieces_of(self, text: str) -> list[str] | None:
        """Return pieces of the text and variables' names in turns, or None if it holds none."""
        if not self._variables or len(pieces := self._pattern.split(text)) == 1:
            return None
        pieces[1::2] = [self._variables[value] for value in pieces[1::2]]
        return pieces


def restored(pieces: Sequence[str]) -> str:
    return _joined(pieces, _variable)


def with_placeholders(pieces: Sequence[str]) -> str:
    """Return the text for a reader who need not have the credentials.

    >>> with_placeholders(["Bearer ", "HF_TOKEN", ""])
    'Bearer ${HF_TOKEN}'
    """
    return _joined(pieces, lambda name: "${" + name + "}")


def _joined(pieces: Sequence[str], value_of: Callable[[str], str]) -> str:
    filled = list(pieces)
    filled[1::2] = map(value_of, pieces[1::2])
    return "".join(filled)


def _variable(name: str) -> str:
    if name not in os.environ:
        raise UsageError(
            f"Cannot resume: your code kept the value of {name}, which checkpoints leave out, and "
            "that variable is not set now. Set it, and resume again."
        )
    return os.environ[name]
