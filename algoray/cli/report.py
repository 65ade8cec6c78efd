"""`algoray report`."""

import sys
from pathlib import Path
from typing import Literal


def report(
    root: str,
    *,
    out: Path | None = None,
    pdf: Path | None = None,
    benchmark: Literal["0.5", "0.6", "1.0"] | None = None,
    ruleset: Literal["external", "self"] | None = None,
    method: Literal["published", "rules"] = "published",
    against: Literal["leaderboard"] | None = None,
    reference: str | None = None,
    studies: int | None = None,
) -> None:
    """Write one HTML file, which opens offline, on the submissions in a results folder.

    Parameters
    ----------
    root
        A folder of submissions, or one submission's folder; or an s3:// or gs:// URI of the first.
    out
        The HTML file, or a folder for it; by default report.html in ROOT.
    pdf
        A folder in which to save each figure as a PDF too.
    benchmark
        The version of the benchmark, as for `score`.
    ruleset
        The tuning ruleset, as for `score`.
    method
        The scoring method, as for `score`.
    against
        Rank among the published version 1.0 times.
    reference
        A submission to give speedups against.
    studies
        Studies expected of each workload, as for `score`.
    """
    from algoray.scoring.layout import local_root
    from algoray.scoring.report import write_report
    from algoray.scoring.scoreboard import score_folder

    with local_root(root) as folder:
        board = score_folder(
            folder,
            benchmark=benchmark,
            ruleset=ruleset,
            method=method,
            against=against,
            reference=reference,
            studies=studies,
        )
        for warning in board.warnings:
            print(f"Warning: {warning}", file=sys.stderr)
        page, *figures = write_report(
            board,
            (out or Path("." if "://" in root else root)).expanduser(),
            pdf and pdf.expanduser(),
        )
        print(f"Wrote {page}")
        if figures:
            print(f"Wrote {len(figures)} PDF figures to {pdf}")
