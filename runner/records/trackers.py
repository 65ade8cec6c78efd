"""Where measurements go besides the CSV files."""

import os
import socket
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from algoray.runner.errors import UsageError
from algoray.runner.records import events
from algoray.runner.records.histograms import Histogram


class Tracker(Protocol):
    def log(self, step: int, values: Mapping[str, float]) -> None: ...
    def log_histograms(self, step: int, found: Mapping[str, Histogram]) -> None: ...
    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, folder: Path, resumed_at: int | None) -> None:
        name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}.{os.getpid()}"
        self._file = (folder / name).open("ab", buffering=0)
        self._file.write(events.opening())
        if resumed_at is not None:
            self._file.write(events.restart(resumed_at + 1))  # Hides the work that was lost.

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._file.write(b"".join(events.scalar(step, *item) for item in values.items()))

    def log_histograms(self, step: int, found: Mapping[str, Histogram]) -> None:
        self._file.write(b"".join(events.histogram(step, *item) for item in found.items()))

    def close(self) -> None:
        self._file.close()


class WeightsAndBiases:
    def __init__(self, folder: Path, name: str, run_id: str, config: Mapping[str, Any]) -> None:
        import wandb

        project = os.environ.get("WANDB_PROJECT", "algoray")
        try:
            self._run = wandb.init(
                project=project, name=name, id=run_id, resume="allow", dir=folder, config={**config}
            )
        except wandb.Error as error:
            raise UsageError(
                f"Weights & Biases did not start on {socket.gethostname()}: {error}\n"
                "Log in there, set WANDB_MODE=offline, or leave --wandb out; then add --resume."
            ) from None
        # W&B's own step may never go back, but ours does at a resume.
        self._run.define_metric("*", step_metric="global_step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({**values, "global_step": step})

    def log_histograms(self, step: int, found: Mapping[str, Histogram]) -> None:
        import wandb

        charts = {
            name: wandb.Histogram(np_histogram=(one.counts, one.edges))  # type: ignore[arg-type]
            for name, one in found.items()
            if len(one.counts) <= wandb.Histogram.MAX_LENGTH
        }
        self._run.log({**charts, "global_step": step})

    def close(self) -> None:
        self._run.finish()
