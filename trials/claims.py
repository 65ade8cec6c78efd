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

from algoray.runner import storage
from algoray.runner.errors import AlgorayError, StorageError, UsageError, WorkerLostError
from algoray.runner.files import exclusive, require_writable, writing
from algoray.trials.folder import is_record

_OWNER = ".owner"
# A bucket has no locks, so its owner shows that it lives by writing this often.
_LEASE_S = 2.0


def owner(store: storage.Store) -> dict[str, Any]:
    with suppress(ValueError):
        return dict(json.loads(store.read(_OWNER) or b"{}"))
    return {}


def fence(store: storage.Store, attempt: str) -> None:
    """Stop a worker that has been given up for lost from writing over its successor."""
    if owner(store).get("attempt") != attempt:
        raise WorkerLostError(f"Another attempt has taken over {store.location}.")


class Claim:
    """The right to write to a folder, handed to one attempt at a time."""

    def __init__(self, store: storage.Store) -> None:
        self.store = store
        self.attempt = secrets.token_hex(6)
        self._lock = threading.Lock()

    def sign(self) -> None:
        mark = {"host": socket.gethostname(), "pid": os.getpid(), "at": time.time()}
        with writing(self.store.location):
            self.store.write(_OWNER, json.dumps({"attempt": self.attempt, **mark}))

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
def claimed(location: str) -> Iterator[Claim]:
    """Hold the folder against other commands; one that gets no record is removed again."""
    with storage.opened(location) as store, ExitStack() as stack:
        claim = Claim(store)
        stack.enter_context(_leased(claim) if store.remote else _locked(claim))
        try:
            yield claim
        finally:
            with suppress(OSError):
                if claim.held():
                    store.remove(_OWNER)


@contextmanager
def _locked(claim: Claim) -> Iterator[None]:
    folder = claim.store.path
    made = [path for path in (folder, *folder.parents) if not os.path.exists(path)]  # noqa: PTH110
    require_writable(folder, "--out")
    try:
        with exclusive(folder, "run"):
            claim.sign()
            try:
                yield
            finally:
                if made and not any(map(is_record, claim.store.names())):
                    claim.store.remove("")
    finally:
        for path in made:
            with suppress(OSError):
                Path(path).rmdir()


@contextmanager
def _leased(claim: Claim) -> Iterator[None]:
    store, ended = claim.store, threading.Event()
    try:
        if before := owner(store):
            dead = before["host"] == socket.gethostname() and not psutil.pid_exists(before["pid"])
            time.sleep(0 if dead else 4 * _LEASE_S)
            if owner(store) not in (before, {}):
                raise _taken(store)
        claim.sign()
    except (OSError, StorageError) as error:
        raise UsageError(
            f"Cannot write to {store.location}: {error} Check the bucket and the credentials."
        ) from None

    def keep() -> None:
        while not ended.wait(_LEASE_S):
            with suppress(OSError, AlgorayError):  # The workers' fence notices a lost lease.
                claim.renew()

    keeper = threading.Thread(target=keep, daemon=True)
    keeper.start()
    try:
        yield
    finally:
        ended.set()
        keeper.join()
        with suppress(OSError):
            if claim.held():
                store.remove(_OWNER)
