"""`algoray score`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter


def score(
    root: str,
    *,
    benchmark: Literal["0.5", "0.6", "1.0"] | None = None,
    ruleset: Literal["external", "self"] | None = None,
    method: Literal["published", "rules"] = "published",
    against: Literal["leaderboard"] | None = None,
    reference: str | None = None,
    studies: int | None = None,
    out: Path | None = None,
    json: Annotated[bool, Parameter(negative=())] = False,
) -> None:
    """Score the submissions in a results folder, ours or the official runner's.

    Parameters
    ----------
    root
        A folder of submissions, or one submission's folder; or an s3:// or gs:// URI of the first.
    benchmark
        The version whose workloads and budgets apply: 1.0, unless the logs are plainly of 0.5.
    ruleset
        The tuning ruleset; read from the results if left out.
    method
        `published` reproduces the leaderboard; `rules` follows the written rules.
    against
        Rank among the published version 1.0 times.
    reference
        A submission to give speedups against.
    studies
        Studies expected of each workload, in place of the official count.
    out
        A folder for the official scorer's CSV files.
    json
        Print JSON instead of tables.
    """
    from algoray.runner.system.files import strict_json
    from algoray.scoring.layout import local_root
    from algoray.scoring.official_tables import write_tables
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
        written = write_tables(board, out.expanduser()) if out else []
        if json:
            sys.stdout.write(strict_json(board.as_dict()))
            for warning in board.warnings:
                print(f"Warning: {warning}", file=sys.stderr)
            return

        from algoray.scoring.console import print_scoreboard

        print_scoreboard(board)
        if written:
            print(f"Wrote {len(written)} CSV files to {out}.")
