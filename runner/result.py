"""`result.json`: how a trial ended, and everything needed to trust that."""

import json
from pathlib import Path
from typing import Any, Literal

import pydantic

from algoray.runner.errors import UsageError
from algoray.runner.files import require_version, strict_json, write_atomically, writing

FORMAT_VERSION = 1
RESULT = "result.json"


class Result(pydantic.BaseModel, frozen=True):
    """A trial's outcome; `docs/formats.md` explains each field."""

    format_version: int = FORMAT_VERSION
    status: Literal["reached", "missed", "diverged", "failed", "pruned"]
    ended_by: str
    workload: str
    framework: str
    submission: str
    folder: str
    target: dict[str, Any]
    budget_s: float
    time_to_target_s: float | None = None
    steps_to_target: int | None = None
    steps: int = 0
    batch_size: int | None = None
    submission_time_s: float = 0.0
    eval_time_s: float = 0.0
    logging_time_s: float = 0.0
    data_wait_s: float = 0.0
    preemption_count: int = 0
    metrics: dict[str, int | float | None] = {}
    weights_digest: str | None = None
    departures: list[str] = []
    warnings: list[str] = []
    error: str | None = None
    hardware: dict[str, Any] = {}
    config: dict[str, Any]
    versions: dict[str, str]
    submission_sha256: str

    def to_json(self) -> str:
        return strict_json(self.model_dump())

    def write(self, folder: Path) -> None:
        with writing(folder / RESULT):
            write_atomically(folder / RESULT, self.to_json())

    @classmethod
    def read(cls, folder: str | Path) -> "Result":
        """Return the result in a trial's folder."""
        path = Path(folder) / RESULT
        try:
            stored = json.loads(path.read_bytes())
            require_version(stored["format_version"], FORMAT_VERSION, path)
            return cls(**stored)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{path} cannot be read: {error}. Restore or delete it.") from None
