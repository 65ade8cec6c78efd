"""How a command's processes reach each other: messages wait at an address until they are taken."""

import collections
import threading
from typing import Any, Generic, Protocol, TypeVar

Message = TypeVar("Message")


class Address(str, Generic[Message]):
    """Where messages of one type wait; `messages.py` makes all addresses."""


class Mailbox(Protocol):
    def send(self, address: Address[Message], message: Message) -> None: ...

    def receive(self, address: Address[Message]) -> list[Message]:
        """Take the messages that have come, oldest first; it never waits for one."""


class MemoryMailbox:
    """The mailbox of a command that is one process. On Ray, an actor holds one."""

    def __init__(self) -> None:
        self._waiting: dict[str, list[Any]] = collections.defaultdict(list)
        self._lock = threading.Lock()

    def send(self, address: Address[Message], message: Message) -> None:
        with self._lock:
            self._waiting[address].append(message)

    def receive(self, address: Address[Message]) -> list[Message]:
        with self._lock:
            return self._waiting.pop(address, [])
