"""How ranks agree: small messages between hosts, which never touch a device's queue."""

import contextlib
import errno
import multiprocessing
import secrets
import socket
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import Client, Connection, Listener
from typing import Any, TypeVar

from algoray.runner.errors import WorkerLostError

Value = TypeVar("Value")
_UNREACHABLE = (errno.ETIMEDOUT, errno.EHOSTUNREACH, errno.ENETUNREACH)
_USES = ("link", "pulse")


@dataclass(frozen=True)
class RendezvousAddress:
    """What a rank needs to reach rank 0."""

    host: str
    port: int
    secret: bytes = field(repr=False)


class Rendezvous:
    """Rank 0's open port, until all others have come."""

    def __init__(self, host: str) -> None:
        secret = secrets.token_bytes(32)
        self._listener = Listener((host, 0), backlog=128, authkey=secret)
        self.address = RendezvousAddress(host, int(self._listener.address[1]), secret)

    def accept(self, workers: int) -> "Peers":
        links: dict[tuple[str, int], Connection] = {}
        with self._listener:
            while len(links) < 2 * (workers - 1):
                # A stray connection, such as a health probe, is no reason to give up.
                with contextlib.suppress(multiprocessing.AuthenticationError, EOFError):
                    link = self._listener.accept()
                    links[link.recv()] = link
        return Peers(0, workers, *([links[use, r] for r in range(1, workers)] for use in _USES))


class Peers:
    """This rank's links: rank 0, the leader, has one to every other rank, and they one to it."""

    def __init__(
        self,
        rank: int = 0,
        workers: int = 1,
        links: Sequence[Connection] = (),
        pulses: Sequence[Connection] = (),
    ) -> None:
        self.rank = rank
        self.workers = workers
        self.leads = rank == 0
        self._links = links
        # Nothing is ever sent over these, so the kernel's keep-alive probes always run.
        self._pulses = pulses
        _set_option(links, socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def join(cls, address: RendezvousAddress, rank: int, workers: int) -> "Peers":
        links = []
        with _reaching_others():
            for use in _USES:
                links.append(Client((address.host, address.port), authkey=address.secret))
                links[-1].send((use, rank))
        return cls(rank, workers, links[:1], links[1:])

    def notice_cuts_after(self, seconds: float) -> None:
        """Have `cut` say yes once another node has been out of reach for about this long."""
        _set_option(self._pulses, socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        every_s = min(max(round(seconds / 4), 1), 32_000)
        for name, value in {"KEEPIDLE": every_s, "KEEPINTVL": every_s, "KEEPCNT": 3}.items():
            if option := getattr(socket, f"TCP_{name}", None):
                _set_option(self._pulses, socket.IPPROTO_TCP, option, value)

    def cut(self) -> bool:
        """Say whether the network has failed; a rank that has merely ended does not count."""
        for pulse in self._pulses:
            with socket.fromfd(pulse.fileno(), socket.AF_INET, socket.SOCK_STREAM) as same:
                if same.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) in _UNREACHABLE:
                    return True
        return False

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

    def broadcast(self, compute: Callable[[], Value]) -> Value:
        """Wait for all ranks, then return to each the result of the leader's call."""
        return self.merge(None, lambda _: compute())

    def barrier(self) -> None:
        """Wait for all ranks."""
        self.broadcast(lambda: None)

    def gather(self, value: Value) -> list[Value]:
        """Return every rank's value, in rank order."""
        return self.merge(value, list)


@contextlib.contextmanager
def _reaching_others() -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError) as error:
        raise WorkerLostError(f"Another worker went away ({error!r}).") from None


def _set_option(links: Sequence[Connection], level: int, option: int, value: int) -> None:
    for link in links:
        with socket.fromfd(link.fileno(), socket.AF_INET, socket.SOCK_STREAM) as same:
            same.setsockopt(level, option, value)
