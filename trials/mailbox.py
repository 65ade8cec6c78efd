"""How a command's processes reach each other: messages wait at an address until they are taken."""

import collections
import threading
from typing import Any, Protocol


class Mailbox(Protocol):
    def send(self, address: str, message: Any) -> None: ...

    def receive(self, address: str) -> list[Any]:
        """Take the messages that have come, oldest first; it never waits for one."""


class MemoryMailbox:
    """The mailbox of a command that is one process. On Ray, an actor holds one."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Any]] = collections.defaultdict(list)
        self._lock = threading.Lock()

    def send(self, address: str, message: Any) -> None:
        with self._lock:
            self._waiting[address].append(message)

    def receive(self, address: str) -> list[Any]:
        with self._lock:
            return self._waiting.pop(address, [])
