"""One worker's part in one attempt at a trial."""

import copy
import hashlib
import os
import resource
import sys
import time
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any

from algoray.runner.checkpoint.checkpoints import Checkpoints, finished
from algoray.runner.clock import Clock
from algoray.runner.data import Source
from algoray.runner.errors import AlgorayError, SuspendedError, UsageError
from algoray.runner.evaluation import Evaluator
from algoray.runner.loop import WARM_UP_STEPS, Loop
from algoray.runner.progress import Progress, Row
from algoray.runner.queue import InputQueue
from algoray.runner.records.calibration import Calibration
from algoray.runner.records.measurements import MetricsLogger
from algoray.runner.records.result import RESULT
from algoray.runner.records.trackers import TensorBoard, Tracker, WeightsAndBiases
from algoray.runner.submission import SubmissionRunner
from algoray.runner.system import storage
from algoray.runner.system.files import writing
from algoray.runner.system.machine import processor
from algoray.runner.trainer import State
from algoray.trials import departures, outcome, ownership, saved_weights
from algoray.trials.folder import records
from algoray.trials.messages import WorkerStatus
from algoray.trials.plan import Plan
from algoray.trials.sources import open_source
from algoray.trials.worker import calibrating, preflight
from algoray.trials.worker.components import WorkerComponents, assemble
from algoray.trials.worker.context import WorkerContext
from algoray.trials.worker.feed import Feed, choose_feed
from algoray.trials.worker.profiling import Profiler
from algoray.trials.worker.user_code import UserCode

_TRACES = "traces"
_SMALL_BYTES = 1 << 17
_PUSH_EVERY_S = 30.0
# Said early, since the last word on it comes only after the whole budget.
_UNREAD_SO_FAR = "The first step has not read these hyperparameters: "


def train(plan: Plan, context: WorkerContext) -> Calibration | None:
    """Train until the trial ends, and leave its result in its folder.

    If the clock must be calibrated first, do only that: the trial is owed fresh processes.
    """
    context.peers.notice_cuts_after(plan.config.frozen_after)
    with ExitStack() as stack:
        store = stack.enter_context(storage.opened(plan.folder, known=True))
        source = _check_nodes(plan, context, store)
        if plan.config.time_scale == "auto":
            setting = calibrating.setting_of(plan, context)
            if not (
                known := context.peers.broadcast(lambda: calibrating.recall(plan, setting, store))
            ):
                return calibrating.calibrate(plan, context, source, replace=False)
            plan = replace(plan, calibration=known)
        feed = choose_feed(plan, context, source)
        code = UserCode(plan, context, store, stack)
        components = assemble(plan, context, source, stack, code.project)
        preflight.check_collective(context, components.trainer)
        attempt = _Attempt(plan, context, store, source, components, code)
        attempt.start(stack)
        position = attempt.progress.batches_drawn
        stream = stack.enter_context(feed(components.shard, position))
        attempt.queue.connect(stream, source.train_batch(plan.seed, position, components.shard))
        attempt.run()
        attempt.finish(feed)
    return None


def _check_nodes(plan: Plan, context: WorkerContext, store: storage.Store) -> Source:
    def check() -> Source:
        preflight.check_storage(context, store)
        if context.own_process:
            _log_to(store, f"worker_{context.peers.rank}.log")
        if (mine := outcome.versions(plan.framework)["algoray"]) != plan.version:
            raise UsageError(
                f"algoray is {mine} here and {plan.version} on the driver. Match them."
            )
        context.enter("opening the data")
        return open_source(plan.facts, plan.config)

    source = preflight.everywhere(context, check)
    alike = "Install the same environment on every node."
    preflight.require_alike(context, outcome.versions(plan.framework), alike)
    same_data = "Prepare it once, in a --data-dir that all nodes share."
    preflight.require_alike(context, {"the data": source.fingerprint}, same_data)
    return source


def _log_to(store: storage.Store, name: str) -> None:
    """Send all that this process prints to a file, libraries written in C++ included."""
    store.pull(name)
    with (store.path / name).open("ab") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)


class _Attempt:
    def __init__(
        self,
        plan: Plan,
        context: WorkerContext,
        store: storage.Store,
        source: Source,
        components: WorkerComponents,
        code: UserCode,
    ) -> None:
        self._plan, self._context, self._store = plan, context, store
        self._source, self._components, self._code = source, components, code
        self._peers = context.peers
        self._logger: MetricsLogger | None = None
        self._profiler: Profiler | None = None
        self._begun = False
        self._pushed: dict[str, tuple[int, float]] = {}
        self.progress = Progress()
        self.queue = InputQueue(self.progress, components.trainer.place)
        self._clock = Clock(
            self.progress,
            self._peers,
            components.trainer.wait,
            time.perf_counter,
            plan.time_scale or 1.0,
        )
        self._evaluate = Evaluator(
            components.trainer,
            source,
            plan.facts.metric,
            components.eval_shard,
            self._peers,
            plan.seed,
            self._evaluating,
        )

    def start(self, stack: ExitStack) -> None:
        """Make the state, from the newest checkpoint if there is one, and open the records."""
        plan, components, store, peers = self._plan, self._components, self._store, self._peers
        submission, config = components.submission, plan.config
        if config.profile:
            traces = store.path / _TRACES if peers.leads else None
            self._profiler = Profiler(components.trainer, traces, config.max_steps)
            submission = stack.enter_context(closing(self._profiler)).wrap(submission)
        components.workload.evaluator = lambda params, model_state: self._evaluate(
            State(None, params, model_state), ("eval_train", "validation", "test")
        )
        keys = components.trainer.keys(plan.seed, config.ruleset)
        self._runner = runner = SubmissionRunner(
            submission,
            components.workload,
            components.hyperparameters,
            keys,
            self.queue,
            self._receive_model,
        )
        self._checkpoints = self._open_checkpoints()
        resuming = peers.broadcast(lambda: records.resume_record(plan, store) is not None)
        if resuming and (restored := self._checkpoints.restore(runner.release_state)):
            runner.state, progress = restored
            vars(self.progress).update(vars(progress))
        stack.callback(self._checkpoints.wait)
        if peers.leads:
            self._logger = MetricsLogger(self.progress, components.trainer.hold)
            components.workload.attach_metrics_logger(stack.enter_context(closing(self._logger)))
            stack.callback(self._push_last_records)
        self._hardware = self._note_hardware()
        # What `--overwrite` replaces stays until the first step has been taken.
        self.progress.preemptions = peers.broadcast(
            lambda: 0 if records.replaces(plan, store) else self._begin(resuming)
        )
        self._note_departures()
        self._before = copy.copy(self.progress)

    def _receive_model(self, params: Any, model_state: Any) -> tuple[Any, Any]:
        self._components.trainer.note_model(params)
        self._workload_had = set(vars(self._components.workload))
        plan = self._plan
        if plan.config.init_from:
            try:
                with saved_weights.found_at(plan.config.init_from) as found:
                    return found.put_into((params, model_state), pmap=plan.pmap)
            except UsageError:
                # A trial with a checkpoint of its own outlives the one that it started from.
                if not (records.resume_record(plan, self._store) and finished(self._store)):
                    raise
        return params, model_state

    def _note_hardware(self) -> dict[str, Any]:
        gathered = self._peers.gather(self._components.trainer.device_names())
        names = [name for own in gathered for name in own]
        earlier = [used for used in self.progress.devices if used != names]
        self.progress.devices = [*earlier, names]
        nodes = len(self._context.layout.per_node)
        hardware = {"nodes": nodes, "devices": names, "processor": processor()}
        return hardware | ({"earlier_devices": earlier} if earlier else {})

    def _note_departures(self) -> None:
        plan, components = self._plan, self._components
        names, nodes = self._hardware["devices"], self._hardware["nodes"]
        found = [
            *(text for text in self.progress.departures if not text.startswith("max_steps:")),
            *departures.of_hardware(plan, components.hardware, names, nodes),
            *(f"settings: {text}" for text in components.trainer.missed_settings),
            *self._source.departures,
            *(f"init_from: the weights of {trial}" for trial in [plan.config.init_from] if trial),
            *departures.of_plan(plan),
        ]
        self.progress.departures = list(dict.fromkeys(found))

    def _open_checkpoints(self) -> Checkpoints:
        components = self._components
        checkpoints = Checkpoints(
            self._store,
            self._plan.config.keep_checkpoints,
            self._peers,
            components.trainer.codec,
            fixtures={
                "workload": components.workload,
                "queue": self.queue,
                "eval_results": self._runner.eval_results,
                **(
                    {}
                    if components.hyperparameters is None
                    else {"point": components.hyperparameters}
                ),
            },
            data_fingerprint=self._source.fingerprint,
            devices=components.shard.devices,
            batch_size=components.shard.batch_size,
            warn=self._context.warn,
            eval_batch_size=components.eval_shard.batch_size,
            fence=lambda: ownership.fence(self._store, self._context.attempt),
            # On CPUs it would take cores from the steps, and across nodes their network.
            background=components.hardware.gpu and len(self._context.layout.per_node) == 1,
        )
        if checkpoints.keep or self._plan.config.resume:
            checkpoints.survey(self._runner.state, self._workload_had)
        return checkpoints

    def _begin(self, resuming: bool = False) -> int:
        plan, store = self._plan, self._store
        ownership.fence(store, self._context.attempt)
        batch_size = self._components.shard.batch_size
        earlier = records.begin(plan, store, batch_size=batch_size, hardware=self._hardware)
        with writing(store.location):
            trackers: list[Tracker] = [
                TensorBoard(store.path, self.progress.step if resuming else None)
            ]
        if plan.config.wandb:
            name = f"{plan.name}/{plan.config.workload}/{plan.config.study}/{plan.config.trial}"
            run_id = hashlib.sha256(os.fsencode(f"{plan.folder}{plan.seed}")).hexdigest()[:16]
            trackers.append(WeightsAndBiases(store.path, name, run_id, plan.config.model_dump()))
        assert self._logger, "only the leader begins"
        self._logger.open(store, trackers, self._context.warn)
        self._begun = True
        return earlier

    def run(self) -> None:
        components, context, progress = self._components, self._context, self.progress
        # This compiles something of ours at first, which must not be charged.
        components.trainer.mark(self._runner.state)
        self._schedule, self._warm_from = self._plan.schedule, progress.step + WARM_UP_STEPS
        self._pace = calibrating.PaceCheck(self._plan, progress.step, context.warn)
        self._saved, self._rows_sent = copy.copy(progress), 0
        self._rows_saved = len(progress.evaluations)
        context.enter("training")
        context.describe = self._status
        try:
            Loop(
                self._schedule,
                self.progress,
                self._runner,
                self._peers,
                self._clock,
                lambda: context.control,
                components.trainer.mark,
                self._evaluate,
                self._log,
                self._save,
            ).run()
        except SuspendedError:
            # The first rank to leave ends the attempt, and with it a write in the background.
            self._peers.broadcast(self._checkpoints.wait)
            raise

    def _status(self, status: WorkerStatus) -> WorkerStatus:
        progress, clock_s, phase = self.progress, self._clock.elapsed_s(), status.phase
        if self._peers.leads:
            self._pace.observe(progress.step, clock_s)
        sent, self._rows_sent = self._rows_sent, self._rows_saved * self._peers.leads
        return replace(
            status,
            phase="compiling" if phase == "training" and progress.step < self._warm_from else phase,
            training=True,
            step=progress.step,
            clock_s=clock_s,
            past_budget=clock_s > self._schedule.budget_s,
            saved_step=self._saved.step,
            saved_s=self._saved.submission_s,
            evaluation=progress.evaluations[-1] if progress.evaluations else {},
            new_evaluations=tuple(progress.evaluations[sent : self._rows_sent]),
        )

    def _evaluating(self) -> None:
        self._context.enter("evaluating")

    def _claim(self) -> None:
        """Make sure that the folder is this attempt's to write to."""
        if self._begun:
            ownership.fence(self._store, self._context.attempt)
        else:
            self._begin()

    def _log(self, row: Row) -> None:
        self._context.enter("saving")
        self._context.report(row)
        if self._logger:
            self._claim()
            self._logger.log_evaluation(row)
            if len(self.progress.evaluations) == 1 and (unread := sorted(self._components.unread)):
                self._context.warn(f"{_UNREAD_SO_FAR}{', '.join(unread)}. Are they misspelt?")

    def _save(self) -> None:
        self._context.enter("saving")
        if self._logger:
            self._claim()
            self._logger.flush()
        # Besides, the others must write only once old records have gone.
        stopping = any(self._peers.gather(self._context.control.suspend))
        self._code.save()
        self._push_records()
        if self._checkpoints.keep:
            now = copy.copy(self.progress)
            self._checkpoints.save(self._runner.state, now, lambda: setattr(self, "_saved", now))
            if stopping:
                # The first rank to stop ends the attempt, so none may before this one counts.
                self._peers.broadcast(self._checkpoints.wait)
        self._rows_saved = len(self.progress.evaluations)
        self._context.enter("saving" if self.progress.ending else "training")

    def _push_records(self, *, last: bool = False) -> None:
        """Send a bucket the files that have grown; large ones only now and then."""
        for path in (
            filter(os.path.isfile, self._store.path.iterdir()) if self._store.remote else ()
        ):
            size, now = path.stat().st_size, time.monotonic()
            size_then, then = self._pushed.get(path.name, (-1, -_PUSH_EVERY_S))
            if size != size_then and (last or size < _SMALL_BYTES or now - then >= _PUSH_EVERY_S):
                with writing(self._store.location):
                    self._store.push(path.name)
                self._pushed[path.name] = size, now

    def _push_last_records(self) -> None:
        with suppress(OSError, AlgorayError), storage.no_retry():
            if self._begun and ownership.holds(self._store, self._context.attempt):
                self._push_records(last=True)

    def finish(self, feed: Feed) -> None:
        plan, components, context = self._plan, self._components, self._context
        self._checkpoints.wait()
        if self._profiler:
            self._profiler.close()
        digest = outcome.weights_digest(components.trainer.weights(self._runner.state))
        feed.advise(self.progress.raw_submission_s - self._before.raw_submission_s)
        workers = self._peers.gather(self._describe())
        if not self._logger:
            return
        if unread := sorted(set.intersection(*(worker["unread"] for worker in workers))):
            context.warn(f"The submission never read the hyperparameters: {', '.join(unread)}.")
        result = outcome.result_of(
            self._code.as_run(),
            self.progress,
            batch_size=components.shard.batch_size,
            weights_digest=digest,
            warnings=[w for w in context.warnings if not w.startswith(_UNREAD_SO_FAR)],
            hardware={
                **self._hardware,
                "loader_workers": feed.loaders,
                "workers": [{key: w[key] for key in ("node", "gpu_ids")} for w in workers],
            },
            peak_device_bytes=max(worker["device_bytes"] or 0 for worker in workers) or None,
            peak_host_bytes=max(worker["host_bytes"] for worker in workers),
            phases_s=self._profiler.phases_s(self.progress, self._before) if self._profiler else {},
        )
        ownership.fence(self._store, context.attempt)
        self._logger.log_closing_row()
        self._push_records(last=True)
        with writing(storage.join(plan.folder, RESULT)):
            self._store.push(_TRACES)
            self._store.write(RESULT, result.to_json())

    def _describe(self) -> dict[str, Any]:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return {
            "node": self._context.rank_info.host,
            "gpu_ids": list(self._context.gpu_ids),
            "device_bytes": self._components.trainer.peak_device_bytes(),
            "host_bytes": peak if sys.platform == "darwin" else peak * 1024,
            "unread": self._components.unread,
        }
