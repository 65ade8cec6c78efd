"""A trial's folder: who may write to it, and whether it starts anew or carries on."""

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
from algoray.runner.config import RunConfig
from algoray.runner.errors import AlgorayError, StorageError, UsageError, WorkerLostError
from algoray.runner.files import exclusive, require_version, require_writable, strict_json, writing
from algoray.runner.result import RESULT, Result
from algoray.trials.plan import Plan

FORMAT_VERSION = 1
CONFIG = "config.json"
_OWNER = ".owner"
# A bucket has no locks, so its owner shows that it lives by writing this often.
_LEASE_S = 2.0


def _is_record(name: str) -> bool:
    return not name.startswith(".") and not name.endswith(".log")


def stored_start(store: storage.Store) -> dict[str, Any] | None:
    """Return what the trial's first attempt recorded, if there was one."""
    if (stored := store.read(CONFIG)) is None:
        return None
    path = storage.join(store.location, CONFIG)
    try:
        start: dict[str, Any] = json.loads(stored)
        require_version(start["format_version"], FORMAT_VERSION, path)
        return {**start, "config": RunConfig(**start["config"])}
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{path} cannot be read: {error}. Restore it, or use --overwrite."
        ) from None


def stored_result(store: storage.Store) -> Result | None:
    stored = store.read(RESULT)
    return None if stored is None else Result.parse(stored, storage.join(store.location, RESULT))


def admit(plan: Plan, store: storage.Store) -> tuple[Plan, Result | None]:
    """Return the plan with its seed settled, and the result if the trial is finished already."""
    config = plan.config
    used = any(map(_is_record, store.names()))
    start = stored_start(store) if config.resume else None
    if used and not config.overwrite and start is None:
        way = "It is not a trial of ours; use" if config.resume else "Add --resume to carry on, or"
        raise UsageError(
            f"{plan.folder} holds results already. {way} --overwrite to replace them, or choose "
            "another --out."
        )
    if config.seed is None:
        plan = plan.changed(seed=start["config"].seed if start else secrets.randbits(31))
    if start is None:
        return plan, None
    changes = plan.config.differences(start["config"])
    if start["submission"] != plan.entry.identity:
        changes.append(
            f"the submission has changed (it was {start['submission'][:20]}, and is now "
            f"{plan.entry.identity[:20]})"
        )
    if changes:
        raise UsageError(
            f"Cannot resume {plan.folder}: {'; '.join(changes)}. Run it as before, or start again "
            "with --overwrite."
        )
    result = stored_result(store)
    return plan, None if result is None or result.status == "failed" else result


def carries_on(plan: Plan, store: storage.Store) -> dict[str, Any] | None:
    """Return the record of the earlier attempts that this one follows, if any."""
    if plan.config.resume:
        return stored_start(store)
    with suppress(UsageError):
        if (start := stored_start(store)) and start["job"] == plan.job:
            return start
    return None


def begin(plan: Plan, store: storage.Store) -> int:
    """Record an attempt, and return the number before it.

    Only now, with all input checked, does `--overwrite` remove anything.
    """
    start = carries_on(plan, store)
    earlier = start["attempts"] if start else 0
    with writing(store.location):
        store.remove(RESULT)
        for name in () if start else filter(_is_record, store.names()):
            store.remove(name)
        record = {
            "format_version": FORMAT_VERSION,
            "config": plan.config.model_dump(),
            "submission": plan.entry.identity,
            "job": plan.job,
            "attempts": earlier + 1,
        }
        store.write(CONFIG, strict_json(record))
        if plan.config.hparams is not None:
            store.write("hparams.json", strict_json(plan.config.hparams))
        for stem, content in plan.companions.items():
            store.write(f"{stem}_{earlier}.json", strict_json(content))
    return int(earlier)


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
                if made and not any(map(_is_record, claim.store.names())):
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
