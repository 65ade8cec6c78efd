"""A scoreboard as one table, for a spreadsheet, a Markdown page or a paper."""

import csv
import io
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from algoray.runner.errors import unknown
from algoray.scoring.rank import caveats
from algoray.scoring.rank.marks import SIGNS, explained
from algoray.scoring.rank.scoreboard import Entrant, Scoreboard
from algoray.scoring.rank.times import WorkloadTime
from algoray.scoring.read.layout import printable
from algoray.scoring.show import partial
from algoray.scoring.show.spelling import spell_result, spell_seeds, spell_speedup
from algoray.scoring.versions import Measure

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
    "≥": r"$\geq$",
    "≤": r"$\leq$",
}


def format_table(board: Scoreboard, form: str) -> str:
    """Return the table of a scoreboard in one of the formats."""
    writers: dict[str, Callable[[Scoreboard], str]] = {
        "csv": _csv,
        "markdown": lambda board: "\n".join(map(as_markdown, _texts(board))),
        "latex": lambda board: "\n".join(map(as_latex, _texts(board))),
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


def in_order(board: Scoreboard) -> list[Entrant]:
    """Return the rows by rank, and those that share one by their first workload's metric."""
    workload = next(iter(board.compared_by_metric), "")
    objective = board.group.objective(workload)

    def place(row: Entrant) -> tuple[float, bool, float]:
        rank = board.objective_ranks.get(row.name, math.inf) if board.objective_ranks else row.rank
        mean = row.seeds[workload].mean if objective and workload in row.seeds else None
        return rank, not row.ranked, objective.badness(mean) if objective else 0.0

    return sorted(board.entrants, key=place)


def metric_name(board: Scoreboard, workload: str) -> str:
    return str(board.group.objective(workload) or "best metric")


def shows_scores(board: Scoreboard) -> bool:
    """Say whether scores rank the rows; beside a sweep's objective they might name another."""
    return board.reached and not board.objective_ranks


def ranking_columns(board: Scoreboard, rows: Sequence[Entrant]) -> dict[str, list[str]]:
    """Return the ranks, the scores and the speedups, as text."""
    columns = {}
    if ranks := board.objective_ranks:
        columns["rank"] = [str(ranks.get(row.name, "none")) for row in rows]
    if shows_scores(board):
        for by in board.ranks:
            title = f"rank by {by}" if len(board.ranks) > 1 else "rank"
            columns[title] = [spell_rank(board, row, by) for row in rows]
        columns["score"] = [spell_score(board, row) for row in rows]
    if board.reference:
        columns["speedup"] = [spell_speedup(row.speedup) for row in rows]
    return columns


def spell_rank(board: Scoreboard, row: Entrant, by: Measure) -> str:
    """Return a rank; what a partial run has yet to run would count against it as missed."""
    if not (row.ranked and row.name in board.ranks[by]):
        return "none"
    return "open" if board.is_rank_open(row, by) else str(board.ranks[by][row.name])


def spell_score(board: Scoreboard, row: Entrant) -> str:
    """Return a score with the signs of the results on which it rests."""
    if not row.ranked:
        return "none"
    signs = {mark.sign for mark in row.marks if mark.workload in (None, *board.group.scored)}
    score = f"{row.score:.4f} so far" if board.is_partial(row) else f"{row.score:.4f}"
    return score + "".join(f" {sign}" for sign in SIGNS if sign in signs)


def _csv(board: Scoreboard) -> str:
    def cells(row: Entrant) -> dict[str, object]:
        low, high = row.interval or (None, None)
        settled_ranks = {
            by: ranks.get(row.name) if row.ranked and not board.is_rank_open(row, by) else None
            for by, ranks in board.ranks.items()
        }
        rank = settled_ranks[board.by]
        if board.objective_ranks and row.ranked:
            rank = board.objective_ranks.get(row.name)
        found: dict[str, object] = {"submission": row.name, "rank": rank}
        found["score"] = row.score if row.ranked else None
        found |= {"interval_low": low, "interval_high": high}
        if len(settled_ranks) > 1:
            found |= {f"rank_by_{by}": settled for by, settled in settled_ranks.items()}
        if row.speedup:
            found["speedup"] = row.speedup.exact or spell_speedup(row.speedup)
        for name in board.workloads:
            result, seeds = row.results.get(name), row.seeds.get(name)
            found[f"{name} {board.by}"] = cost_cell(result)
            found[f"{name} lower bound"] = result.lower if result and result.median else None
            found[f"{name} {metric_name(board, name)}"] = seeds and seeds.mean
            found[f"{name} std"] = seeds and seeds.deviation
            found[f"{name} seeds"] = seeds and len(seeds.trials)
        if board.outlooks:
            found |= partial.csv_cells(board.outlooks.get(row.name))
        found["marks"] = "; ".join(row.mark_names)
        found["unsound"] = "; ".join(row.marked("unsound"))
        return found | {"reasons": " ".join(explained({row.name: row.marks}))}

    rows = [cells(row) for row in in_order(board)]
    return csv_text([list(rows[0]), *(list(row.values()) for row in rows)])


def cost_cell(result: WorkloadTime | None) -> float | str | None:
    """Return a cost for a CSV file: a number only where it is exact, and infinity for a miss."""
    if result is None or result.void:
        return None
    if result.least is None:
        return result.cost
    if result.median:
        return f"<= {result.cost}"
    return f"> {result.least}" if result.least else None


class TextTable(NamedTuple):
    """A table for reading: what explains it, and what must be printed with it."""

    header: list[str]
    rows: list[list[str]]
    legend: list[str]
    footnotes: list[str]


def _texts(board: Scoreboard) -> list[TextTable]:
    claims = partial.claims(board).values()
    return [_text(board), *(TextTable(header, rows, [], [note]) for header, rows, note in claims)]


def _text(board: Scoreboard) -> TextTable:
    rows = in_order(board)
    columns = {"submission": [row.name for row in rows], **ranking_columns(board, rows)}
    legend = []
    if board.reached:
        legend.append(f"{board.by.capitalize()} to target are those of the median study.")
    by_metric = board.compared_by_metric
    for name in board.workloads:
        if name in by_metric and board.objective_ranks:
            columns[f"{name}: {metric_name(board, name)}"] = [metric_cell(r, name) for r in rows]
        if board.reached or name not in by_metric:
            columns[f"{name} ({board.by})"] = [
                spell_result(row.results.get(name), board.by) + cell_marks(row, name)
                for row in rows
            ]
        if name in by_metric:
            columns[f"{name}: {metric_name(board, name)}"] = [metric_cell(r, name) for r in rows]
    if by_metric:
        legend.append(metric_legend(board))
    legend += map(printable, caveats.about_conditions(board.group))
    if board.shared_departures:
        legend.append(f"All depart from the rules: {'; '.join(board.shared_departures)}.")
    cells = [list(row) for row in zip(*columns.values(), strict=True)]
    return TextTable(list(columns), cells, legend, [*marks_legend(board), *board.reasons])


def metric_cell(row: Entrant, workload: str) -> str:
    """Return the mean over seeds with their number, and the signs of its marks."""
    seeds = row.seeds.get(workload)
    count = f" ({len(seeds.trials)})" if seeds else ""
    return spell_seeds(seeds) + count + cell_marks(row, workload)


def metric_legend(board: Scoreboard) -> str:
    """Return what the metrics' cells hold."""
    seeds = (r.seeds[w] for w in board.compared_by_metric for r in board.own if w in r.seeds)
    stopped = any(trial.ended_by == "target" for found in seeds for trial in found.trials)
    legend = (
        "Metrics are the mean ± the standard deviation over seeds, whose number is in brackets."
    )
    if stopped:
        legend += " Some trials stopped at the target, and might have improved further."
    return legend


def cell_marks(row: Entrant, workload: str) -> str:
    """Return the signs that follow a result."""
    signs = {mark.sign for mark in row.marks if mark.workload == workload}
    return "".join(f" {sign}" for sign in SIGNS if sign in signs)


def marks_legend(board: Scoreboard) -> list[str]:
    """Return what the signs that occur mean."""
    used = {mark.sign for row in board.entrants for mark in row.marks}
    return [f"{sign} marks {meaning}." for sign, meaning in SIGNS.items() if sign in used]


def markdown_text(text: str) -> str:
    """Return users' text as one line of Markdown, in which nothing is markup."""
    # An underscore inside a word starts no emphasis.
    special = r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(special, r"\\\g<0>", " ".join(text.split()))


def as_markdown(table: TextTable) -> str:
    text = markdown_text
    header, rows, legend, footnotes = table
    lines = [f"| {' | '.join(map(text, row))} |" for row in (header, *rows)]
    lines.insert(1, f"| --- |{' ---: |' * (len(header) - 1)}")
    lines += ["", text(" ".join(legend))] if legend else []
    lines += ["", *(f"- {text(note)}" for note in footnotes)]
    return "\n".join(lines).rstrip() + "\n"


def as_latex(table: TextTable) -> str:
    def text(cell: str) -> str:
        # Two hyphens would be set as a dash, and a backtick as a quote.
        escaped = " ".join(cell.split()).translate(str.maketrans(_LATEX))
        return escaped.replace("--", "-{}-").replace("`", "")

    def line(row: list[str]) -> str:
        return " & ".join(map(text, row)) + r" \\"

    header, rows, legend, footnotes = table
    comments = [f"% {' '.join(sentence.replace('±', '+/-').split())}" for sentence in legend]
    body = [r"\hline", line(header), r"\hline", *map(line, rows), r"\hline"]
    across = rf"\multicolumn{{{len(header)}}}{{p{{0.9\linewidth}}}}"
    body += [rf"{across}{{\footnotesize {text(note)}}} \\" for note in footnotes]
    columns = "l" + "r" * (len(header) - 1)
    opening = rf"\begin{{tabular}}{{{columns}}}"
    return "\n".join([*comments, opening, *body, r"\end{tabular}"]) + "\n"
