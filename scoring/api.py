"""The public functions that read results."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

from algoray.runner.errors import UsageError
from algoray.runner.system import storage
from algoray.scoring.options import ScoreKeywords, ScoreOptions, listed
from algoray.scoring.rank.experiments import Findings, Question, read_experiments
from algoray.scoring.rank.scoreboard import Scoreboard
from algoray.scoring.rank.scoring import score_folder
from algoray.scoring.read.layout import EVERYTHING, RECORDS, local_root, local_root_if_given
from algoray.scoring.show import scores_json, verdicts
from algoray.scoring.show.tables import Format, format_table
from algoray.scoring.versions import Measure

if TYPE_CHECKING:
    from algoray.scoring.show.arrow_tables import Results

PathLike = str | os.PathLike[str]


class Scores(dict[str, Any]):
    """What `algoray score --json` prints."""

    def __init__(self, board: Scoreboard) -> None:
        super().__init__(scores_json.as_dict(board))
        self._board = board

    def table(self, format: Format = "markdown") -> str:
        """Return what `algoray score --format` prints."""
        return format_table(self._board, format)


class Comparison(dict[str, Any]):
    """What `algoray compare --json` prints."""

    def __init__(self, findings: Findings, **more: Any) -> None:
        super().__init__(verdicts.as_dict(findings) if findings.experiments else {}, **more)
        self.findings = findings

    def table(self, format: str = "markdown") -> str:
        """Return what `algoray compare --format` prints."""
        return verdicts.format_tables(self.findings, format)


def analyse(root: PathLike, question: Question, pdf: PathLike | None, **more: Any) -> Comparison:
    """Compare the trials in a folder, and save the figures if `pdf` names a folder for them."""
    with local_root(root) as folder:
        findings = read_experiments(folder, question)
    if pdf:
        from algoray.scoring.show.report import write_figures

        write_figures(findings, Path(pdf).expanduser())
    return Comparison(findings, **more)


def score(root: PathLike | None = None, **options: Unpack[ScoreKeywords]) -> Scores:
    """Score a results folder. The options are the flags of `algoray score`, with underscores."""
    with local_root_if_given(root) as folder:
        return Scores(score_folder(folder, **options))


def report(
    root: PathLike | None = None,
    *,
    out: PathLike | None = None,
    pdf: PathLike | None = None,
    x_axis: Measure | None = None,
    **options: Unpack[ScoreKeywords],
) -> Path:
    """Write the report and return its path. The options are the flags of `algoray report`."""
    return make_report(root, out, pdf, x_axis, options)[1][0]


def make_report(
    root: PathLike | None,
    out: PathLike | None,
    pdf: PathLike | None,
    x_axis: Measure | None,
    options: Mapping[str, Any],
) -> tuple[list[str], list[Path]]:
    """Write the report; return its warnings, and the page followed by any PDFs."""
    from algoray.scoring.show.report import write_report

    beside = "." if root is None or storage.is_remote(os.fspath(root)) else root
    page = Path(out or beside).expanduser()
    with local_root_if_given(root, (*RECORDS, EVERYTHING)) as folder:
        board = score_folder(folder, **options)
        figures = Path(pdf).expanduser() if pdf else None
        findings = Findings([])
        if folder and any(trial.purpose for trial in board.group.trials):
            chosen = ScoreOptions.of(options)
            question = Question(
                submissions=chosen.submissions or (), workloads=chosen.workloads or ()
            )
            with suppress(UsageError):  # Only one entrant may have been asked for.
                findings = read_experiments(folder, question)
        return board.warnings, write_report(board, page, figures, x_axis, findings)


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
