"""The records of a trial's start and end, which the driver and rank 0 both use."""

import json
import math
import re
from collections.abc import Collection
from contextlib import suppress
from typing import Any

from algoray.runner.errors import UsageError
from algoray.runner.options.config import RunConfig
from algoray.runner.options.user_files import decode
from algoray.runner.progress import Row
from algoray.runner.records.history import HISTORY
from algoray.runner.records.measurements import EVALUATIONS
from algoray.runner.records.result import RESULT, Result
from algoray.runner.system import storage
from algoray.runner.system.files import require_version, strict_json, writing
from algoray.scoring.read.csv_files import UnreadableError, parse_table
from algoray.trials.folder import code_copy
from algoray.trials.plan import Plan
from algoray.workloads.registry import origin_of

FORMAT_VERSION = 2


CONFIG = "config.json"
# What a submission wrote on a node that does not share its project's folder.
OUTPUTS = "submission_files"


_RECORD = re.compile(
    r"(config|result|hparams|flags_\d+|meta_data_\d+)\.json|(eval_)?measurements\.csv|"
    r"checkpoint_\d+|sweep\.json"
)
# These are ours too, but say nothing of whether a trial has run here.
_COMPANION = re.compile(
    rf"{code_copy.FOLDER}(\.json|\.zip)?|{OUTPUTS}|{HISTORY}|events\.out\.tfevents\.\d+\..*|traces|"
    r"wandb|(eval_)?measurements\.csv\.\d+\.bak"
)
_LOG = re.compile(r"(ray|worker_\d+)\.log|\.status\.json|\.probe\..*")


def has_records(store: storage.Store) -> bool:
    return any(map(_RECORD.fullmatch, store.names()))


def remove_records(store: storage.Store, *, logs: bool = False, keep: Collection[str] = ()) -> None:
    """Remove what a trial wrote, and nothing that others have put in its folder."""
    patterns = [_RECORD, _COMPANION, *[_LOG] * logs]
    ours = [name for name in store.names() if any(p.fullmatch(name) for p in patterns)]
    # These two go first, so that what a kill leaves is neither a result nor resumed.
    for name in sorted(ours, key=lambda name: (name != RESULT, name != CONFIG)):
        if name not in keep:
            store.remove(name)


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


def is_final(plan: Plan, result: Result | None) -> bool:
    """Say whether a stored result is the plan's outcome, so that nothing is left to run."""
    if result is None or result.status == "failed":
        return False
    return result.ended_by != "max_steps" or result.steps == plan.schedule.max_steps


def evaluations(store: storage.Store, *, whole_lines: bool = False) -> list[Row]:
    """Return the rows that the trial has written; none, if their file cannot be read."""
    text = decode(store.read(EVALUATIONS) or b"")
    text = text.rpartition("\n")[0] + "\n" if whole_lines else text
    try:
        columns = parse_table(text).columns
        # The reader gives NaN for an empty cell too, and a loss that is NaN must be kept.
        filled = parse_table(re.sub(r"(?i)\bnan\b", "0", text)).columns
    except UnreadableError:
        return []
    rows = (
        {k: float(columns[k][n]) for k in columns if not math.isnan(filled.get(k, columns[k])[n])}
        for n in range(max(map(len, columns.values())))
    )
    return [row for row in rows if {"global_step", "score"} <= row.keys()]


def resume_record(plan: Plan, store: storage.Store) -> dict[str, Any] | None:
    """Return the record of the earlier attempts that this one follows, if any."""
    if plan.config.resume:
        return stored_start(store)
    with suppress(UsageError):
        if (start := stored_start(store)) and start["job"] == plan.job:
            return start
    return None


def replaces(plan: Plan, store: storage.Store) -> bool:
    """Say whether the folder still holds the records that this trial is to overwrite."""
    return resume_record(plan, store) is None and has_records(store)


def begin(plan: Plan, store: storage.Store, **seen: Any) -> int:
    """Record an attempt, and return the number before it; only now does `--overwrite` remove.

    `seen` has the fields of the result that the workers know from the start.
    """
    start = resume_record(plan, store)
    earlier = start["attempts"] if start else 0
    with writing(store.location):
        if start:
            store.remove(RESULT)
        else:
            # The first steps may have been traced already.
            remove_records(store, keep=["traces"] * plan.config.profile)
        if plan.submission.bundle and not code_copy.manifest_of(store):
            code_copy.save(store, plan.submission.bundle)
        origin = origin_of(plan.facts)
        record = {
            "format_version": FORMAT_VERSION,
            "config": plan.config.model_dump(),
            "submission": plan.submission.identity,
            "submission_sha256": plan.submission.sha256,
            "submission_digests": plan.submission.digests,
            "target": plan.target,
            "budget_s": plan.schedule.budget_s,
            "time_scale": plan.time_scale,
            "workload_file": origin.place if origin and origin.code else None,
            "job": plan.job,
            "calibration": plan.calibration and plan.calibration.model_dump(),
            "attempts": earlier + 1,
            **seen,
        }
        store.write(CONFIG, strict_json(record))
        if plan.config.hparams is not None:
            store.write("hparams.json", strict_json(plan.config.hparams))
        for stem, content in plan.companions.items():
            store.write(f"{stem}_{earlier}.json", strict_json(content))
    return int(earlier)
