"""Making a worker's training state, anew or from a checkpoint, and saving it again."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from algoray.runner.checkpoint.checkpoints import Checkpoints, Chosen, choose
from algoray.runner.checkpoint.snapshot import SUBMISSION_PACKAGE
from algoray.runner.checkpoint.state import StateFiles
from algoray.runner.data import Source
from algoray.runner.errors import UsageError
from algoray.runner.progress import Progress
from algoray.runner.queue import InputQueue
from algoray.runner.submission import SubmissionRunner
from algoray.runner.trainer import State
from algoray.trials import saved_weights
from algoray.trials.folder.trial_folder import TrialFolder
from algoray.trials.messages import Start
from algoray.trials.plan import Plan
from algoray.trials.worker.components import WorkerComponents
from algoray.trials.worker.context import WorkerContext


@dataclass(frozen=True)
class Training:
    """All that changes as a trial trains. Every rank makes the same calls."""

    progress: Progress
    queue: InputQueue
    runner: SubmissionRunner
    # None for a trial that keeps no checkpoints.
    checkpoints: Checkpoints | None

    def save(self, then: Callable[[Progress], None]) -> None:
        """Write a checkpoint, and call `then` with its progress once it counts."""
        if self.checkpoints:
            now, runner = copy.copy(self.progress), self.runner
            self.checkpoints.save(runner.state, now, lambda: then(now), runner.is_prepared)

    def wait(self) -> None:
        """Wait until the last checkpoint counts."""
        if self.checkpoints:
            self.checkpoints.wait()

    def save_weights_to_evaluate(self) -> None:
        """Add what `prepare_for_eval` gives to the last checkpoint of a trial that has ended.

        The state itself stays as it is there, so that a trial that is given more steps is exact.
        """
        ran_its_course = self.progress.ending in ("budget", "max_steps", "submission")
        if self.checkpoints and ran_its_course and not self.checkpoints.last_is_prepared:
            if not self.runner.is_prepared:
                self.runner.prepare_for_eval(self.progress.step)
            self.checkpoints.add_prepared(self.runner.state, self.progress)


def restore(
    plan: Plan,
    start: Start,
    context: WorkerContext,
    folder: TrialFolder,
    source: Source,
    components: WorkerComponents,
) -> Training:
    """Return the state that the attempt starts from; every rank must call it."""
    trainer, workload, peers = components.trainer, components.workload, context.peers
    chosen = Chosen()
    if start.continues:
        chosen = peers.broadcast(lambda: choose(folder.store, discard_all=start.kind == "restart"))
    for warning in chosen.warnings:
        context.warn(warning)
    progress = chosen.progress
    progress.preemptions = start.earlier_attempts
    queue = InputQueue(progress, trainer.place)
    built_with: set[str] = set()

    def receive_model(params: Any, model_state: Any) -> tuple[Any, Any]:
        trainer.note_model(params)
        built_with.update(vars(workload))
        return _first_weights(plan, (params, model_state), context, needed=chosen.name is None)

    keys = trainer.keys(plan.seed, plan.key_ruleset)
    submission, point = components.submission, components.hyperparameters
    migration = submission.migration if progress.step_origin != "current" else None
    migrates = progress.step_origin == "earlier"
    if migration:
        init = migration.init_as_stored if migrates else migration.init_as_begun
        submission = replace(submission, init_optimizer_state=init)
    runner = SubmissionRunner(submission, workload, point, keys, queue, receive_model)
    if not (plan.config.keep_checkpoints or chosen.name):
        return Training(progress, queue, runner, None)
    fixtures = {"workload": workload, "queue": queue, "eval_results": runner.eval_results}
    if point is not None:
        fixtures["point"] = point

    packages = [SUBMISSION_PACKAGE, plan.origin.package] if plan.origin else [SUBMISSION_PACKAGE]

    def files_for(fresh: State) -> StateFiles:
        return StateFiles(fresh, trainer.codec, fixtures, peers, context.warn, built_with, packages)

    checkpoints = Checkpoints(
        folder.store,
        plan.config.keep_checkpoints,
        peers,
        files_for(runner.state),
        data_fingerprint=source.fingerprint,
        devices=components.shard.devices,
        batch_size=components.shard.batch_size,
        eval_batch_size=components.eval_shard.batch_size,
        fence=folder.fence,
        # On CPUs it would take cores from the steps, and across nodes their network.
        background=components.hardware.gpu and len(context.layout.per_node) == 1,
    )
    if chosen.name:
        runner.adopt(checkpoints.restore(chosen.name, runner.release_state), chosen.prepared)
        checkpoints.last_is_prepared = runner.is_prepared
    if migration and migrates:
        stored, params, model_state = runner.state
        fresh = migration.init_as_begun(workload, params, model_state, point, keys.optimizer_init)
        checkpoints.files = files_for(State(fresh, params, model_state))
        migrated = migration.carry_over(fresh, stored, params, progress.step)
        runner.adopt(State(migrated, params, model_state), prepared=False)
        progress.step_origin = "migrated"
    return Training(progress, queue, runner, checkpoints if checkpoints.keep else None)


def _first_weights(
    plan: Plan, fresh: tuple[Any, Any], context: WorkerContext, *, needed: bool
) -> tuple[Any, Any]:
    if not plan.config.init_from:
        return fresh
    try:
        with saved_weights.found_at(plan.config.init_from, to_evaluate=True) as found:
            if found.passed_over and needed:
                context.warn(
                    f"--init-from takes {found.name}, since {found.passed_over} holds training "
                    "weights that prepare_for_eval has not seen."
                )
            return found.put_into(fresh, pmap=plan.pmap)
    except UsageError:
        if needed:
            raise
        return fresh  # A trial with a checkpoint of its own outlives the one that it started from.
