"""`result.json`: how a trial ended, and everything needed to trust that."""

import json
import os
from typing import Any, Literal

import pydantic

from algoray.runner.errors import UsageError
from algoray.runner.records.conditions import Conditions, Standing, Task, conditions_of, standing_of
from algoray.runner.records.step_observer import Divergence
from algoray.runner.system import storage
from algoray.runner.system.files import require_version, strict_json

FORMAT_VERSION = 2
RESULT = "result.json"
_CONDITIONS = pydantic.TypeAdapter(Conditions)


class Result(pydantic.BaseModel, frozen=True):
    """A trial's outcome, with the fields of `result.json`; `Result.read(folder)` opens one."""

    format_version: int = FORMAT_VERSION
    status: Literal["reached", "missed", "diverged", "failed", "pruned"]
    ended_by: str
    # These three are derived where they are not given.
    standing: Standing = Standing.COMPLETE
    void_reason: str | None = None
    conditions: Conditions = Conditions(Task(""))
    workload: str
    framework: str
    submission: str
    folder: str
    target: dict[str, Any]
    budget_s: float
    time_to_target_s: float | None = None
    steps_to_target: int | None = None
    examples_to_target: int | None = None
    steps: int = 0
    batch_size: int | None = None
    submission_time_s: float = 0.0
    time_scale: float | None = None
    raw_time_to_target_s: float | None = None
    raw_submission_time_s: float = 0.0
    eval_time_s: float = 0.0
    logging_time_s: float = 0.0
    data_wait_s: float = 0.0
    held_time_s: float | None = None
    training_share: float | None = None
    preemption_count: int = 0
    peak_device_bytes: int | None = None
    peak_host_bytes: int | None = None
    phases_s: dict[str, float] = {}
    step_parts_s: dict[str, float] = {}
    optimizer_state_bytes: int | None = None
    hyperparameters: dict[str, Any] = {}
    divergence: Divergence | None = None
    metrics: dict[str, int | float | None] = {}
    weights_digest: str | None = None
    departures: list[str] = []
    warnings: list[str] = []
    error: str | None = None
    hardware: dict[str, Any] = {}
    config: dict[str, Any]
    versions: dict[str, str]
    submission_sha256: str
    submission_digests: dict[str, str] = {}

    @pydantic.model_validator(mode="before")
    @classmethod
    def _derive(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Fill in what follows from the other fields, and what earlier releases did not record."""
        record = {"format_version": FORMAT_VERSION, **given}
        conditions = _CONDITIONS.validate_python(record.get("conditions") or conditions_of(record))
        examples, batch_size = record.get("examples_to_target"), record.get("batch_size")
        batches = examples / batch_size if examples and batch_size else None
        standing, reason = standing_of(
            record["status"],
            record["ended_by"],
            conditions.length,
            batches or record.get("steps_to_target"),
            evaluates=record["config"].get("eval_splits") != "none",
        )
        return record | {"conditions": conditions, "standing": standing, "void_reason": reason}

    def to_json(self) -> str:
        return strict_json(self.model_dump())

    @classmethod
    def parse(cls, stored: bytes, origin: object) -> "Result":
        try:
            content = json.loads(stored)
            require_version(content["format_version"], FORMAT_VERSION, origin)
            if content["format_version"] == 1:
                content["raw_time_to_target_s"] = content.get("time_to_target_s")
                content["raw_submission_time_s"] = content.get("submission_time_s", 0.0)
            return cls(**content)
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{origin} cannot be read: {error}. Restore or delete it.") from None

    @classmethod
    def read(cls, folder: str | os.PathLike[str]) -> "Result":
        """Return the result in a trial's folder, given as a path or a URI."""
        with storage.opened(os.fspath(folder)) as store:
            if (stored := store.read(RESULT)) is None:
                raise UsageError(f"{folder} has no {RESULT}. Give a finished trial's folder.")
        return cls.parse(stored, storage.join(store.location, RESULT))
