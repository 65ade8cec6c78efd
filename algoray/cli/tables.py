"""Printing a table of plain text."""

from collections.abc import Iterable, Sequence


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print aligned columns; nothing is cut off, so that the output can be searched."""
    cells = [list(header), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def shown_state(state: str, standing: str) -> str:
    """Return the word for a trial; one that is void or cut short has not missed."""
    is_no_result = standing == "void" or (state, standing) == ("missed", "cut_short")
    return standing.replace("_", " ") if is_no_result else state
