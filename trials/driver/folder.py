"""A trial's folder: whether the trial starts anew, carries on or is finished."""

import secrets

from algoray.runner.errors import UsageError
from algoray.runner.records.result import Result
from algoray.runner.system import storage
from algoray.trials.messages import Plan
from algoray.trials.stored import is_record, stored_result, stored_start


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
    if "official_faults" not in config.model_fields_set:
        plan = plan.changed(official_faults=start["config"].official_faults)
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
