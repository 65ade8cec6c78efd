"""How ranks agree: small messages between hosts, which never touch a device's queue."""

import contextlib
import multiprocessing
import secrets
import socket
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, TypeVar

from algoray.runner.errors import WorkerLostError

Value = TypeVar("Value")


@dataclass(frozen=True)
class Invitation:
    """What a rank needs to reach rank 0."""

    host: str
    port: int
    secret: bytes = field(repr=False)


class Lobby:
    """Rank 0's open port, until all others have come."""

    def __init__(self, host: str) -> None:
        secret = secrets.token_bytes(32)
        self._listener = Listener((host, 0), backlog=128, authkey=secret)
        self.invitation = Invitation(host, int(self._listener.address[1]), secret)

    def admit(self, workers: int) -> "Peers":
        links: dict[int, Connection] = {}
        with self._listener:
            while len(links) < workers - 1:
                # A stray connection, such as a health probe, is no reason to give up.
                with contextlib.suppress(multiprocessing.AuthenticationError, EOFError):
                    link = self._listener.accept()
                    links[link.recv()] = link
        return Peers(0, workers, [links[rank] for rank in sorted(links)])


class Peers:
    """This rank's links: rank 0, the leader, has one to every other rank, and they one to it."""

    def __init__(
        self, rank: int = 0, workers: int = 1, links: list[Connection] | None = None
    ) -> None:
        self.rank = rank
        self.workers = workers
        self.leads = rank == 0
        self._links = links or []
        for link in self._links:
            with socket.fromfd(link.fileno(), socket.AF_INET, socket.SOCK_STREAM) as same:
                same.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def join(cls, invitation: Invitation, rank: int, workers: int) -> "Peers":
        with _reaching_others():
            link = Client((invitation.host, invitation.port), authkey=invitation.secret)
            link.send(rank)
        return cls(rank, workers, [link])

    def post(self, message: Any) -> None:
        """Send over each link, without waiting for an answer."""
        with _reaching_others():
            for link in self._links:
                link.send(message)

    def collect(self) -> list[Any]:
        """Return the next message of each link."""
        with _reaching_others():
            return [link.recv() for link in self._links]

    def skip_to(self, wanted: Callable[[Any], bool], timeout_s: float | None) -> list[Any]:
        """Return each link's first wanted message, or None for one that stays silent."""

        def first(link: Connection) -> Any:
            while link.poll(timeout_s):
                if wanted(message := link.recv()):
                    return message
            return None

        with _reaching_others():
            return [first(link) for link in self._links]

    def merge(self, value: Any, combine: Callable[[list[Any]], Value]) -> Value:
        """Wait for all ranks, then return to each what the leader makes of their values."""
        if self.leads:
            merged = combine([value, *self.collect()])
            self.post(merged)
            return merged
        self.post(value)
        answer: Value = self.collect()[0]
        return answer

    def decide(self, decision: Callable[[], Value]) -> Value:
        """Wait for all ranks, then return to each the result of the leader's call."""
        return self.merge(None, lambda _: decision())

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's value, in rank order."""
        return self.merge(value, list)


@contextlib.contextmanager
def _reaching_others() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError) as error:
        raise WorkerLostError(f"Another worker went away ({error!r}).") from None
