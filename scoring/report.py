"""The report: one HTML file that needs nothing else, and its figures as PDF."""

import math
import os
import re
from pathlib import Path

import jinja2
from markupsafe import Markup
from matplotlib.figure import Figure

from algoray.runner.system.files import require_writable, write_atomically, writing
from algoray.scoring import figure_style, figures, profiles
from algoray.scoring.console import spell_seconds
from algoray.scoring.layout import REPORT_NAME
from algoray.scoring.records import Trial
from algoray.scoring.scoreboard import Scoreboard
from algoray.scoring.times import WorkloadTime


def write_report(board: Scoreboard, out: Path, pdf_folder: Path | None = None) -> list[Path]:
    """Write the page to `out`, a file or a folder, and return it followed by any PDFs."""
    is_page = out.suffix.lower() in (".html", ".htm") and not out.is_dir()
    written = [out if is_page else out / REPORT_NAME]
    require_writable(written[0].parent, "--out")
    if pdf_folder:
        require_writable(pdf_folder, "--pdf")

    def embed(figure: Figure | None, name: str) -> Markup | None:
        if figure is None:
            return None
        # matplotlib has escaped the users' text inside.
        element = Markup(figure_style.to_svg(figure, name))
        if pdf_folder:
            written.append(pdf_folder / (re.sub(r'[\\/:*?"<>|]', "_", name) + ".pdf"))
            with writing(written[-1]):
                figure_style.to_pdf(figure, written[-1])
        return element

    with figure_style.styled():
        drawn = {
            "profile": embed(figures.profile_figure(board), "performance_profiles"),
            "curves": embed(figures.curves_figure(board), "curves"),
            "time": embed(figures.time_figure(board), "time_spent"),
            "tuning": {
                row.name: embed(
                    figures.hyperparameter_figure(board, row), f"hyperparameters_{row.name}"
                )
                for row in board.standings
            },
        }
    page = _template(board.group.root).render(
        board=board,
        group=board.group,
        pens=figure_style.pens(board),
        trials=sum(trial.status != "published" for trial in board.group.trials),
        tuned=[row for row in board.standings if any(map(_has_point, row.results.values()))],
        skipped=board.group.skipped_by_reason(),
        resamples=profiles.RESAMPLES,
        inf=math.inf,
        **drawn,
    )
    with writing(written[0]):
        write_atomically(written[0], page, durable=False)
    return written


def _has_point(result: WorkloadTime) -> bool:
    return any(trial.has_point for trial in result.trials)


def _shade(ratio: float) -> str:
    """Return how strongly to tint a cell: fully for the fastest, not at all past the cut."""
    return f"{0.06 + 0.36 * (1 - math.log(ratio, profiles.MAX_RATIO)) ** 3:.3f}"


def _template(root: Path) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "seconds": spell_seconds,
        "whole": "{:,.0f}".format,
        "shade": _shade,
        "extract": lambda key, mapping: mapping[key],
        "point": Trial.hyperparameters,
        # A page gets passed on, so its paths say nothing of the machine that made it.
        "relative": lambda text: str(text).replace(f"{root}{os.sep}", ""),
        "setting": lambda value: f"{value:.4g}" if isinstance(value, float) else str(value),
    }
    return environment.get_template("report.html.jinja")
