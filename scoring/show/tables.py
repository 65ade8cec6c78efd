"""A scoreboard as one table, for a spreadsheet, a Markdown page or a paper."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal

from algoray.runner.errors import unknown
from algoray.scoring.rank.scoreboard import Scoreboard, Standing
from algoray.scoring.read.layout import printable
from algoray.scoring.show.wording import spell_result, spell_seeds

Format = Literal["csv", "markdown", "latex"]

_LATEX = {character: rf"\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these would be read as part of the line break before it.
    "[": "{[}",
    "*": "{*}",
    "±": r"$\pm$",
}


def format_table(board: Scoreboard, form: str) -> str:
    """Return the table of a scoreboard in one of the formats."""
    writers: dict[str, Callable[[Scoreboard], str]] = {
        "csv": _csv,
        "markdown": _markdown,
        "latex": _latex,
    }
    if form not in writers:
        raise unknown("format", form, writers)
    return printable(writers[form](board))


def csv_text(rows: Iterable[Sequence[object]]) -> str:
    """Return rows as CSV, in which users' text cannot become a formula and NaN is empty."""

    def cell(value: object) -> object:
        if isinstance(value, str) and re.match(r"[=+\-@\t\r]", value):
            return f"'{value}"
        return "" if isinstance(value, float) and math.isnan(value) else value

    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(cell, row) for row in rows)
    return printable(text.getvalue())


def in_order(board: Scoreboard) -> list[Standing]:
    """Return the rows by rank, and those that share one by their first workload's best metric."""
    workload = next(iter(board.compared_by_metric), "")
    target = board.group.target(workload)
    sign = -1 if target and target.higher_is_better else 1

    def place(row: Standing) -> tuple[int, float]:
        return row.rank, sign * row.seeds[workload].mean if workload in row.seeds else math.inf

    return sorted(board.standings, key=place) if workload else board.standings


def metric_name(board: Scoreboard, workload: str) -> str:
    target = board.group.target(workload)
    return f"best {target.metric if target else 'metric'}"


def _csv(board: Scoreboard) -> str:
    def cells(row: Standing) -> dict[str, object]:
        low, high = row.interval or (None, None)
        found: dict[str, object] = {"submission": row.name, "rank": row.rank, "score": row.score}
        found |= {"interval_low": low, "interval_high": high}
        for by, ranks in board.ranks.items() if len(board.ranks) > 1 else ():
            found[f"rank_by_{by}"] = ranks.get(row.name)
        if row.relative_time:
            found["speedup"] = 1 / row.relative_time
        for name in board.workloads:
            result, seeds = row.results.get(name), row.seeds.get(name)
            found[f"{name} {board.by}"] = result.cost if result and not result.pending else None
            found[f"{name} lower bound"] = result.lower if result and result.median else None
            found[f"{name} {metric_name(board, name)}"] = seeds and seeds.mean
            found[f"{name} std"] = seeds and seeds.deviation
            found[f"{name} seeds"] = seeds and len(seeds.trials)
        return found | {"marks": "; ".join(row.marks), "unsound": "; ".join(row.unsound)}

    rows = [cells(row) for row in in_order(board)]
    return csv_text([list(rows[0]), *(list(row.values()) for row in rows)])


def _cells(board: Scoreboard) -> tuple[list[list[str]], list[str]]:
    """Return the header and rows of a table for reading, and the sentences that explain it."""
    rows = in_order(board)
    columns = {"submission": [row.name for row in rows]}
    legend = []
    if board.reached:
        for by, ranks in board.ranks.items():
            title = f"rank by {by}" if len(board.ranks) > 1 else "rank"
            columns[title] = [str(ranks.get(row.name, "none")) for row in rows]
        columns["score"] = [f"{row.score:.4f}" for row in rows]
        if board.reference:
            columns["speedup"] = [f"{1 / (row.relative_time or 1):.3f}" for row in rows]
        legend.append(f"{board.by.capitalize()} to target are those of the median study.")
    by_metric = board.compared_by_metric
    for name in board.workloads:
        if board.reached:
            columns[f"{name} ({board.by})"] = [
                spell_result(row.results.get(name), board.by) + cell_marks(row, name)
                for row in rows
            ]
        if name in by_metric:
            columns[f"{name}: {metric_name(board, name)}"] = [
                spell_seeds(seeds)
                + (f" ({len(seeds.trials)}){cell_marks(row, name)}" if seeds else "")
                for row in rows
                for seeds in [row.seeds.get(name)]
            ]
    if by_metric:
        legend.append(metric_legend(board))
    legend += marks_legend(board)
    legend += [f"{r.name} may score too low." for r in rows if "may be too low" in r.marks]
    return [list(columns), *map(list, zip(*columns.values(), strict=True))], legend


def metric_legend(board: Scoreboard) -> str:
    """Return what the best validation values mean."""
    seeds = (r.seeds[w] for w in board.compared_by_metric for r in board.own if w in r.seeds)
    stopped = any(trial.ended_by == "target" for found in seeds for trial in found.trials)
    return (
        "Best validation values are the mean ± the standard deviation over seeds, whose number is "
        "in brackets."
    ) + " Some trials stopped at the target, and might have improved further." * stopped


def cell_marks(row: Standing, workload: str) -> str:
    """Return the signs that follow a result: ? if it is not final, ! if it is unsound."""
    result = row.results.get(workload)
    return " ?" * bool(result and result.unsettled) + " !" * (workload in row.unsound)


def marks_legend(board: Scoreboard) -> list[str]:
    """Return what the signs that occur mean."""
    used = "".join(cell_marks(row, name) for row in board.standings for name in row.results)
    meanings = {"?": "a result that is not final", "!": "a published result that is unsound"}
    return [f"{sign} marks {meaning}." for sign, meaning in meanings.items() if sign in used]


def _markdown(board: Scoreboard) -> str:
    def text(cell: str) -> str:
        # An underscore inside a word starts no emphasis.
        special = r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])"
        return re.sub(special, r"\\\g<0>", " ".join(cell.split()))

    (header, *rows), legend = _cells(board)
    lines = [f"| {' | '.join(map(text, row))} |" for row in (header, *rows)]
    lines.insert(1, f"| --- |{' ---: |' * (len(header) - 1)}")
    return "\n".join([*lines, "", text(" ".join(legend))]).rstrip() + "\n"


def _latex(board: Scoreboard) -> str:
    def line(row: list[str]) -> str:
        cells = (" ".join(cell.split()).translate(str.maketrans(_LATEX)) for cell in row)
        return " & ".join(cells) + r" \\"

    (header, *rows), legend = _cells(board)
    comments = [f"% {' '.join(sentence.replace('±', '+/-').split())}" for sentence in legend]
    body = [r"\hline", line(header), r"\hline", *map(line, rows), r"\hline"]
    opening = rf"\begin{{tabular}}{{l{'r' * (len(header) - 1)}}}"
    return "\n".join([*comments, opening, *body, r"\end{tabular}"]) + "\n"
