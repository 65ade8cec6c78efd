"""Showing a submission's `logging` and `absl` lines, as the official runner does."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from algoray.runner.system.patches import patched


class _Handler(logging.Handler):
    def __init__(
        self, is_theirs: Callable[[str], bool], write: Callable[[str, bool], object]
    ) -> None:
        super().__init__()
        self._is_theirs, self._write = is_theirs, write
        self.addFilter(lambda line: line.levelno > logging.INFO or is_theirs(line.pathname))
        layout = "%(levelname).1s %(asctime)s %(filename)s:%(lineno)d] %(message)s"
        self.setFormatter(logging.Formatter(layout, "%H:%M:%S"))

    def emit(self, record: logging.LogRecord) -> None:
        try:
            self._write(self.format(record) + "\n", self._is_theirs(record.pathname))
        except Exception:
            self.handleError(record)


@contextmanager
def shown(is_theirs: Callable[[str], bool], write: Callable[[str, bool], object]) -> Iterator[None]:
    """Pass on the lines from INFO up that the user's files log, and anyone's warnings.

    `write` gets each line, and whether it is the user's.
    """
    root, ours, configure = logging.getLogger(), _Handler(is_theirs, write), logging.basicConfig
    level, handlers = root.level, root.handlers[:]

    def configure_anyway(**settings: Any) -> None:
        # Our handler must not keep a submission from setting up a file of its own.
        if "filename" in settings or "handlers" in settings:
            root.handlers.clear()
        configure(**settings)
        root.addHandler(ours)
        root.setLevel(settings.get("level", root.level))

    root.handlers[:] = [*(h for h in handlers if type(h) is not logging.StreamHandler), ours]
    root.setLevel(min(level, logging.INFO))
    try:
        with patched(logging, "basicConfig", configure_anyway):
            yield
    finally:
        for added in set(root.handlers) - set(handlers):
            added.close()
        root.handlers[:] = handlers
        root.setLevel(level)
