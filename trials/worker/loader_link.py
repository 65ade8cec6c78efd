"""The socket between a trainer and one of its loaders, and the loader's side of the work.

Batches cross it as raw bytes, at a twentieth of the cost of Ray's object store. It has no file
and no shared memory, so a kill leaves nothing behind, and either end notices the other's death.
"""

import contextlib
import multiprocessing
import pickle
import secrets
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing import connection
from typing import Any

import numpy as np

from algoray.runner.data import Share, Source
from algoray.runner.system.children import portable

# What a link raises once its other end is gone, or was a stranger.
BROKEN = (EOFError, OSError, multiprocessing.AuthenticationError)


def listen() -> socket.socket:
    """Return a listening socket that only this machine can reach."""
    if sys.platform != "linux":
        return socket.create_server(("127.0.0.1", 0))
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"\0algoray-{secrets.token_hex(8)}")
    listener.listen()
    return listener


class Link:
    """Sends and receives objects; their arrays are copied by the system, outside Python's lock."""

    def __init__(self, connected: socket.socket) -> None:
        connected.setblocking(True)
        if connected.family == socket.AF_INET:
            connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connected.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
        self._socket = connected
        self._messages = connection.Connection(connected.dup().detach())

    def authenticate(self, secret: bytes, *, accepted: bool) -> None:
        """Have both ends prove that they know the secret, before anything is unpickled."""
        steps = [connection.deliver_challenge, connection.answer_challenge]
        for step in steps if accepted else reversed(steps):
            step(self._messages, secret)

    def send(self, value: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        outline = pickle.dumps(value, protocol=5, buffer_callback=buffers.append)
        self._messages.send((outline, [buffer.raw().nbytes for buffer in buffers]))
        for buffer in buffers:
            self._socket.sendall(buffer.raw())

    def receive(self) -> Any:
        outline, sizes = self._messages.recv()
        buffers = [np.empty(size, np.uint8).data for size in sizes]
        for rest in buffers:
            while rest.nbytes:
                if not (count := self._socket.recv_into(rest, 0, socket.MSG_WAITALL)):
                    raise EOFError
                rest = rest[count:]
        return pickle.loads(outline, buffers=buffers)

    def interrupt(self) -> None:
        """Break the link, from any thread."""
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        self._messages.close()
        self._socket.close()


@dataclass(frozen=True)
class Loader:
    """The work of one loader, to be called in any process on the trainer's node."""

    family: socket.AddressFamily
    address: Any
    secret: bytes = field(repr=False)
    reopen: Callable[[], Source]
    seed: int
    share: Share
    position: int

    def __call__(self) -> int:
        """Make the batches that the trainer orders until it hangs up; return how many."""
        made = 0
        own = socket.socket(self.family)
        with contextlib.closing(Link(own)) as link, contextlib.suppress(*BROKEN):
            own.connect(self.address)
            link.authenticate(self.secret, accepted=False)
            source = _attempt(self.reopen)
            if not isinstance(source, Source):
                link.send(source)
                return made
            # Thrown away: the first call imports, shuffles, and after a resume may seek.
            _attempt(source.train_batch, self.seed, self.position, self.share)
            link.send(source.fingerprint)
            while True:
                link.send(_attempt(source.train_batch, self.seed, link.receive(), self.share))
                made += 1
        return made


def _attempt(call: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return call(*arguments)
    except Exception as error:
        return portable(error)
