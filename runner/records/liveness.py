"""`.status.json`: how a running trial shows other commands that it lives, and how far it is."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import pydantic

from algoray.runner.system.files import strict_json
from algoray.runner.system.storage import Store, no_retry

FORMAT_VERSION = 1
STATUS = ".status.json"
_EVERY_S = 3.0
_FRESH_S = 60.0


class Status(pydantic.BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION
    unix_s: float
    host: str
    phase: str
    step: int
    clock_s: float
    budget_s: float
    max_steps: int | None
    evaluation: dict[str, float | None]
    # The wall time on the clock until the budget is spent; a trial may end sooner.
    time_left_s: float

    @property
    def live(self) -> bool:
        """Whether the trial's command was still running a moment ago."""
        return time.time() - self.unix_s < _FRESH_S


def read_status(store: Store) -> Status | None:
    """Return what the trial's command last wrote; one that ended in order leaves nothing."""
    with suppress(ValueError):
        return Status.model_validate_json(store.read(STATUS) or b"")
    return None


@contextmanager
def published(store: Store, status: Callable[[], Status]) -> Iterator[None]:
    """Keep the file fresh from a thread, so that slow storage holds nothing up."""
    ended = threading.Event()

    def publish() -> None:
        while True:
            with suppress(OSError), no_retry():
                store.write(STATUS, strict_json(status().model_dump()))
            if ended.wait(_EVERY_S):
                break
        with suppress(OSError), no_retry():
            store.remove(STATUS)

    publisher = threading.Thread(target=publish, daemon=True)
    publisher.start()
    try:
        yield
    finally:
        ended.set()
        publisher.join(_FRESH_S)
