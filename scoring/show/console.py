"""A scoreboard as text."""

from collections.abc import Callable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from algoray.scoring.rank.scoreboard import Entrant, Scoreboard
from algoray.scoring.show import partial, tables
from algoray.scoring.show.spelling import spell_cost, spell_result


def print_scoreboard(board: Scoreboard) -> None:
    """Print the times and the ranking, then what was skipped and what to bear in mind."""
    # Names are users' text, so nothing in them is markup.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    rows = tables.in_order(board)

    def show(columns: dict[str, list[str]], shown: Sequence[Entrant]) -> None:
        for table in _pages([row.name for row in shown], columns, console.width):
            console.print(table)

    def each(cell: Callable[[Entrant, str], str]) -> dict[str, list[str]]:
        return {name: [cell(row, name) for row in rows] for name in board.workloads}

    how: str = "the sweep's objective" if board.objective_ranks else board.by
    if not board.group.development:
        how += f" and the {board.method} method"
    console.print(f"{board.title}, by {how}", style="bold")
    what = "Time to target, with the steps in brackets"
    what = what if board.by == "seconds" else f"{board.by.capitalize()} to target"
    console.print(" ".join([f"{what}.", *tables.marks_legend(board)]), soft_wrap=True)
    show(each(lambda row, name: _result(board, row, name)), rows)
    if tables.shows_scores(board):
        console.print(f"Lower bounds: the {board.by} at the evaluation before the target was seen.")
        show(each(lambda row, name: _lower_bound(board, row, name)), rows)
    if workloads := board.compared_by_metric:
        own = [row for row in rows if not row.published]
        console.print(tables.metric_legend(board), soft_wrap=True)
        titles = {name: f"{name}: {tables.metric_name(board, name)}" for name in workloads}
        show(
            {
                title: [tables.metric_cell(row, name) for row in own]
                for name, title in titles.items()
            },
            own,
        )
    if columns := tables.ranking_columns(board, rows):
        console.print(_ranking(board, rows, columns))
    for reason, paths in board.group.skipped_by_reason().items():
        console.print(f"Skipped ({reason}):", style="dim", soft_wrap=True)
        lines = [*paths[:5], *[f"and {len(paths) - 5} more; --json lists all"] * (len(paths) > 5)]
        for line in lines:
            console.print(f"  {line}", style="dim", soft_wrap=True)
    for note in board.notes:
        console.print(f"Note: {note}", soft_wrap=True)
    for warning in board.warnings:
        console.print(f"Warning: {warning}", style="yellow", soft_wrap=True)
    # These come last, since they are the answer that the owner of a partial run is after.
    for header, cells, caption in partial.claims(board).values():
        console.print(_table(header, cells, left=header[0]))
        console.print(caption, soft_wrap=True)


def _result(board: Scoreboard, row: Entrant, workload: str) -> str:
    result = row.results.get(workload)
    text = spell_result(result, board.by)
    if result and result.steps is not None and board.by == "seconds":
        text += f" s ({result.steps:,.0f})"
    return text + tables.cell_marks(row, workload)


def _lower_bound(board: Scoreboard, row: Entrant, workload: str) -> str:
    result = row.results.get(workload)
    return spell_cost(result.lower, board.by) if result and result.median else ""


def _table(names: list[str], rows: list[list[str]], left: str = "submission") -> Table:
    columns = [
        Column(name, justify="left" if name in (left, "") else "right", overflow="fold")
        for name in names
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    for row in rows:
        table.add_row(*row)
    return table


def _ranking(board: Scoreboard, rows: Sequence[Entrant], figures: dict[str, list[str]]) -> Table:
    columns = {title: cells for title, cells in figures.items() if title.startswith("rank")}
    columns["submission"] = [row.name for row in rows]
    columns |= figures
    if tables.shows_scores(board) and any(row.interval for row in rows):
        columns["95% interval"] = [
            "{:.4f} to {:.4f}".format(*row.interval) if row.interval else "none" for row in rows
        ]
    columns[""] = [", ".join(row.mark_names) for row in rows]
    return _table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)])


def _pages(names: list[str], columns: dict[str, list[str]], width: int) -> list[Table]:
    """Return as many tables as it takes to fit every column without cutting a number."""
    pages: list[dict[str, list[str]]] = []
    free = 0
    for title, cells in columns.items():
        needed = max(map(len, [title, *cells])) + 2
        if needed > free:
            pages.append({})
            free = width - max(map(len, ["submission", *names])) - 2
        pages[-1][title] = cells
        free -= needed
    return [
        _table(
            ["submission", *page], [list(row) for row in zip(names, *page.values(), strict=True)]
        )
        for page in pages
    ]
