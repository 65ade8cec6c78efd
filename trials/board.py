"""What a trial's workers and their supervisor tell each other, by way of a shared board."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any, Protocol

from algoray.runner import errors

_KINDS: dict[str, type[errors.AlgorayError]] = {
    kind.__name__: kind
    for kind in (
        errors.UsageError,
        errors.StorageError,
        errors.SuspendedError,
        errors.WorkerLostError,
        errors.TrialError,
    )
}


class Board(Protocol):
    """Small texts by key, seen by all processes of a command."""

    def post(self, key: str, text: str) -> None: ...
    def read(self, key: str) -> str | None: ...
    def clear(self, prefix: str) -> None: ...


class MemoryBoard:
    """The board of a command that is one process."""

    def __init__(self) -> None:
        self._texts: dict[str, str] = {}

    def post(self, key: str, text: str) -> None:
        self._texts[key] = text

    def read(self, key: str) -> str | None:
        return self._texts.get(key)

    def clear(self, prefix: str) -> None:
        self._texts = {k: text for k, text in self._texts.items() if not k.startswith(prefix)}


@dataclass
class Report:
    """One worker's latest word."""

    host: str = ""
    node_id: str = ""
    pid: int = 0
    beats: int = 0
    training: bool = False
    done: bool = False
    step: int = 0
    clock_s: float = 0.0
    # The clock at the newest checkpoint, which no restart can undo.
    saved_s: float = 0.0
    evaluation: dict[str, float] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    # The newest of the lines that the submission has printed, and the count of all.
    printed: list[str] = field(default_factory=list)
    lines_printed: int = 0
    # The error's kind, its message, and when it happened.
    failure: tuple[str, str, float] | None = None
    answer: Any = None

    def dumps(self) -> str:
        return json.dumps(vars(self))

    @classmethod
    def loads(cls, text: str | None) -> "Report":
        return cls(**json.loads(text)) if text else cls()

    def fail(self, error: errors.AlgorayError, unix_s: float) -> None:
        kind = next(name for name, known in _KINDS.items() if isinstance(error, known))
        self.failure = self.failure or (kind, str(error), unix_s)

    def error(self) -> errors.AlgorayError | None:
        return _KINDS[self.failure[0]](self.failure[1]) if self.failure else None


@dataclass
class Word:
    """The supervisor's word to all workers."""

    bound_s: float = float("inf")
    suspend: bool = False
    abort: bool = False

    def dumps(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def loads(cls, text: str | None) -> "Word":
        return cls(**json.loads(text)) if text else cls()
