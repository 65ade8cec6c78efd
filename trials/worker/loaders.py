"""Loader workers as their trainer sees them: batches in order, made a bounded distance ahead."""

import collections
import contextlib
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, as_completed
from typing import Any, Self, TypeAlias

from algoray.runner.data import Batch, Share, Source
from algoray.runner.errors import AlgorayError, UsageError, WorkerLostError
from algoray.runner.system.children import call_in_child
from algoray.trials.worker.loader_link import BROKEN, Link, Loader, listen

# Runs so many copies of a loader on this node, each again if it is killed, until all return.
Launch: TypeAlias = Callable[[Callable[[], int], int], None]

# Batches that may wait for the trainer, besides the one that each loader is making.
SPARE_BATCHES = 2
_RESTARTS = 10
_TRIES_PER_BATCH = 3
# Loaders that take longer to start, or to bring a batch, are frozen.
_PATIENCE_S = 600.0
_STOP_TIMEOUT_S = 10.0


def _in_background(call: Callable[..., Any], *arguments: Any) -> Future[Any]:
    """Like an executor's `submit`, whose threads would keep a failed process from ending."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(call(*arguments))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True, name="algoray-loaders").start()
    return future


def in_child_processes(loader: Callable[[], int], count: int) -> None:
    """The `Launch` for runs without Ray."""

    def keep_running() -> int:
        one_thread = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        for _ in range(_RESTARTS):
            with contextlib.suppress(WorkerLostError):
                return call_in_child(loader, one_thread)
        return call_in_child(loader, one_thread)

    for finished in as_completed([_in_background(keep_running) for _ in range(count)]):
        finished.result()


class Loaders(Iterator[Batch]):
    """A worker's training batches from `position` on.

    Entering waits until every loader has opened the data. No batch is ordered before the first is
    asked for, so only their start is off the clock.
    """

    def __init__(
        self,
        reopen: Callable[[], Source],
        fingerprint: str,
        seed: int,
        share: Share,
        position: int,
        count: int,
        launch: Launch | None = None,
    ) -> None:
        self._listener = listen()
        self._loader = Loader(
            self._listener.family,
            self._listener.getsockname(),
            secrets.token_bytes(32),
            reopen,
            seed,
            share,
            position,
        )
        self._fingerprint = fingerprint
        self._count = count
        self._launch = launch or in_child_processes
        self._changed = threading.Condition()
        self._links: set[Link] = set()
        self._arrivals = 0
        # The next batch for the trainer, the next to order, and the first not to order yet.
        self._wanted = self._unordered = self._limit = position
        self._made: dict[int, Batch | AlgorayError] = {}
        self._lost: list[int] = []
        self._tries = collections.Counter[int]()
        self._failure: AlgorayError | None = None

    def __enter__(self) -> Self:
        _in_background(self._accept)
        self._running = _in_background(self._launch, self._loader, self._count)
        self._running.add_done_callback(self._on_ended)
        try:
            with self._changed:
                if not self._changed.wait_for(
                    lambda: self._failure or self._arrivals >= self._count, _PATIENCE_S
                ):
                    raise UsageError(
                        f"Only {self._arrivals} of {self._count} loader workers started in "
                        f"{_PATIENCE_S:.0f} s. Give a smaller --loader-workers."
                    )
                if self._failure:
                    raise self._failure
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._fail(WorkerLostError("The loader workers were stopped."))
        with self._changed:
            self._made.clear()
            for link in self._links:
                link.interrupt()
        with contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        with contextlib.suppress(TimeoutError):
            self._running.exception(_STOP_TIMEOUT_S)

    def __next__(self) -> Batch:
        with self._changed:
            self._limit = self._wanted + 1 + self._count + SPARE_BATCHES
            self._changed.notify_all()
            if not self._changed.wait_for(
                lambda: self._failure or self._wanted in self._made, _PATIENCE_S
            ):
                raise WorkerLostError(f"No loader worker brought a batch in {_PATIENCE_S:.0f} s.")
            outcome = self._failure or self._made[self._wanted]
            if isinstance(outcome, AlgorayError):
                raise outcome
            del self._made[self._wanted]
            self._wanted += 1
        return outcome

    def _fail(self, error: AlgorayError) -> None:
        with self._changed:
            self._failure = self._failure or error
            self._changed.notify_all()

    def _on_ended(self, running: Future[None]) -> None:
        why = running.exception() or "they cannot reach their trainer"
        self._fail(WorkerLostError(f"The loader workers ended early: {why}"))

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                _in_background(self._attend, Link(self._listener.accept()[0]))

    def _attend(self, link: Link) -> None:
        """Keep one loader busy, for as long as it lives."""
        with self._changed:
            self._links.add(link)
        try:
            link.authenticate(self._loader.secret, accepted=True)
            self._greet(link.receive())
            while (index := self._next_order()) is not None:
                self._fetch(link, index)
        except BROKEN:
            pass
        except Exception as error:
            self._fail(WorkerLostError(f"A batch could not be received: {error!r}"))
        finally:
            with self._changed:
                self._links.remove(link)
                link.close()

    def _greet(self, opened: str | AlgorayError) -> None:
        if isinstance(opened, AlgorayError):
            self._fail(opened)
        elif opened != self._fingerprint:
            self._fail(UsageError("The data was prepared anew during the run. Start it again."))
        with self._changed:
            self._arrivals += 1
            self._changed.notify_all()

    def _next_order(self) -> int | None:
        with self._changed:
            self._changed.wait_for(
                lambda: self._failure or self._lost or self._unordered < self._limit
            )
            if self._failure:
                return None
            if self._lost:
                return self._lost.pop(0)
            self._unordered += 1
            return self._unordered - 1

    def _fetch(self, link: Link, index: int) -> None:
        try:
            link.send(index)
        except BROKEN:
            self._order_again(index, tried=False)
            raise
        try:
            made = link.receive()
        except BROKEN:
            self._order_again(index, tried=True)
            raise
        with self._changed:
            self._made[index] = made
            self._changed.notify_all()

    def _order_again(self, index: int, *, tried: bool) -> None:
        with self._changed:
            self._tries[index] += tried
            self._lost.append(index)
            if self._tries[index] == _TRIES_PER_BATCH:
                self._fail(
                    WorkerLostError(
                        f"{_TRIES_PER_BATCH} loader workers died while making batch {index}. "
                        "If memory is short, give a smaller --loader-workers."
                    )
                )
            self._changed.notify_all()
