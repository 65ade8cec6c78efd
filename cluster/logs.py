"""Keeping Ray's messages off the console."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

# Each of these gives its logger a console handler when it is first imported.
import ray.data
import ray.train  # noqa: F401

from algoray.cluster import internals
from algoray.runner.system.patches import patched


class _File(logging.FileHandler):
    def emit(self, record: logging.LogRecord) -> None:
        if Path(self.baseFilename).parent.exists():  # A trial that never began has no folder left.
            super().emit(record)


@contextmanager
def logs_to(log: Path | None) -> Iterator[None]:
    """Send what Ray logs to a file, or nowhere."""
    handler = _File(log, delay=True) if log else logging.NullHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s %(message)s"))
    with (
        closing(handler),
        internals.notices_logged(),
        warnings.catch_warnings(),
        ExitStack() as stack,
    ):
        warnings.filterwarnings("ignore", module=r"ray(\..*)?$")
        for name in ("ray", "ray.data", "ray.train"):
            stack.enter_context(patched(logging.getLogger(name), "handlers", [handler]))
            stack.enter_context(patched(logging.getLogger(name), "propagate", False))
        yield
