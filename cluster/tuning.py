"""A sweep's trials on Ray Tune, each of which drives a Ray Train run."""

import collections
import queue
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import ray
from ray import tune
from ray.tune.logger import JsonLoggerCallback
from ray.tune.result import DEFAULT_METRIC, RESULT_DUPLICATE
from ray.tune.schedulers import FIFOScheduler, TrialScheduler
from ray.tune.search import Searcher

from algoray.cluster import search
from algoray.cluster.connection import connected
from algoray.cluster.train import OnRay
from algoray.runner.control import Control
from algoray.runner.errors import AlgorayError
from algoray.runner.progress import Row
from algoray.runner.system import storage
from algoray.runner.system.environment import environment
from algoray.trials.messages import (
    Ended,
    Layout,
    Replay,
    WorkerStatus,
    controls_for_trial,
    work_for_trial,
)
from algoray.trials.sweep.scheduler import SweepScheduler
from algoray.trials.sweep.trial import Relay, SweepTrial, run_sweep_trial

_TICK_S = 0.25
_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": 1,
    # Of Tune's loggers only the JSON one is wanted; the others import PyTorch.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": 1,
    # A trial that fails before its first evaluation has no metric.
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": 1,
    # Only the older console can be silenced whole.
    "RAY_AIR_NEW_OUTPUT": 0,
    # The sweep's scheduler decides how many trials start.
    "TUNE_MAX_PENDING_TRIALS_PG": 1_000,
}


def beside_the_driver(trainable: Any) -> Any:
    """Return a trainable that holds no CPU, which its workers would wait for.

    It runs on the driver's node, so that it outlives the nodes that it trains on.
    """
    pin = {f"node:{ray.util.get_node_ip_address()}": 1e-4} if ray.is_initialized() else {}
    return tune.with_resources(trainable, tune.PlacementGroupFactory([{"memory": 1 << 20, **pin}]))


class Trial(tune.Trainable):
    """Each of Tune's iterations is one evaluation. Training goes on while Tune decides."""

    def setup(self, config: dict[str, Any], **shared: Any) -> None:
        self._shared = shared
        self._thread: threading.Thread | None = None
        self.reset_config(config)

    def reset_config(self, new_config: dict[str, Any]) -> bool:
        self.cleanup()
        # None stands for the end.
        self._rows: queue.SimpleQueue[Row | None] = queue.SimpleQueue()
        self._newest_step = 0.0
        shared = self._shared
        self._relay = Relay(shared["mailbox"], shared["scheduler"], new_config["key"], self._take)
        self._thread, self._pausing = None, False
        return True

    def _take(self, news: Sequence[WorkerStatus]) -> None:
        # A new attempt sends all that its checkpoint holds.
        for row in (row for status in news for row in status.new_evaluations):
            if row["global_step"] > self._newest_step:
                self._newest_step = row["global_step"]
                self._rows.put(row)

    def _run(self) -> None:
        relay, shared = self._relay, self._shared
        try:
            while not (work := relay.mailbox.receive(work_for_trial(relay.key))):
                time.sleep(_TICK_S)
            if isinstance(plan := work[-1], Replay):
                return self._take([WorkerStatus(new_evaluations=plan.evaluations)])
            with connected():
                launcher = OnRay(shared["requirements"], relay.mailbox)
                ending = run_sweep_trial(plan, launcher, shared["layout"], relay)
            relay.tell(replace(ending, paused=self._pausing and ending == Ended()))
        except Exception as error:
            relay.tell(Ended(error=f"Its Tune trial failed: {error!r}"))
        finally:
            self._rows.put(None)

    def step(self) -> dict[str, Any]:
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, daemon=True)
            self._thread.start()
        return self._rows.get() or {RESULT_DUPLICATE: True}

    def save_checkpoint(self, checkpoint_dir: str) -> dict[str, Any]:
        """Tune calls this to pause the trial, whose own checkpoint is in its folder."""
        self._pausing = True
        self._relay.mailbox.send(controls_for_trial(self._relay.key), Control(suspend=True))
        self.cleanup()
        return {"reported_step": (self._reported or {}).get("global_step", 0)}

    def log_result(self, result: dict[str, Any]) -> None:
        self._reported = result

    def load_checkpoint(self, checkpoint: Any) -> None:
        self._newest_step = checkpoint["reported_step"]

    def cleanup(self) -> None:
        if self._thread:
            self._thread.join()


class _Unsaved:
    """The trials' folders are all that a resume needs, so Tune keeps nothing of this."""

    def save(self, checkpoint_path: str) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Trials(_Unsaved, Searcher):
    """Gives Tune the trials: those that were finished before, then the scheduler's."""

    def __init__(self, scheduler: SweepScheduler) -> None:
        super().__init__()
        self.scheduler = scheduler
        # Their evaluations are played again, for the experiment and for Tune's schedulers.
        self._finished = collections.deque(
            t for t in scheduler.trials if t.result and t.result.metrics
        )
        self._replaying: set[SweepTrial] = set()
        self._next_tick = 0.0
        self._missed: set[str] = set()
        self.by_id: dict[str, SweepTrial] = {}

    def tick(self) -> None:
        """Let the scheduler look at the mailbox, but not at each turn of Tune's loop."""
        if time.monotonic() > self._next_tick:
            self.scheduler.tick()
            self._next_tick = time.monotonic() + _TICK_S

    def suggest(self, trial_id: str) -> Any:
        scheduler = self.scheduler
        self.tick()  # Tune calls nothing else while it has no trial.
        if self._replaying:
            return None
        if self._finished and not scheduler.interrupts.number:
            self._replaying.add(trial := self._finished.popleft())
        elif found := scheduler.next_trial():
            trial = found
        else:
            return Searcher.FINISHED if scheduler.finished else None
        self.by_id[trial_id] = trial
        self.hand_over(trial)
        shown = trial.plan.config.model_dump(include={"workload", "study", "trial", "hparams"})
        return {
            "key": trial.key,
            "submission": trial.plan.name,
            "folder": trial.plan.folder,
            **shown,
        }

    def hand_over(self, trial: SweepTrial) -> None:
        trial.paused = False
        work = trial.plan if trial.running else Replay(tuple(trial.read_evaluations()))
        self.scheduler.mailbox.send(work_for_trial(trial.key), work)

    def on_trial_result(self, trial_id: str, result: dict[str, Any]) -> None:
        if isinstance(self.scheduler.search, search.Searchers):
            self.check_metric(self.scheduler.search.metric(self.by_id[trial_id]), result)
            self.scheduler.search.observe(self.by_id[trial_id], result)

    def check_metric(self, metric: str | None, result: dict[str, Any]) -> None:
        """Warn once of a metric that is missing; Tune's objects then do nothing, in silence."""
        if metric and "score" in result and metric not in result and metric not in self._missed:
            self._missed.add(metric)
            columns = ", ".join(name for name in result if name.startswith("validation/"))
            self.scheduler.view.say(
                f"Warning: the searcher or scheduler goes by {metric!r}, which an evaluation "
                f"lacks. Choose from {columns}; the other splits need --eval-splits all."
            )

    # BOHB's scheduler calls these two.
    def on_pause(self, trial_id: str) -> None:
        if isinstance(self.scheduler.search, search.Searchers):
            self.scheduler.search.pass_on("on_pause", self.by_id[trial_id])

    def on_unpause(self, trial_id: str) -> None:
        if isinstance(self.scheduler.search, search.Searchers):
            self.scheduler.search.pass_on("on_unpause", self.by_id[trial_id])

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        self._replaying.discard(trial := self.by_id[trial_id])
        self.scheduler.tick()
        if error and trial.running:
            self.scheduler.ended(trial, Ended(error="Its Tune trial was lost."))
        self.scheduler.stop(trial)


class _ByStudy(_Unsaved, FIFOScheduler):
    """Hands each trial to its study's scheduler."""

    def __init__(self, trials: _Trials) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._trials, self._per_study = trials, search.schedulers(trials.scheduler.config)
        self._stopped: set[str] = set()

    def _of(self, trial: Any) -> TrialScheduler:
        return self._per_study(self._trials.by_id[trial.trial_id])

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self._of(trial).on_trial_add(tune_controller, trial)

    def on_trial_error(self, tune_controller: Any, trial: Any) -> None:
        self._of(trial).on_trial_error(tune_controller, trial)

    def on_trial_remove(self, tune_controller: Any, trial: Any) -> None:
        self._of(trial).on_trial_remove(tune_controller, trial)

    def on_trial_result(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> str:
        if trial.trial_id in self._stopped:
            return self.CONTINUE  # Its scheduler may have forgotten it.
        if (metric := self._of(trial).metric) != DEFAULT_METRIC:
            self._trials.check_metric(metric, result)
        decision = self._of(trial).on_trial_result(tune_controller, trial, result)
        # The evaluations of a trial that has ended are all wanted, and cost nothing more.
        if decision == self.STOP and not self._trials.by_id[trial.trial_id].running:
            self._stopped.add(trial.trial_id)
            return self.CONTINUE
        return decision

    def on_trial_complete(self, tune_controller: Any, trial: Any, result: dict[str, Any]) -> None:
        if "score" in result:
            self._of(trial).on_trial_complete(tune_controller, trial, result)
        else:
            self._of(trial).on_trial_error(tune_controller, trial)

    def choose_trial_to_run(self, tune_controller: Any) -> Any:
        if self._trials.scheduler.has_room():
            wanted = (
                each.choose_trial_to_run(tune_controller) for each in self._per_study.made.values()
            )
            return next(filter(None, wanted), None)
        return None


class _Ticker(_Unsaved, tune.Callback):
    def __init__(self, trials: _Trials) -> None:
        self._trials = trials
        self._started: set[str] = set()

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        self._trials.tick()

    def on_trial_start(self, iteration: int, trials: Any, trial: Any, **info: Any) -> None:
        if trial.trial_id in self._started:  # It was paused, and is wanted again.
            self._trials.scheduler.tick()
            self._trials.hand_over(self._trials.by_id[trial.trial_id])
        self._started.add(trial.trial_id)


def tune_all(
    scheduler: SweepScheduler, name: str, layout: Layout, requirements: Sequence[str]
) -> None:
    """Run trials until the scheduler has no more, and keep Tune's experiment with the results."""
    trials, mailbox = _Trials(scheduler), scheduler.mailbox
    shared = {"scheduler": scheduler.name, "layout": layout, "requirements": requirements}
    place = storage.join(scheduler.config.out, ".tune")
    with storage.opened(place) as store, environment(_SETTINGS):
        store.remove(name)
        try:
            tune.Tuner(
                beside_the_driver(tune.with_parameters(Trial, mailbox=mailbox, **shared)),
                tune_config=tune.TuneConfig(
                    search_alg=trials,
                    scheduler=_ByStudy(trials) if scheduler.config.scheduler else None,
                    num_samples=-1,
                    # Only the supervisor is reused; every trial's workers are new processes.
                    reuse_actors=True,
                    trial_dirname_creator=lambda trial: trial.trial_id,
                ),
                run_config=tune.RunConfig(
                    name=name,
                    storage_path=str(store.path),
                    verbose=0,
                    callbacks=[JsonLoggerCallback(), _Ticker(trials)],
                    checkpoint_config=tune.CheckpointConfig(num_to_keep=1, checkpoint_at_end=False),
                ),
            ).fit()
        except OSError as error:
            if not scheduler.finished:
                raise
            # Tune reads its experiment back at the end, which no trial's result depends on.
            scheduler.view.say(f"Warning: Ray Tune could not close its experiment: {error}")
        finally:
            with suppress(AlgorayError, OSError):
                for trial in scheduler.running.values():
                    scheduler.send_control(trial, Control(abort=True))
                store.push(name)
