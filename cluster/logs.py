"""Keeping Ray's messages off the console."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from algoray.runner.system.patches import patched

_call_handlers = logging.Logger.callHandlers


@contextmanager
def logs_to(log: Path | None) -> Iterator[None]:
    """Send what Ray logs to a file, or nowhere; within such a block, a further one does nothing.

    Each of Ray's libraries sets up handlers of its own whenever it is first imported, so the
    records are taken before they reach any.
    """
    if logging.Logger.callHandlers is not _call_handlers:
        yield
        return
    handler = logging.FileHandler(log, delay=True) if log else logging.NullHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(name)s %(levelname)s %(message)s"))

    def divert(logger: logging.Logger, record: logging.LogRecord) -> None:
        if record.name.partition(".")[0] != "ray":
            _call_handlers(logger, record)
            return
        with suppress(OSError):
            handler.handle(record)

    from ray._private import worker

    with (
        closing(handler),
        patched(logging.Logger, "callHandlers", divert),
        patched(worker, "print_to_stdstream", _log_notice),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", module=r"ray(\..*)?$")
        yield


def _log_notice(notice: dict[str, Any], ignore_prefix: bool = False) -> None:
    """Take what the cluster sends, such as word of a dead worker, which Ray would print."""
    logging.getLogger("ray").warning("\n".join(notice["lines"]))
