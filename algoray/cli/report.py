"""`algoray report`."""

import sys
from pathlib import Path
from typing import Any, Literal

from algoray.cli.options import with_options
from algoray.scoring.options import ScoreOptions


@with_options(ScoreOptions)
def report(
    root: str | None = None,
    *,
    out: Path | None = None,
    pdf: Path | None = None,
    x_axis: Literal["seconds", "steps", "examples"] | None = None,
    **options: Any,
) -> None:
    """Write one HTML file, which opens offline, on the submissions in a results folder.

    Parameters
    ----------
    root
        A folder of submissions, or one submission's folder; or an s3:// or gs:// URI of the first.
        `--against leaderboard` needs none.
    out
        The HTML file, or a folder for it; by default report.html in ROOT.
    pdf
        A folder in which to save each figure as a PDF too.
    x_axis
        The curves' x axis in the PDF, and the one that the page shows first. Default: as --by.
    """
    from algoray.scoring.api import make_report

    warnings, (page, *figures) = make_report(root, out, pdf, x_axis, options)
    for warning in warnings:
        print(f"Warning: {warning}", file=sys.stderr)
    print(f"Wrote {page}")
    if figures:
        print(f"Wrote {len(figures)} PDF figures to {pdf}")
