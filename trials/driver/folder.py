"""A trial's folder: whether the trial starts anew, carries on or is finished."""

import itertools
import re
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace

from algoray.compat.code.traits import read_traits
from algoray.runner.checkpoint.checkpoints import finished
from algoray.runner.errors import UsageError
from algoray.runner.options.config import Options
from algoray.runner.records.measurements import EVALUATIONS
from algoray.runner.records.result import Result
from algoray.runner.system import storage
from algoray.runner.system.files import writing
from algoray.trials.driver import lock
from algoray.trials.folder import code_copy
from algoray.trials.folder.hash_0_1 import hash_0_1
from algoray.trials.folder.records import (
    has_records,
    is_final,
    remove_records,
    stored_result,
    stored_start,
)
from algoray.trials.plan import Plan


def check_resumable(plan: Plan, store: storage.Store) -> tuple[Plan, Result | None]:
    """Return the plan with its seed settled, and the result if the trial is finished already."""
    config = plan.config
    keep_first_weights(config, plan.folder)
    used = has_records(store)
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
    before = start["config"].submission
    if (
        plan.submission.bundle
        and plan.submission.optimizer
        and not before.endswith(f":{plan.submission.optimizer}")
    ):
        changes.append(f"the optimizer was {before} and is now {config.submission}")
    plan, edits = _with_stored_code(plan, store, start["submission"])
    if edits and not changes:
        raise UsageError(
            f"Cannot resume {plan.folder}: the submission has changed ({edits}). Add --stored-code "
            "to carry on with the trial's own copy, or start again with --overwrite."
        )
    if changes:
        raise UsageError(
            f"Cannot resume {plan.folder}: {'; '.join(changes)}. Run it as before, or start again "
            "with --overwrite."
        )
    result = stored_result(store)
    if is_final(plan, result):
        return plan, result
    # The first evaluation is logged before the first checkpoint; the second never is.
    evaluations = (store.read(EVALUATIONS) or b"").count(b"\n") - 1
    if evaluations > 1 and start["config"].keep_checkpoints and not finished(store):
        raise UsageError(
            f"Cannot resume {plan.folder}: it has {evaluations} evaluations, but its checkpoints "
            "are gone. Restore them from a copy, or start again with --overwrite."
        )
    return plan, None


def keep_first_weights(options: Options, location: str) -> None:
    """Refuse to train in, or to replace, the folder that `--init-from` reads."""
    if f"{options.init_from}/".startswith(f"{location}/"):
        raise UsageError(
            f"--init-from {options.init_from} is a trial's own folder, which this command would "
            "replace. Give --name, --trial or --out for a new one, or carry on with --resume."
        )


def remove_trial(location: str) -> None:
    """Remove a trial's records, and its folder unless others have put files there."""
    with lock.locked(location) as held, writing(location):
        remove_records(held.store, logs=True)
    with storage.opened(location) as store, suppress(OSError):
        if not store.remote:
            store.path.rmdir()
        elif not store.names():
            store.remove("")


def _with_stored_code(plan: Plan, store: storage.Store, identity: str) -> tuple[Plan, str]:
    """Return the plan with the trial's own copy of the code, and the edits that forbid that."""
    bundle, manifest = plan.submission.bundle, code_copy.manifest_of(store)
    if bundle and manifest:
        if not plan.config.stored_code and (files := code_copy.changes(store, manifest, bundle)):
            return plan, ", ".join(files)
        bundle = code_copy.restored(store, manifest, bundle)
        if plan.config.stored_code:
            bundle = code_copy.with_spare(store, bundle)
        if bundle.sha256 != plan.submission.sha256 and not plan.submission.optimizer:
            plan = replace(plan, submission=replace(plan.submission, traits=read_traits(bundle)))
        return replace(plan, submission=replace(plan.submission, bundle=bundle)), ""
    if identity == plan.submission.identity or (bundle and identity == hash_0_1(bundle.entry)):
        return plan, ""
    raise UsageError(
        f"Cannot resume {plan.folder}: the submission has changed (it was {identity[:20]}, and is "
        f"now {plan.submission.identity[:20]}). Run it as before, or start again with --overwrite."
    )


@contextmanager
def next_free(plan: Plan) -> Iterator[Plan]:
    """Yield the plan numbered after the highest in use; on a disk, the number is reserved."""
    if plan.config.resume or plan.config.overwrite:
        raise UsageError("--trial next makes a new trial. Leave --resume and --overwrite out.")
    head, _, query = plan.folder.rpartition("/trial_next")
    with storage.opened(head + query) as store:
        used = [
            int(found[1]) for name in store.names() if (found := re.fullmatch(r"trial_(\d+)", name))
        ]
        for number in itertools.count(max(used, default=0) + 1):
            with suppress(FileExistsError):
                with suppress(
                    PermissionError, FileNotFoundError, NotADirectoryError
                ):  # The lock says more.
                    (store.path / f"trial_{number}").mkdir(parents=True)
                break
        try:
            yield replace(
                plan.changed(trial=number), folder=storage.join(head + query, f"trial_{number}")
            )
        finally:
            with suppress(OSError):
                (store.path / f"trial_{number}").rmdir()
