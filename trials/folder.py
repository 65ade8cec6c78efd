"""A trial's folder: whether the trial starts anew, carries on or is finished."""

import json
import secrets
from contextlib import suppress
from typing import Any

from algoray.runner import storage
from algoray.runner.config import RunConfig
from algoray.runner.errors import UsageError
from algoray.runner.files import require_version, strict_json, writing
from algoray.runner.result import RESULT, Result
from algoray.trials.plan import Plan

FORMAT_VERSION = 1
CONFIG = "config.json"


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
        return {**start, "config": RunConfig(**start["config"])}
    except (ValueError, KeyError, TypeError) as error:
        raise UsageError(
            f"{path} cannot be read: {error}. Restore it, or use --overwrite."
        ) from None


def stored_result(store: storage.Store) -> Result | None:
    stored = store.read(RESULT)
    return None if stored is None else Result.parse(stored, storage.join(store.location, RESULT))


def admit(plan: Plan, store: storage.Store) -> tuple[Plan, Result | None]:
    """Return the plan with its seed settled, and the result if the trial is finished already."""
    config = plan.config
    used = any(map(is_record, store.names()))
    start = stored_start(store) if config.resume else None
    if used and not config.overwrite and start is None:
        way = "It is not a trial of ours; use" if config.resume else "Add --resume to carry on, or"
        raise UsageError(
            f"{plan.folder} holds results already. {way} --overwrite to replace them, or choose "
            "another --out."
        )
    if config.seed is None:
        plan = plan.changed(seed=start["config"].seed if start else secrets.randbits(31))
    if start is None:
        return plan, None
    changes = plan.config.differences(start["config"])
    if start["submission"] != plan.entry.identity:
        changes.append(
            f"the submission has changed (it was {start['submission'][:20]}, and is now "
            f"{plan.entry.identity[:20]})"
        )
    if changes:
        raise UsageError(
            f"Cannot resume {plan.folder}: {'; '.join(changes)}. Run it as before, or start again "
            "with --overwrite."
        )
    result = stored_result(store)
    return plan, None if result is None or result.status == "failed" else result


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
        record = {
            "format_version": FORMAT_VERSION,
            "config": plan.config.model_dump(),
            "submission": plan.entry.identity,
            "job": plan.job,
            "attempts": earlier + 1,
        }
        store.write(CONFIG, strict_json(record))
        if plan.config.hparams is not None:
            store.write("hparams.json", strict_json(plan.config.hparams))
        for stem, content in plan.companions.items():
            store.write(f"{stem}_{earlier}.json", strict_json(content))
    return int(earlier)
