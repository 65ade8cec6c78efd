"""The public functions that read results."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from algoray.runner.system import storage
from algoray.scoring.options import listed
from algoray.scoring.rank.scoreboard import Scoreboard, score_folder
from algoray.scoring.read.layout import EVERYTHING, RECORDS, local_root
from algoray.scoring.show.tables import Format, format_table
from algoray.scoring.versions import Measure

if TYPE_CHECKING:
    from algoray.scoring.show.arrow_tables import Results

PathLike = str | os.PathLike[str]


class Scores(dict[str, Any]):
    """What `algoray score --json` prints."""

    def __init__(self, board: Scoreboard) -> None:
        super().__init__(board.as_dict())
        self._board = board

    def table(self, format: Format = "markdown") -> str:
        """Return what `algoray score --format` prints."""
        return format_table(self._board, format)


def score(root: PathLike, **options: Any) -> Scores:
    """Score a results folder. The options are the flags of `algoray score`, with underscores."""
    with local_root(root) as folder:
        return Scores(score_folder(folder, **options))


def report(
    root: PathLike,
    *,
    out: PathLike | None = None,
    pdf: PathLike | None = None,
    x_axis: Measure | None = None,
    **options: Any,
) -> Path:
    """Write the report and return its path. The options are the flags of `algoray report`."""
    return make_report(root, out, pdf, x_axis, options)[1][0]


def make_report(
    root: PathLike,
    out: PathLike | None,
    pdf: PathLike | None,
    x_axis: Measure | None,
    options: Mapping[str, Any],
) -> tuple[list[str], list[Path]]:
    """Write the report; return its warnings, and the page followed by any PDFs."""
    from algoray.scoring.show.report import write_report

    page = Path(out or ("." if storage.is_remote(os.fspath(root)) else root)).expanduser()
    with local_root(root, (*RECORDS, EVERYTHING)) as folder:
        board = score_folder(folder, **options)
        figures = Path(pdf).expanduser() if pdf else None
        return board.warnings, write_report(board, page, figures, x_axis)


def load_results(
    root: PathLike,
    *,
    submissions: str | Sequence[str] = (),
    workloads: str | Sequence[str] = (),
) -> "Results":
    """Return Arrow tables of a folder's `trials`, `evaluations` and `logged` rows."""
    from algoray.scoring.read.reading import select
    from algoray.scoring.show.arrow_tables import load_tables

    with local_root(root, (*RECORDS, EVERYTHING)) as folder:
        return load_tables(select(folder, listed(submissions), listed(workloads)))
