"""A scoreboard as text."""

from collections.abc import Callable, Sequence

from rich import box
from rich.console import Console
from rich.table import Column, Table

from algoray.scoring.rank.scoreboard import Scoreboard, Standing
from algoray.scoring.show import tables
from algoray.scoring.show.wording import spell_cost, spell_result, spell_seeds


def print_scoreboard(board: Scoreboard) -> None:
    """Print the times and the ranking, then what was skipped and what to bear in mind."""
    # Names are users' text, so nothing in them is markup.
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 200
    rows = tables.in_order(board)

    def show(columns: dict[str, list[str]], shown: Sequence[Standing]) -> None:
        for table in _pages([row.name for row in shown], columns, console.width):
            console.print(table)

    def each(cell: Callable[[Standing, str], str]) -> dict[str, list[str]]:
        return {name: [cell(row, name) for row in rows] for name in board.workloads}

    console.print(f"{board.title}, by {board.by} and the {board.method} method", style="bold")
    what = "Time to target, with the steps in brackets"
    what = what if board.by == "seconds" else f"{board.by.capitalize()} to target"
    console.print(" ".join([f"{what}.", *tables.marks_legend(board)]), soft_wrap=True)
    show(each(lambda row, name: _result(board, row, name)), rows)
    if board.reached:
        console.print(f"Lower bounds: the {board.by} at the evaluation before the target was seen.")
        show(each(lambda row, name: _lower_bound(board, row, name)), rows)
    if workloads := board.compared_by_metric:
        own = [row for row in rows if "published" not in row.marks]
        console.print(tables.metric_legend(board), soft_wrap=True)
        titles = {name: f"{name}: {tables.metric_name(board, name)}" for name in workloads}
        show({title: [_metric(row, name) for row in own] for name, title in titles.items()}, own)
    console.print(_ranking(board, rows))
    for reason, paths in board.group.skipped_by_reason().items():
        console.print(f"Skipped ({reason}):", style="dim", soft_wrap=True)
        lines = [*paths[:5], *[f"and {len(paths) - 5} more; --json lists all"] * (len(paths) > 5)]
        for line in lines:
            console.print(f"  {line}", style="dim", soft_wrap=True)
    for note in board.notes:
        console.print(f"Note: {note}", soft_wrap=True)
    for warning in board.warnings:
        console.print(f"Warning: {warning}", style="yellow", soft_wrap=True)


def _result(board: Scoreboard, row: Standing, workload: str) -> str:
    result = row.results.get(workload)
    text = spell_result(result, board.by)
    if result and result.steps is not None and board.by == "seconds":
        text += f" s ({result.steps:,.0f})"
    return text + tables.cell_marks(row, workload)


def _lower_bound(board: Scoreboard, row: Standing, workload: str) -> str:
    result = row.results.get(workload)
    return spell_cost(result.lower, board.by) if result and result.median else ""


def _metric(row: Standing, workload: str) -> str:
    seeds = row.seeds.get(workload)
    return spell_seeds(seeds) + (f" ({len(seeds.trials)})" if seeds else "")


def _table(names: list[str], rows: list[list[str]]) -> Table:
    left = ("submission", "")
    columns = [
        Column(name, justify="left" if name in left else "right", overflow="fold") for name in names
    ]
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 0, 0, 1))
    for row in rows:
        table.add_row(*row)
    return table


def _ranking(board: Scoreboard, standings: Sequence[Standing]) -> Table:
    ranked = [f"rank by {by}" for by in board.ranks] if len(board.ranks) > 1 else ["rank"]
    rows = [
        [
            *(str(ranks.get(row.name, "none")) for ranks in board.ranks.values()),
            row.name,
            f"{row.score:.4f}",
            "{:.4f} to {:.4f}".format(*row.interval) if row.interval else "none",
            *([f"{1 / row.relative_time:.3f}x"] if row.relative_time else []),
            ", ".join(row.marks),
        ]
        for row in standings
    ]
    names = [*ranked, "submission", "score", "95% interval"]
    return _table([*names, *["speedup"] * bool(board.reference), ""], rows)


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
