"""The records of a trial's start and end, which the driver and rank 0 both use."""

import csv
import json
from contextlib import suppress
from typing import Any

from algoray.runner.errors import UsageError
from algoray.runner.options.config import RunConfig
from algoray.runner.options.user_files import decode
from algoray.runner.progress import Row
from algoray.runner.records.measurements import EVALUATIONS
from algoray.runner.records.result import RESULT, Result
from algoray.runner.system import storage
from algoray.runner.system.files import require_version, strict_json, writing
from algoray.trials import stored_code
from algoray.trials.messages import Plan

FORMAT_VERSION = 2


CONFIG = "config.json"
# What a submission wrote on a node that does not share its project's folder.
OUTPUTS = "submission_files"


def is_record(name: str) -> bool:
    return not name.startswith(".") and not name.endswith(".log")


def stored_start(store: storage.Store) -> dict[str, Any] | None:
    """Return what the trial's first attempt recorded, if there was one."""
    if (stored := store.read(CONFIG)) is None:
        return None
    path = storage.join(store.location, CONFIG)
    try:
        start: dict[str, Any] = json.loads(stored)
        require_version(start["format_version"], FORMAT_VERSION, path)
        # Version 1 had no such option, and always mended the faults.
        return {**start, "config": RunConfig(**{"official_faults": "fix", **start["config"]})}
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{path} cannot be read: {error}. Restore it, or use --overwrite."
        ) from None


def stored_result(store: storage.Store) -> Result | None:
    stored = store.read(RESULT)
    return None if stored is None else Result.parse(stored, storage.join(store.location, RESULT))


def evaluations(store: storage.Store) -> list[Row]:
    """Return the rows that the trial has written, as far as they can still be read."""
    rows: list[Row] = []
    with suppress(ValueError, TypeError, csv.Error):
        for row in csv.DictReader(decode(store.read(EVALUATIONS) or b"").splitlines()):
            rows.append({name: float(cell) for name, cell in row.items() if cell != ""})
    return [row for row in rows if {"global_step", "score"} <= row.keys()]


def carries_on(plan: Plan, store: storage.Store) -> dict[str, Any] | None:
    """Return the record of the earlier attempts that this one follows, if any."""
    if plan.config.resume:
        return stored_start(store)
    with suppress(UsageError):
        if (start := stored_start(store)) and start["job"] == plan.job:
            return start
    return None


def begin(plan: Plan, store: storage.Store) -> int:
    """Record an attempt, and return the number before it.

    Only now, with all input checked, does `--overwrite` remove anything.
    """
    start = carries_on(plan, store)
    earlier = start["attempts"] if start else 0
    with writing(store.location):
        store.remove(RESULT)
        for name in () if start else filter(is_record, store.names()):
            store.remove(name)
        if plan.entry.bundle and not stored_code.manifest_of(store):
            stored_code.save(store, plan.entry.bundle)
        record = {
            "format_version": FORMAT_VERSION,
            "config": plan.config.model_dump(),
            "submission": plan.entry.identity,
            "submission_sha256": plan.entry.sha256,
            "target": plan.target,
            "budget_s": plan.schedule.budget_s,
            "time_scale": plan.time_scale,
            "job": plan.job,
            "calibration": plan.calibration and plan.calibration.model_dump(),
            "attempts": earlier + 1,
        }
        store.write(CONFIG, strict_json(record))
        if plan.config.hparams is not None:
            store.write("hparams.json", strict_json(plan.config.hparams))
        for stem, content in plan.companions.items():
            store.write(f"{stem}_{earlier}.json", strict_json(content))
    return int(earlier)
