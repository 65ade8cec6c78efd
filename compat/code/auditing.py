"""Learning from Python's audit events which files the user's code opens."""

import functools
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, Protocol

_EVENTS = frozenset({"open", "os.rename", "os.remove"})


class Watcher(Protocol):
    def will_read(self, path: str) -> None:
        """An exception from here takes the place of opening the file."""

    def will_write(self, path: str) -> None: ...

    def will_update(self, path: str) -> None:
        """The file is read, and may or may not be written."""


# By the package under which each one's code is loaded.
_watchers: dict[str, Watcher] = {}


@contextmanager
def watched(package: str, watcher: Watcher) -> Iterator[None]:
    """Tell the watcher of the files that this package's code opens, also through a library."""
    _install()
    before = _watchers.get(package)
    _watchers[package] = watcher
    try:
        yield
    finally:
        if before is None:
            del _watchers[package]
        else:
            _watchers[package] = before


@functools.cache
def _install() -> None:
    sys.addaudithook(_on_event)  # Python has no way to remove it; without watchers it is idle.


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not _watchers:
        return
    path = arguments[1] if event == "os.rename" else arguments[0]
    if isinstance(path, int) or (watcher := _watcher_of(sys._getframe().f_back)) is None:
        return
    flags = arguments[2] if event == "open" else os.O_WRONLY
    if flags & os.O_RDWR and not flags & (os.O_CREAT | os.O_TRUNC):
        watcher.will_update(os.fsdecode(path))
    elif flags & (os.O_WRONLY | os.O_RDWR):
        watcher.will_write(os.fsdecode(path))
    else:
        watcher.will_read(os.fsdecode(path))


def _watcher_of(frame: FrameType | None) -> Watcher | None:
    while frame:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        # What algoray opens on a submission's behalf, such as a batch, is none of its data.
        if package in _watchers or package == "algoray":
            return _watchers.get(package)
        frame = frame.f_back
    return None
