"""One worker's part in one attempt at a trial."""

import copy
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

from algoray.runner.clock import Clock
from algoray.runner.data import Source
from algoray.runner.errors import SuspendedError
from algoray.runner.evaluation import Evaluator
from algoray.runner.loop import Loop, diverged
from algoray.runner.progress import Progress, Row
from algoray.runner.trainer import State, Trainer
from algoray.trials import departures, outcome
from algoray.trials.folder.names import TRACES
from algoray.trials.folder.trial_folder import TrialFolder
from algoray.trials.messages import Start
from algoray.trials.plan import Plan
from algoray.trials.worker import preflight, reports
from algoray.trials.worker.components import WorkerComponents, assemble
from algoray.trials.worker.context import WorkerContext
from algoray.trials.worker.feed import choose_feed
from algoray.trials.worker.profiling import Profiler
from algoray.trials.worker.recording import Recorder
from algoray.trials.worker.restoring import Training, restore
from algoray.trials.worker.status import StatusReporter
from algoray.trials.worker.user_code import UserCode


def train(plan: Plan, start: Start, context: WorkerContext) -> None:
    """Train until the trial ends, and leave its result in its folder."""
    held_since = time.monotonic() - start.held_s
    with ExitStack() as stack:
        folder = stack.enter_context(TrialFolder.opened(plan.folder, context.attempt))
        code = UserCode(plan, start.continues, context, folder, stack)
        source = preflight.check_nodes(plan, context, folder)
        feed = choose_feed(plan, context, source)
        components = assemble(plan, context, source, stack, code.project)
        trainer, peers = components.trainer, context.peers
        preflight.check_collective(context, trainer)
        profiler = None
        if plan.config.profile:
            traces = folder.store.path / TRACES if peers.leads else None
            profiler = Profiler(trainer, traces, plan.config.max_steps)
            stack.enter_context(closing(profiler))
            components = replace(components, submission=profiler.wrap(components.submission))
        evaluate = _evaluator(plan, context, source, components)

        training = restore(plan, start, context, folder, source, components)
        progress = training.progress
        stack.callback(training.wait)
        hardware = reports.note_hardware(plan, context, source, components, progress)
        code.take_stock()
        plan = code.as_run()
        progress.departures = departures.with_workload_code(plan, progress.departures)
        conditions = reports.conditions_of(
            plan, context, folder, source, components, training, hardware
        )
        recorder = None
        if peers.leads:
            seen = {"hardware": hardware, "conditions": conditions}
            recorder = Recorder(plan, start, context, folder, components, progress, seen)
            stack.enter_context(recorder)
        peers.barrier()  # The others write nothing before the old records have gone.
        before = copy.copy(progress)

        stream = stack.enter_context(feed(components.shard, progress.batches_drawn))
        sample = source.train_batch(plan.seed, progress.batches_drawn, components.shard)
        training.queue.connect(stream, sample)
        clock = _clock(plan, context, trainer, progress, stack)
        status = StatusReporter(plan, context, progress, clock)
        halts = _AtHalts(context, folder, code, training, recorder, status, components, held_since)
        loop = Loop(
            plan.schedule,
            progress,
            training.runner,
            peers,
            clock,
            lambda: context.control,
            trainer.mark,
            evaluate,
            halts.log,
            halts.save,
            halts.sync,
        )
        # This compiles something of ours at first, which must not be charged.
        trainer.mark(training.runner.state)
        context.enter("training")
        context.describe = status.describe
        # The driver may have been told that there is nothing to save, and be ending the attempt.
        if any(peers.gather(context.control.suspend)):
            raise SuspendedError(f"Stopped at step {progress.step}.")
        try:
            loop.run()
        except SuspendedError:
            # The first rank to leave ends the attempt, and with it a write in the background.
            peers.broadcast(training.wait)
            raise

        training.wait()
        if profiler:
            profiler.close()
        digest = outcome.weights_digest(trainer.weights(training.runner.state))
        feed.advise(progress.raw_submission_s - before.raw_submission_s)
        workers = peers.gather(reports.report_of(context, components))
        found = {"weights_digest": digest, **reports.of_training(plan, components, training)}
        if profiler:
            found |= profiler.figures(plan, context, components, training, before)
        if recorder:
            progress.held_s = time.monotonic() - held_since
            recorder.finish(code.as_run(), workers, feed.loaders, **found)
        peers.barrier()  # What follows must not stand between a trial and its result.
        training.save_weights_to_evaluate()


def _clock(
    plan: Plan, context: WorkerContext, trainer: Trainer, progress: Progress, stack: ExitStack
) -> Clock:
    parts = progress, context.peers, trainer.wait, time.perf_counter
    if plan.time_scale is None:
        return Clock(*parts)
    compilation = stack.enter_context(trainer.timed_compilation())
    return Clock(*parts, plan.time_scale, compilation.seconds)


def _evaluator(
    plan: Plan, context: WorkerContext, source: Source, components: WorkerComponents
) -> Evaluator:
    """Return the trial's evaluator, which the workload also offers to the submission."""
    evaluate = Evaluator(
        components.trainer,
        source,
        plan.facts.metric,
        components.eval_shard,
        context.peers,
        plan.seed,
        on_batch=lambda: context.enter("evaluating"),
    )
    components.workload.evaluator = lambda params, model_state: evaluate(
        State(None, params, model_state), ("eval_train", "validation", "test")
    )
    return evaluate


@dataclass(frozen=True)
class _AtHalts:
    """What the loop has this worker write, off the clock. Only the leader has a recorder."""

    context: WorkerContext
    folder: TrialFolder
    code: UserCode
    training: Training
    recorder: Recorder | None
    status: StatusReporter
    components: WorkerComponents
    # When the trial would have begun to hold its devices, had it held them without a break.
    held_since: float

    def log(self, row: Row) -> None:
        self.context.enter("saving")
        self.context.report(row)
        if (observer := self.components.workload.observer) and not diverged(row):
            observer.on_finite_evaluation()
        if self.recorder:
            self.recorder.log(row)

    def sync(self) -> None:
        self.folder.sync()
        self.status.note_rows_written()
        self.context.enter("training")

    def save(self) -> None:
        context, training = self.context, self.training
        context.enter("saving")
        if self.recorder:
            self.recorder.flush()
        # Besides, the others must write only once old records have gone.
        stopping = any(context.peers.gather(context.control.suspend))
        self.code.save()
        self.folder.sync()
        training.progress.held_s = time.monotonic() - self.held_since
        training.save(then=self.status.note_checkpoint)
        if stopping:
            # The first rank to stop ends the attempt, so none may before this one counts.
            context.peers.broadcast(training.wait)
        self.status.note_rows_written()
        context.enter("saving" if training.progress.ending else "training")
