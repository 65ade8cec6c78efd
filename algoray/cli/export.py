"""`algoray export`."""

import sys
from pathlib import Path
from typing import Any

from algoray.cli.options import with_options
from algoray.runner.wording import counted
from algoray.scoring.options import ScoreOptions


@with_options(ScoreOptions, only=("submissions", "workloads", "ruleset", "allow_mixed"))
def export(root: str, out: Path = Path("export"), **options: Any) -> None:
    """Write submissions and their logs as the official scorer and repository read them.

    Parameters
    ----------
    root
        A folder of submissions, or one submission's folder; or an s3:// or gs:// URI of the first.
    out
        A new or empty folder.
    """
    from algoray.trials import export as exporting

    done = exporting.export(root, out.expanduser(), ScoreOptions.of(options))
    for folder in done.code:
        print(f"Wrote the code to {folder}")
    print(f"Wrote the logs of {counted(done.trials, 'trial')} to {done.logs}")
    for warning in done.warnings:
        print(f"Warning: {warning}", file=sys.stderr)
