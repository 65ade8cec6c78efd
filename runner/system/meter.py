"""A progress bar on a terminal, and a plain line now and then elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

PLAIN_EVERY_S = 10.0


@contextmanager
def meter(
    label: str, total: int | None, done: int = 0, *, in_bytes: bool = False
) -> Iterator[Callable[[int], None]]:
    """Yield the function that adds to the work done."""
    if sys.stderr.isatty():
        from rich import progress
        from rich.console import Console

        with progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.DownloadColumn() if in_bytes else progress.MofNCompleteColumn(),
            progress.TimeRemainingColumn(),
            console=Console(stderr=True),
        ) as bar:
            task = bar.add_task(label, total=total, completed=done)
            yield lambda amount: bar.advance(task, amount)
        return

    shown = time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, shown
        done += amount
        if done == total or time.monotonic() - shown > PLAIN_EVERY_S:
            shown = time.monotonic()
            of = f" of {total:,}" if total else ""
            print(f"{label}: {done:,}{of}{' bytes' if in_bytes else ''}", file=sys.stderr)

    yield advance
