"""`algoray score`."""

import sys
from pathlib import Path
from typing import Any, Literal

from algoray.cli.options import Switch, with_options
from algoray.runner.errors import UsageError
from algoray.scoring.options import ScoreOptions


@with_options(ScoreOptions)
def score(
    root: str | None = None,
    *,
    format: Literal["csv", "markdown", "latex"] | None = None,
    json: Switch = False,
    out: Path | None = None,
    **options: Any,
) -> None:
    """Score the submissions in a results folder, ours or the official runner's.

    Parameters
    ----------
    root
        A folder of submissions, or one submission's folder; or an s3:// or gs:// URI of the first.
        `--against leaderboard` needs none.
    format
        Print one table in this format; warnings and notes go to standard error.
    json
        Print JSON instead of tables.
    out
        A folder for the official scorer's CSV files.
    """
    from algoray.runner.system.files import strict_json
    from algoray.scoring.rank.scoring import score_folder
    from algoray.scoring.read.layout import local_root_if_given
    from algoray.scoring.show.official_tables import write_tables
    from algoray.scoring.show.scores_json import as_dict
    from algoray.scoring.show.tables import format_table

    if json and format:
        raise UsageError(f"--json and --format {format} contradict each other. Give one.")
    with local_root_if_given(root) as folder:
        board = score_folder(folder, **options)
        written = write_tables(board, out.expanduser()) if out else []
        if json or format:
            sys.stdout.write(format_table(board, format) if format else strict_json(as_dict(board)))
            for note in board.notes if format else ():
                print(f"Note: {note}", file=sys.stderr)
            for warning in board.warnings:
                print(f"Warning: {warning}", file=sys.stderr)
            return

        from algoray.scoring.show.console import print_scoreboard

        print_scoreboard(board)
        if written:
            print(f"Wrote {len(written)} CSV files to {out}.")
