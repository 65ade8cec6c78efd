"""A scoreboard as text."""

import math

from rich import box
from rich.console import Console
from rich.table import Column, Table

from algoray.scoring.scoreboard import Scoreboard


def spell_seconds(time_s: float) -> str:
    """Return a time with the digits that matter, or "miss".

    >>> [spell_seconds(time_s) for time_s in (0.4321, 43.21, 4321.5, math.inf)]
    ['0.43', '43.2', '4,322', 'miss']
    """
    if time_s == math.inf:
        return "miss"
    return f"{time_s:,.{2 if time_s < 10 else 1 if time_s < 1000 else 0}f}"


def print_scoreboard(board: Scoreboard) -> None:
    """Print the times and the ranking, then what was skipped and what to bear in mind."""
    # Names are users' text, so nothing in them is markup.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    console.print(f"{board.title}, by the {board.method} method", style="bold")
    console.print("Time to target, with the steps in brackets:")
    for table in (*_times(board, console.width), _ranking(board)):
        console.print(table)
    for reason, paths in board.group.skipped_by_reason().items():
        console.print(f"Skipped ({reason}):", style="dim", soft_wrap=True)
        lines = [*paths[:5], *[f"and {len(paths) - 5} more; --json lists all"] * (len(paths) > 5)]
        for line in lines:
            console.print(f"  {line}", style="dim", soft_wrap=True)
    for note in board.notes:
        console.print(f"Note: {note}", soft_wrap=True)
    for warning in board.warnings:
        console.print(f"Warning: {warning}", style="yellow", soft_wrap=True)


def _table(names: list[str], rows: list[list[str]]) -> Table:
    left = ("submission", "")
    columns = [
        Column(name, justify="left" if name in left else "right", overflow="fold") for name in names
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    for row in rows:
        table.add_row(*row)
    return table


def _ranking(board: Scoreboard) -> Table:
    names = ["rank", "submission", "score", "95% interval"]
    rows = [
        [
            str(row.rank),
            row.name,
            f"{row.score:.4f}",
            "{:.4f} to {:.4f}".format(*row.interval) if row.interval else "none",
            *([f"{1 / row.relative_time:.3f}x"] if row.relative_time else []),
            ", ".join(row.marks),
        ]
        for row in board.standings
    ]
    return _table([*names, *["speedup"] * bool(board.reference), ""], rows)


def _times(board: Scoreboard, width: int) -> list[Table]:
    """Return as many tables as it takes to fit every workload without cutting a number."""
    names = [row.name for row in board.standings]
    pages: list[dict[str, list[str]]] = []
    free = 0
    for workload in board.workloads:
        cells = []
        for result in (row.results.get(workload) for row in board.standings):
            steps = f" s ({result.steps:,.0f})" if result and result.steps is not None else ""
            cells.append(spell_seconds(result.time_s) + steps if result else "not run")
        needed = max(map(len, [workload, *cells])) + 2
        if needed > free:
            pages.append({})
            free = width - max(map(len, ["submission", *names])) - 2
        pages[-1][workload] = cells
        free -= needed
    return [
        _table(
            ["submission", *page], [list(row) for row in zip(names, *page.values(), strict=True)]
        )
        for page in pages
    ]
