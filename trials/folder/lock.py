"""Who may write to a folder: one command, and one of its attempts at a time."""

import json
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from algoray.runner.errors import StorageError, UsageError
from algoray.runner.system import storage
from algoray.runner.system.files import exclusive, require_writable, writing
from algoray.trials.folder.names import has_records, remove_records

# A bucket has no locks, so its owner shows that it lives by writing this often.
_LEASE_S = 2.0
_LEASE = ".lease"
OWNER = ".owner"


def owner(store: storage.Store) -> dict[str, Any]:
    with suppress(ValueError):
        return dict(json.loads(store.read(OWNER) or b"{}"))
    return {}


def holds(store: storage.Store, attempt: str) -> bool:
    return owner(store).get("attempt") == attempt


class FolderLock:
    """The right to write to a folder, handed to one attempt at a time."""

    def __init__(self, store: storage.Store) -> None:
        self.store = store
        self.attempt = secrets.token_hex(6)
        self._signed = {self.attempt}
        self._lock = threading.Lock()

    def sign(self) -> None:
        # Workers read this at any moment, so it changes only with the attempt, and never in size.
        mark = {"attempt": self.attempt, "host": socket.gethostname(), "pid": os.getpid()}
        with writing(self.store.location):
            self.store.write(OWNER, json.dumps(mark).ljust(400))

    def held(self) -> bool:
        return holds(self.store, self.attempt)

    def renew(self, *, new_attempt: bool = False) -> str:
        with self._lock:
            # A write that seemed to fail in an outage may have arrived after all.
            if owner(self.store).get("attempt") not in self._signed:
                raise _taken(self.store)
            if new_attempt:
                self.attempt = secrets.token_hex(6)
                self._signed.add(self.attempt)
                self.sign()
            return self.attempt


def _taken(store: storage.Store) -> UsageError:
    return UsageError(
        f"Another run is writing to {store.location}. Wait for it, or choose another --out."
    )


@contextmanager
def locked(location: str) -> Iterator[FolderLock]:
    """Hold the folder against other commands; one that gets no record is removed again."""
    with storage.opened(location) as store, ExitStack() as stack:
        held = FolderLock(store)
        stack.enter_context(_leased(held) if store.remote else _on_disk(held))
        try:
            yield held
        finally:
            with suppress(OSError):
                if not store.remote and held.held():
                    store.remove(OWNER)


@contextmanager
def _on_disk(held: FolderLock) -> Iterator[None]:
    folder = held.store.path
    made = [path for path in (folder, *folder.parents) if not os.path.exists(path)]  # noqa: PTH110
    require_writable(folder, "--out")
    try:
        with exclusive(folder, "run"):
            held.sign()
            try:
                yield
            finally:
                if made and not has_records(held.store):
                    remove_records(held.store, logs=True)
    finally:
        for path in made:
            with suppress(OSError):
                Path(path).rmdir()


@contextmanager
def _leased(held: FolderLock) -> Iterator[None]:
    store, ended = held.store, threading.Event()
    try:
        if before := owner(store):
            here = before.get("host") == socket.gethostname()
            beat = store.read(_LEASE)
            time.sleep(0 if here and not psutil.pid_exists(before["pid"]) else 4 * _LEASE_S)
            if (now := owner(store)) and (now != before or store.read(_LEASE) != beat):
                raise _taken(store)
        held.sign()
        # Of two commands that sign at once, the later wins; `renew` tells the other.
        held.renew()
    except (OSError, StorageError) as error:
        raise UsageError(
            f"Cannot write to {store.location}: {error} Check the bucket and the credentials."
        ) from None

    def keep() -> None:
        while not ended.wait(_LEASE_S):
            with suppress(OSError), storage.no_retry():
                store.write(_LEASE, secrets.token_hex(8))

    keeper = threading.Thread(target=keep, daemon=True)
    keeper.start()
    try:
        yield
    finally:
        ended.set()
        keeper.join()
        with suppress(OSError), storage.no_retry():
            if held.held():
                store.remove(_LEASE)
                store.remove(OWNER)
