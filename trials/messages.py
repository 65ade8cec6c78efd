"""All that passes between a command's processes, as frozen values. `Control` is the loop's own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from algoray.runner.errors import AlgorayError
from algoray.runner.progress import Row
from algoray.runner.records.result import Result
from algoray.runner.wording import counted

Phase: TypeAlias = Literal[
    "starting", "opening the data", "setting up", "compiling", "training", "evaluating", "saving"
]


@dataclass(frozen=True)
class Layout:
    # The workers on each node.
    per_node: tuple[int, ...] = (1,)
    devices_per_worker: int = 1
    gpu: bool = False
    accelerator: str | None = None
    # For each worker's operations on the CPU.
    threads: int = 1
    # The part of each GPU that the trial holds.
    gpu_share: float = 1

    @property
    def workers(self) -> int:
        return sum(self.per_node)

    @property
    def devices(self) -> int:
        return self.workers * self.devices_per_worker

    def __str__(self) -> str:
        kind = f"{self.accelerator or ''} GPU".strip() if self.gpu else "CPU device"
        parts = (self.workers, "worker"), (self.devices, kind), (len(self.per_node), "node")
        if self.gpu_share < 1:
            return f"1 worker with {self.gpu_share:g} of a {kind}"
        return "{} with {} on {}".format(*(counted(*part) for part in parts))


@dataclass(frozen=True)
class Assignment:
    """From the driver to a new group of workers: the attempt that they are to serve."""

    job: Callable[[Any], Any]
    layout: Layout
    attempt: str


def worker_address(attempt: str, rank: int) -> str:
    """Return where the driver sends a worker's controls; statuses go to the attempt's name."""
    return f"{attempt}/{rank}"


@dataclass(frozen=True)
class WorkerStatus:
    """From each worker to the driver, four times a second."""

    rank: int = 0
    host: str = ""
    node_id: str = ""
    # 0 until the worker has been heard.
    pid: int = 0
    unix_s: float = 0.0
    phase: Phase = "starting"
    phases_entered: int = 0
    # The innermost calls of a worker that has not moved on since its last status.
    stack: str = ""
    # Whether the loop has begun, so that a suspension gives a checkpoint.
    training: bool = False
    step: int = 0
    clock_s: float = 0.0
    past_budget: bool = False
    # The step and the clock at the newest checkpoint, which no restart can undo.
    saved_step: int = 0
    saved_s: float = 0.0
    evaluation: Row = field(default_factory=dict)
    # Each of these is sent once in an attempt.
    new_evaluations: tuple[Row, ...] = ()
    new_lines: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    done: bool = False
    failure: AlgorayError | None = None
    answer: Any = None

    @property
    def activity(self) -> tuple[int, int, int]:
        """Changes whenever the worker gets on with its work."""
        return self.pid, self.phases_entered, self.step

    @property
    def place(self) -> str:
        return f"{self.phase} at step {self.step}" + f", in {self.stack}" * bool(self.stack)


@dataclass(frozen=True)
class Notice:
    """From a sweep's trial to its scheduler: a line for the console."""

    text: str


@dataclass(frozen=True)
class Ended:
    """From a sweep's trial to its scheduler; with neither result nor error, it was suspended."""

    result: Result | None = None
    error: str | None = None
    # Whether a Tune scheduler suspended it, and may want it again.
    paused: bool = False
