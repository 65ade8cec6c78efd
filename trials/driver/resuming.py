"""Whether a plan may start in its folder or carry on there, and what it takes over if so."""

from dataclasses import replace

from algoray.compat.code.traits import read_traits
from algoray.runner.errors import UsageError
from algoray.runner.options.config import Options
from algoray.runner.records.result import Result
from algoray.trials.folder.code_copy import CodeCopy
from algoray.trials.folder.hash_0_1 import hash_0_1
from algoray.trials.folder.trial_folder import TrialFolder
from algoray.trials.plan import Plan


def check_resumable(plan: Plan, folder: TrialFolder) -> tuple[Plan, Result | None]:
    """Return the plan as it is to run there, and the result if the trial is finished already."""
    config = plan.config
    keep_first_weights(config, plan.folder)
    record = folder.record() if config.resume else None
    if record is None:
        if folder.has_records() and not config.overwrite:
            raise _in_use(plan)
        return plan, None
    plan = record.continued_by(plan)
    changes = plan.config.differences(record.config)
    before, optimizer = record.config.submission, plan.submission.optimizer
    if (
        plan.submission.bundle
        and optimizer
        and not before.endswith((f":{optimizer}", f".{optimizer}"))
    ):
        changes.append(f"the optimizer was {before} and is now {config.submission}")
    if changes:
        raise _refusal(plan, f"{'; '.join(changes)}. Run it as before")
    plan = _with_same_code(plan, folder, record.submission)
    if result := folder.final_result(plan):
        return plan, result
    # The first evaluation is logged before the first checkpoint; the second never is.
    evaluations = len(folder.evaluations(whole_lines=True))
    if evaluations > 1 and record.config.keep_checkpoints and not folder.checkpoints():
        gone = f"it has {evaluations} evaluations, but its checkpoints are gone"
        raise _refusal(plan, f"{gone}. Restore them from a copy")
    # A trial that its own sweep has paused starts again, as one that loses a worker does.
    if record.job != plan.job and (lost := folder.lost_state(plan)):
        raise UsageError(
            f"Cannot resume {plan.folder} exactly: no checkpoint holds {'; '.join(lost)}. Start "
            "again with --overwrite, or in a sweep delete this trial's folder. State that is made "
            "in init_optimizer_state and kept in optimizer_state as plain values is always saved."
        )
    return plan, None


def _in_use(plan: Plan) -> UsageError:
    way = "It is not a trial of ours; use" if plan.config.resume else "Add --resume to carry on, or"
    return UsageError(
        f"{plan.folder} holds results already. {way} --overwrite to replace them, or choose "
        "another --out."
    )


def _refusal(plan: Plan, cause_and_way: str) -> UsageError:
    return UsageError(
        f"Cannot resume {plan.folder}: {cause_and_way}, or start again with --overwrite."
    )


def keep_first_weights(options: Options, location: str) -> None:
    """Refuse to train in, or to replace, the folder that `--init-from` reads."""
    if f"{options.init_from}/".startswith(f"{location}/"):
        raise UsageError(
            f"--init-from {options.init_from} is a trial's own folder, which this command would "
            "replace. Give --name, --trial or --out for a new one, or carry on with --resume."
        )


def with_stored_code(plan: Plan, folder: TrialFolder) -> Plan:
    """Return the plan with the trial's own copy of all that its code has used so far."""
    bundles = {}
    for role, bundle in plan.bundles.items():
        copy = CodeCopy(folder.store, role)
        if manifest := copy.manifest():
            bundles[role] = copy.restored(manifest, bundle)
    return plan.with_bundles(bundles)


def _with_same_code(plan: Plan, folder: TrialFolder, identity: str) -> Plan:
    """Return the plan with the code that the trial began with, unless an edit forbids that."""
    for role, now in () if plan.config.stored_code else plan.bundles.items():
        copy = CodeCopy(folder.store, role)
        if (manifest := copy.manifest()) and (files := copy.changes(manifest, now)):
            way = "Add --stored-code to carry on with the trial's own copy"
            raise _refusal(plan, f"the {role} has changed ({', '.join(files)}). {way}")
    plan = with_stored_code(plan, folder)
    submission, bundle = plan.submission, plan.submission.bundle
    if bundle and CodeCopy(folder.store, "submission").manifest():
        if plan.config.stored_code and not submission.optimizer:
            submission = replace(submission, traits=read_traits(bundle))
        return replace(plan, submission=submission)
    if identity == submission.identity or (bundle and identity == hash_0_1(bundle.entry)):
        return plan
    if submission.optimizer and identity == submission.name:
        # Release 0.2 took any optimizer with a dotted name for an installed one.
        return replace(plan, submission=replace(submission, bundle=None))
    hashes = f"it was {identity[:20]}, and is now {submission.identity[:20]}"
    raise _refusal(plan, f"the submission has changed ({hashes}). Run it as before")
