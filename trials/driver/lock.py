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

import psutil

from algoray.runner.errors import AlgorayError, StorageError, UsageError
from algoray.runner.system import storage
from algoray.runner.system.files import exclusive, require_writable, writing
from algoray.trials.ownership import OWNER, owner
from algoray.trials.stored import is_record

# A bucket has no locks, so its owner shows that it lives by writing this often.
_LEASE_S = 2.0


class FolderLock:
    """The right to write to a folder, handed to one attempt at a time."""

    def __init__(self, store: storage.Store) -> None:
        self.store = store
        self.attempt = secrets.token_hex(6)
        self._lock = threading.Lock()

    def sign(self) -> None:
        mark = {"host": socket.gethostname(), "pid": os.getpid(), "at": time.time()}
        with writing(self.store.location):
            self.store.write(OWNER, json.dumps({"attempt": self.attempt, **mark}))

    def held(self) -> bool:
        return owner(self.store).get("attempt") == self.attempt

    def renew(self, *, new_attempt: bool = False) -> str:
        with self._lock:
            if not self.held():
                raise _taken(self.store)
            if new_attempt:
                self.attempt = secrets.token_hex(6)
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
                if held.held():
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
                if made and not any(map(is_record, held.store.names())):
                    held.store.remove("")
    finally:
        for path in made:
            with suppress(OSError):
                Path(path).rmdir()


@contextmanager
def _leased(held: FolderLock) -> Iterator[None]:
    store, ended = held.store, threading.Event()
    try:
        if before := owner(store):
            dead = before["host"] == socket.gethostname() and not psutil.pid_exists(before["pid"])
            time.sleep(0 if dead else 4 * _LEASE_S)
            if owner(store) not in (before, {}):
                raise _taken(store)
        held.sign()
    except (OSError, StorageError) as error:
        raise UsageError(
            f"Cannot write to {store.location}: {error} Check the bucket and the credentials."
        ) from None

    def keep() -> None:
        while not ended.wait(_LEASE_S):
            with suppress(OSError, AlgorayError):  # The workers' fence notices a lost lease.
                held.renew()

    keeper = threading.Thread(target=keep, daemon=True)
    keeper.start()
    try:
        yield
    finally:
        ended.set()
        keeper.join()
        with suppress(OSError):
            if held.held():
                store.remove(OWNER)
