"""Numbers as spreadsheets write them: with decimal commas, thousands marks and blanks."""

import re
from collections.abc import Iterable

from algoray.scoring.read.errors import UnreadableError

# Windows-1252's dashes and its space between thousands arrive as U+FFFD.
_BLANKS = {"", "na", "n/a", "#n/a", "null", "none", "-", "--", "\u2013", "\u2014", "\ufffd"}
_SPACES = "' \u00a0\u2009\u202f\ufffd"
_OTHER = {".": ",", ",": "."}
# 1.200 may be one and a fifth, or twelve hundred.
_EITHER = r"[1-9]\d{0,2}[.,]\d{3}$"
_SIGN = r"(?m)^[-+\u2212]?"
_PROOF = {
    mark: re.compile(
        rf"{_SIGN}(?:(?!{_EITHER})(?:\d+[{other}{_SPACES}])*\d*[{mark}]\d+(?:[eE][-+]?\d+)?"
        rf"|[1-9]\d{{0,2}}(?:[{other}]\d{{3}}){{2,}})$"
    )
    for mark, other in _OTHER.items()
}
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}(?:[{other}{_SPACES}]\d{{3}})+(?:[{mark}]\d*)?")
    for mark, other in _OTHER.items()
}


def decimal_mark(cells: Iterable[str], delimiter: str) -> str:
    """Return the one decimal mark of a file's numbers, or refuse to guess.

    >>> decimal_mark(["1.200", "0,5"], ";")
    ','
    """
    text = "\n".join(cell.strip() for cell in cells)
    proofs = {mark: found[0] for mark, proof in _PROOF.items() if (found := proof.search(text))}
    if len(proofs) > 1:
        raise UnreadableError(
            f"it mixes decimal points ({proofs['.']}) and decimal commas ({proofs[',']}); "
            "write every number in one way"
        )
    doubt = None if proofs else re.search(_SIGN + _EITHER, text)
    if doubt and (delimiter != "," or "," in doubt[0]):
        raise UnreadableError(
            f"no number shows whether {doubt[0]} has decimals or thousands; "
            "save it with commas between cells and decimal points"
        )
    return next(iter(proofs), ".")


def number(line: int, cell: str, column: str, mark: str) -> float | None:
    """Return the number in a cell, or None if the cell is blank."""
    text = cell.strip().replace("\u2212", "-")
    if text.lower() in _BLANKS:
        return None
    if _GROUPED[mark].fullmatch(text):
        text = re.sub(rf"[{_OTHER[mark]}{_SPACES}]", "", text)
    try:
        if _OTHER[mark] not in text:
            return float(text.replace(mark, "."))
    except ValueError:
        pass
    raise UnreadableError(
        f"line {line} has {cell!r:.40} under {column}; write a plain number, such as 1234{mark}5"
    )
