"""Which attempt may write to a trial's folder."""

import json
from contextlib import suppress
from typing import Any

from algoray.runner.errors import WorkerLostError
from algoray.runner.system import storage

OWNER = ".owner"


def owner(store: storage.Store) -> dict[str, Any]:
    with suppress(ValueError):
        return dict(json.loads(store.read(OWNER) or b"{}"))
    return {}


def holds(store: storage.Store, attempt: str) -> bool:
    return owner(store).get("attempt") == attempt


def fence(store: storage.Store, attempt: str) -> None:
    """Stop a worker that has been given up for lost from writing over its successor."""
    if not holds(store, attempt):
        raise WorkerLostError(f"Another attempt has taken over {store.location}.")
