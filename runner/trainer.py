"""The runner's only view of a framework."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from algoray.runner.checkpoint.snapshot import Codec
from algoray.runner.compilation import CompilationTimer
from algoray.runner.data import Batch
from algoray.runner.facts import Kernels, Ruleset, Setup

SPLIT_METRIC = (
    "An array that is split over workers cannot be logged, since only rank 0 logs. Gather it on "
    "every rank first, or log its histogram."
)


class State(NamedTuple):
    """What a submission's functions hand back, in their order."""

    optimizer: Any
    params: Any
    model: Any


@dataclass(frozen=True)
class RankInfo:
    """One worker's place in a trial."""

    host: str = "127.0.0.1"
    local_rank: int = 0
    local_workers: int = 1
    node_rank: int = 0
    # Among the GPUs that this process sees.
    gpu_index: int = 0


@dataclass(frozen=True)
class Hardware:
    """What a trainer needs to set its framework up."""

    rank_info: RankInfo
    gpu: bool
    devices: int
    threads: int
    setup: Setup
    kernels: Kernels
    compile_cache: Path | None
    # Whether a short compilation matters more than quick steps, as at the tiny size.
    quick_compile: bool = False


class Keys(Protocol):
    """The random keys that the benchmark hands to a submission."""

    optimizer_init: Any
    model_init: Any

    def for_step(self, step: int) -> Sequence[Any]:
        """Return the keys of `data_selection` and `update_params`."""

    def for_prepare(self, step: int) -> Any:
        """Return the key of the `prepare_for_eval` that follows this step."""


# Starts on a batch, and returns the function that fetches this worker's rows of the result.
Predictor = Callable[[Batch], Callable[[], Mapping[str, np.ndarray]]]


class Trainer(Protocol):
    """One worker's devices. Methods that take a `State` may communicate, except `mark`."""

    # The official settings that this process could not take on, each as a sentence.
    missed_settings: Sequence[str]

    def attach(self, workload: Any) -> None: ...

    def note_model(self, params: Any) -> None:
        """Take note of a new model, before the submission can change it."""

    def device_names(self) -> list[str]: ...

    def keys(self, seed: int, ruleset: Ruleset) -> Keys: ...

    def place(self, batches: list[Batch]) -> list[Batch]:
        """Return training batches as submissions see them, without waiting for the devices."""

    def mark(self, state: State) -> Callable[[], Any] | None:
        """Return a function that waits for the work issued so far, unless all is done already."""

    def wait(self) -> None:
        """Wait until the devices are idle."""

    def hold(self, scalar: Any) -> Any:
        """Return a copy that `float` can read later, whatever becomes of the original."""

    def evaluating(self, state: State) -> AbstractContextManager[Predictor]: ...

    def weights(self, state: State) -> Iterator[tuple[str, np.ndarray]]:
        """Yield each whole parameter with its name."""

    def codec(self) -> Codec: ...

    def peak_device_bytes(self) -> int | None: ...

    def timed_compilation(self) -> AbstractContextManager[CompilationTimer]:
        """Return a block in which the framework's compilation is timed."""

    def trace(self, folder: Path) -> AbstractContextManager[Any]:
        """Return a block whose work is written to the folder as the framework's own trace."""

    def add_up(self, numbers: int) -> float:
        """Sum that many ones over all devices, in one collective, and return one of the sums."""

    def close(self) -> None: ...
