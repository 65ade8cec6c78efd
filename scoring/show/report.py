"""The report: one HTML file that needs nothing else, and its figures as PDF."""

import itertools
import math
import os
import re
from pathlib import Path
from typing import get_args

import jinja2
from markupsafe import Markup
from matplotlib.figure import Figure

from algoray.runner.errors import UsageError, unknown
from algoray.runner.system.files import require_writable, write_atomically, writing
from algoray.scoring.rank import profiles
from algoray.scoring.rank.experiments import Findings
from algoray.scoring.rank.scoreboard import Entrant, Scoreboard
from algoray.scoring.read.layout import REPORT_NAME, printable
from algoray.scoring.read.trial import Trial
from algoray.scoring.show import curves, figure_style, figures, partial, spelling, tables, verdicts
from algoray.scoring.show.experiment_figures import figures_of
from algoray.scoring.show.tuning_figures import tuning_figures
from algoray.scoring.versions import Measure


def _save(figure: Figure, folder: Path, name: str) -> Path:
    path = folder / (re.sub(r'[\\/:*?"<>|]', "_", name) + ".pdf")
    with writing(path):
        figure_style.to_pdf(figure, path)
    return path


def write_figures(findings: Findings, folder: Path) -> list[Path]:
    """Save each experiment's figures as PDF."""
    require_writable(folder, "--pdf")
    with figure_style.styled():
        drawn = (figures_of(experiment).items() for experiment in findings.experiments)
        return [_save(figure, folder, name) for name, figure in itertools.chain(*drawn)]


def write_report(
    board: Scoreboard,
    out: Path,
    pdf_folder: Path | None = None,
    x_axis: Measure | None = None,
    findings: Findings | None = None,
) -> list[Path]:
    """Write the page to `out`, a file or a folder, and return it followed by any PDFs.

    The page has the curves in every measure; `x_axis` is the one shown first, and saved as PDF.
    """
    if x_axis not in (None, *get_args(Measure)):
        raise unknown("x axis", str(x_axis), get_args(Measure))
    is_page = out.suffix.lower() in (".html", ".htm") and not out.is_dir()
    written = [out if is_page else out / REPORT_NAME]
    require_writable(written[0].parent, "--out")
    if pdf_folder:
        require_writable(pdf_folder, "--pdf")

    experiments = findings.experiments if findings else []
    if findings and pdf_folder:
        written += write_figures(findings, pdf_folder)

    def embed(figure: Figure | None, name: str, saved: bool = True) -> Markup | None:
        if figure is None:
            return None
        # matplotlib has escaped the users' text inside.
        element = Markup(figure_style.to_svg(figure, name))
        # Where there are experiments, their figures are the ones for a paper.
        if pdf_folder and saved and not experiments:
            written.append(_save(figure, pdf_folder, name))
        return element

    first, by_metric = x_axis or board.by, board.compared_by_metric
    with figure_style.styled():
        by_axis = {by: fig for by in get_args(Measure) if (fig := curves.curves_figure(board, by))}
        if by_axis and first not in by_axis:
            raise UsageError(
                f"No trial's {first} are known, so they cannot be the x axis. "
                f"Choose from: {', '.join(by_axis)}."
            )
        # A profile compares submissions over workloads, and says nothing of one of either.
        several = min(len(board.entrants), len(board.group.scored)) > 1
        profile = figures.profile_figure(board) if several and tables.shows_scores(board) else None
        drawn = {
            "experiments": [
                (each, [embed(figure, name) for name, figure in figures_of(each).items()])
                for each in experiments
            ],
            "estimate": embed(figures.estimate_figure(board), "estimate"),
            "profile": embed(profile, "performance_profiles"),
            "curves": {
                by: embed(figure, "curves" if by == first else f"curves_{by}", by == first)
                for by, figure in by_axis.items()
            },
            "logged": embed(curves.logged_figure(board), "logged"),
            "time": embed(figures.time_figure(board), "time_spent"),
            "tuning": {
                row.name: [
                    embed(figure, f"hyperparameters_{row.name}{suffix}")
                    for suffix, figure in tuning_figures(board, row)
                ]
                for row in board.own
            },
        }
    page = _template(board).render(
        board=board,
        group=board.group,
        pens=figure_style.pens(board),
        trials=sum(trial.status not in ("published", "waiting") for trial in board.group.trials),
        tuned=list(filter(_is_tuned, board.own)),
        by_metric=by_metric,
        claims=partial.claims(board),
        shows_scores=tables.shows_scores(board),
        in_order=tables.in_order(board),
        metric_legend=tables.metric_legend(board),
        marks_legend=tables.marks_legend(board),
        x_axis=first,
        skipped=board.group.skipped_by_reason(),
        resamples=profiles.RESAMPLES,
        inf=math.inf,
        **drawn,
    )
    with writing(written[0]):
        write_atomically(written[0], printable(page), durable=False)
    return written


def _is_tuned(row: Entrant) -> bool:
    return any(trial.has_point for result in row.results.values() for trial in result.trials)


def _shade(ratio: float) -> str:
    """Return how strongly to tint a cell: fully for the fastest, not at all past the cut."""
    return f"{0.06 + 0.36 * (1 - math.log(ratio, profiles.MAX_RATIO)) ** 3:.3f}"


def _template(board: Scoreboard) -> jinja2.Template:
    def winners_of(row: Entrant) -> list[Trial]:
        """Return each workload's fastest trial, or by its metric its best point's best seed."""
        names = (w for w in board.workloads if w in row.results and w not in board.group.held_out)
        winners = []
        for result in (row.results[name] for name in names):
            if result.best and not result.best.objective:
                winners.append(result.best)
            elif result.seeds:
                winners.append(result.seeds.trials[0])
        return winners

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals |= {
        "cell_marks": tables.cell_marks,
        "metric_name": tables.metric_name,
        "metric_cell": tables.metric_cell,
        "spell_rank": tables.spell_rank,
        "spell_score": tables.spell_score,
        "winners_of": winners_of,
        "verdicts": verdicts,
    }
    root = printable(board.group.root) + os.sep
    environment.filters |= {
        "seconds": spelling.spell_seconds,
        "cost": lambda cost: spelling.spell_cost(cost, board.by),
        "result": lambda result: spelling.spell_result(result, board.by),
        "speedup": spelling.spell_speedup,
        "whole": "{:,.0f}".format,
        "shade": _shade,
        "extract": lambda key, mapping: mapping[key],
        "point": Trial.hyperparameters,
        # A page gets passed on, so its paths say nothing of the machine that made it.
        "relative": lambda text: re.sub(rf"(?<!\S){re.escape(root)}", "", str(text)),
        "setting": lambda value: f"{value:.4g}" if isinstance(value, float) else str(value),
    }
    return environment.get_template("report.html.jinja")
