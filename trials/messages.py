"""All that passes between a command's processes, as frozen values. `Control` is the loop's own."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

from algoray.runner.control import Control
from algoray.runner.errors import AlgorayError
from algoray.runner.progress import Row
from algoray.runner.records.result import Result
from algoray.runner.wording import counted
from algoray.trials.mailbox import Address
from algoray.trials.plan import Plan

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
        if self.gpu_share < 1:
            return f"1 worker with {self.gpu_share:g} of a {kind}"
        workers, devices = counted(self.workers, "worker"), counted(self.devices, kind)
        return f"{workers} with {devices} on {counted(len(self.per_node), 'node')}"


@dataclass(frozen=True)
class Assignment:
    """From the driver to a new group of workers: the attempt that they are to serve."""

    job: Callable[[Any], object]
    layout: Layout
    attempt: str


@dataclass(frozen=True)
class Start:
    """From the driver to the workers: how an attempt stands to what its folder holds.

    A restart follows earlier attempts from step 0, since their checkpoints lack some state.
    """

    kind: Literal["fresh", "replace", "resume", "restart"]
    earlier_attempts: int = 0
    # For how long earlier attempts and calibrations have held the devices.
    held_s: float = 0.0

    @property
    def continues(self) -> bool:
        return self.kind in ("resume", "restart")


@dataclass(frozen=True)
class WorkersPlaced:
    """From the leader to the driver; until then, news of a loss is about earlier workers."""

    placement_group: object


@dataclass(frozen=True)
class WorkersLost:
    """From Ray Train's controller to the driver."""

    summary: str
    details: str


@dataclass(frozen=True)
class WorkerReport:
    """From each worker to the leader, for the result."""

    node: str
    gpu_ids: tuple[str, ...]
    device_bytes: int
    host_bytes: int
    # The hyperparameters that nothing has read.
    unread: frozenset[str]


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
    # Whether the worker knows of a suspension. If so, and it is not training, it never will.
    suspending: bool = False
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
    # What the job returned; its type is the job's.
    answer: object = None

    @property
    def activity(self) -> tuple[int, int, int]:
        """Changes whenever the worker gets on with its work."""
        return self.pid, self.phases_entered, self.step

    @property
    def place(self) -> str:
        place = f"{self.phase} at step {self.step}"
        return f"{place}, in {self.stack}" if self.stack else place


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


@dataclass(frozen=True)
class TrialNews:
    """A message from the sweep's trial that has this key."""

    key: str
    message: WorkerStatus | Notice | Ended


@dataclass(frozen=True)
class Replay:
    """From a sweep to a Tune trial that stands for a finished one: the evaluations to report."""

    evaluations: tuple[Row, ...]


def statuses_of(attempt: str) -> Address[WorkerStatus]:
    return Address(attempt)


def controls_for_worker(attempt: str, rank: int) -> Address[Control]:
    return Address(f"{attempt}/{rank}")


def assignments_for(group: str) -> Address[Assignment | None]:
    """None tells a group of workers that no attempt follows."""
    return Address(f"{group}/workers")


def closing_of(group: str) -> Address[None]:
    """Any message here tells the group's controller to start no more workers."""
    return Address(f"{group}/controller")


def news_of_group(group: str) -> Address[WorkersPlaced | WorkersLost]:
    return Address(group)


def news_for_sweep(sweep: str) -> Address[TrialNews]:
    return Address(sweep)


def controls_for_trial(key: str) -> Address[Control]:
    return Address(key)


def work_for_trial(key: str) -> Address[Plan | Replay]:
    return Address(f"{key}/work")
