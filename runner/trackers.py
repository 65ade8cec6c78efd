"""Where measurements go besides the CSV files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol


class Tracker(Protocol):
    def log(self, step: int, values: Mapping[str, float]) -> None: ...
    def close(self) -> None: ...


class TensorBoard:
    def __init__(self, folder: Path, resumed_at: int | None) -> None:
        from tensorboardX import SummaryWriter

        # Hides what a lost attempt logged after its last checkpoint.
        purge = None if resumed_at is None else resumed_at + 1
        self._writer = SummaryWriter(
            str(folder), purge_step=purge, flush_secs=10, filename_suffix=f".{os.getpid()}"
        )

    def log(self, step: int, values: Mapping[str, float]) -> None:
        for name, value in values.items():
            self._writer.add_scalar(name, value, step)

    def close(self) -> None:
        self._writer.close()


class WeightsAndBiases:
    def __init__(self, folder: Path, name: str, run_id: str, config: Mapping[str, Any]) -> None:
        import wandb

        project = os.environ.get("WANDB_PROJECT", "algoray")
        self._run = wandb.init(
            project=project, name=name, id=run_id, resume="allow", dir=folder, config=dict(config)
        )
        # W&B's own step may never go back, but ours does at a resume.
        self._run.define_metric("*", step_metric="global_step")

    def log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.log({**values, "global_step": step})

    def close(self) -> None:
        self._run.finish()
