"""What a trial records of its start, in every release's form, and its rows as stored."""

import json
from dataclasses import replace
from typing import Any

import pydantic

from algoray.runner.errors import UsageError
from algoray.runner.facts import Ruleset
from algoray.runner.options.config import TrialConfig
from algoray.runner.progress import Row
from algoray.runner.records.calibration import Calibration
from algoray.runner.records.conditions import Conditions
from algoray.runner.system.files import require_version, strict_json
from algoray.scoring.read.csv_files import UnreadableError, parse_table
from algoray.trials.plan import Plan

FORMAT_VERSION = 3


class StartRecord(pydantic.BaseModel, frozen=True):
    """`config.json`, which each attempt writes as it begins."""

    format_version: int = FORMAT_VERSION
    config: TrialConfig
    # What must not change at a resume: a built-in algorithm's name, else the code's hash.
    submission: str
    submission_sha256: str = ""
    submission_digests: dict[str, str] = {}
    target: dict[str, Any] = {}
    budget_s: float | None = None
    time_scale: float | None = None
    # Where the workload is defined, if it is the user's own.
    workload_file: str | None = None
    key_ruleset: Ruleset
    # Tells a command's own restarts from another command's work.
    job: str
    calibration: Calibration | None = None
    attempts: int
    # These are known only once workers have started.
    batch_size: int | None = None
    hardware: dict[str, Any] = {}
    conditions: Conditions | None = None

    @classmethod
    def of(cls, plan: Plan, **more: Any) -> "StartRecord":
        return cls(
            config=plan.config,
            submission=plan.submission.identity,
            submission_sha256=plan.submission.sha256,
            submission_digests=plan.submission.digests,
            target=plan.target,
            budget_s=plan.schedule.budget_s,
            time_scale=plan.time_scale,
            workload_file=plan.origin.place if plan.origin and plan.origin.bundle else None,
            key_ruleset=plan.key_ruleset,
            job=plan.job,
            calibration=plan.calibration,
            **more,
        )

    @classmethod
    def parse(cls, stored: bytes, origin: object) -> "StartRecord":
        try:
            content = json.loads(stored)
            require_version(content["format_version"], FORMAT_VERSION, origin)
            return cls(**_migrated(content))
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(
                f"{origin} cannot be read: {error}. Restore it, or use --overwrite."
            ) from None

    def to_json(self) -> str:
        return strict_json(self.model_dump())

    def seen(self) -> dict[str, Any]:
        """Return the fields of a result that the workers knew from the start."""
        return {
            "batch_size": self.batch_size,
            "hardware": self.hardware,
            "conditions": self.conditions,
        }

    def continued_by(self, plan: Plan) -> Plan:
        """Return the plan with all that it takes over from the trial's earlier attempts."""
        calibration = plan.calibration or self.calibration
        return replace(self.followed_by(plan), calibration=calibration)

    def followed_by(self, plan: Plan) -> Plan:
        """Return the plan with this trial's choices wherever its user has made none."""
        inherited = {name: getattr(self.config, name) for name in plan.inherits}
        return replace(plan.changed(**inherited), key_ruleset=self.key_ruleset)


def _migrated(content: dict[str, Any]) -> dict[str, Any]:
    """Return a record of any release in today's form."""
    # Version 1 had no such option, and always mended the faults.
    content["config"] = {"official_faults": "fix", **content["config"]}
    # Raw seconds used to be every workload's default.
    content["config"]["time_scale"] = content["config"].get("time_scale") or "off"
    if content["format_version"] < 3:
        content["key_ruleset"] = content["config"]["ruleset"]
    return content


def parse_evaluations(stored: bytes, *, whole_lines: bool) -> list[Row]:
    """Return the rows of `eval_measurements.csv`; none, if it cannot be read."""
    try:
        rows = parse_table(stored[: stored.rfind(b"\n") + 1] if whole_lines else stored).rows()
    except UnreadableError:
        return []
    return [row for row in rows if {"global_step", "score"} <= row.keys()]
