"""A sweep's trials on Ray Tune, each of which drives a Ray Train run."""

import tempfile
import types
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from algoray.cluster.train import OnRay
from algoray.runner.system.environment import environment
from algoray.trials.messages import Layout
from algoray.trials.sweep.scheduler import SweepScheduler, SweepTrial
from algoray.trials.sweep.trial import Relay, run_sweep_trial

_SETTINGS = {
    "TUNE_DISABLE_SIGINT_HANDLER": 1,
    # Our own records say more, and these loggers import PyTorch.
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": 1,
    # Only the older console can be silenced whole.
    "RAY_AIR_NEW_OUTPUT": 0,
}


def beside_the_driver(function: Callable[..., Any]) -> Any:
    """Return a trainable that holds no CPU, which its workers would wait for.

    It runs on the driver's node, so that it outlives the nodes that it trains on.
    """
    pin = {f"node:{ray.util.get_node_ip_address()}": 1e-4} if ray.is_initialized() else {}
    return tune.with_resources(function, tune.PlacementGroupFactory([{"memory": 1 << 20, **pin}]))


def _trial(requirements: Sequence[str], layout: Layout, config: dict[str, Any]) -> dict[str, Any]:
    launcher = OnRay(requirements)
    view = Relay(launcher.board, config["key"])
    return {"error": run_sweep_trial(ray.get(config["plan"][0]), launcher, layout, view) or ""}


class _FromConductor(Searcher):
    def __init__(self, scheduler: SweepScheduler) -> None:
        super().__init__()
        self._conductor = scheduler
        self.slots: dict[str, SweepTrial] = {}

    def suggest(self, trial_id: str) -> Any:
        if (slot := self._conductor.next_trial()) is None:
            return Searcher.FINISHED
        self.slots[trial_id] = slot
        return {"key": slot.key, "plan": [ray.put(slot.plan)]}

    def on_trial_complete(self, trial_id: str, result: Any = None, error: bool = False) -> None:
        complaint = "Its Tune trial was lost." if error else (result or {}).get("error") or None
        self._conductor.ended(self.slots.pop(trial_id), complaint)

    # The trials' folders are all that a resume needs, so Tune keeps nothing of us.
    def save(self, checkpoint_path: str) -> None:
        pass

    def __getstate__(self) -> dict[str, Any]:
        return {}


class _Ticker(tune.Callback):
    def __init__(self, scheduler: SweepScheduler) -> None:
        self._conductor = scheduler

    def on_step_end(self, iteration: int, trials: Any, **info: Any) -> None:
        self._conductor.tick()

    def __getstate__(self) -> dict[str, Any]:
        return {}


def successive_halving() -> Callable[[SweepTrial], bool]:
    """Return Tune's ASHA on the submission's clock, with one of its own for each study."""
    schedulers: dict[tuple[str, int], ASHAScheduler] = {}
    known: set[str] = set()

    def lags(slot: SweepTrial) -> bool:
        schedule, row = slot.plan.schedule, slot.report.evaluation
        if (place := (slot.workload, slot.planned.study)) not in schedulers:
            schedulers[place] = ASHAScheduler(
                time_attr="score",
                metric=f"validation/{schedule.target.metric}",
                mode="max" if schedule.target.higher_is_better else "min",
                max_t=schedule.budget_s,  # type: ignore[arg-type]
                grace_period=min(
                    max(schedule.eval_period_s, schedule.budget_s / 9), schedule.budget_s
                ),  # type: ignore[arg-type]
                reduction_factor=3,
            )
        trial: Any = types.SimpleNamespace(trial_id=slot.key)
        nobody: Any = None
        if slot.key not in known:
            known.add(slot.key)
            schedulers[place].on_trial_add(nobody, trial)
        return bool(schedulers[place].on_trial_result(nobody, trial, row) == ASHAScheduler.STOP)

    return lags


def tune_all(
    scheduler: SweepScheduler, layout: Layout, at_once: int, requirements: Sequence[str]
) -> None:
    """Run trials until the conductor has no more."""

    def trial(config: dict[str, Any]) -> dict[str, Any]:
        return _trial(requirements, layout, config)

    with (
        tempfile.TemporaryDirectory(prefix="algoray-", ignore_cleanup_errors=True) as scratch,
        environment({**_SETTINGS, "TUNE_MAX_PENDING_TRIALS_PG": at_once}),
    ):
        tune.Tuner(
            beside_the_driver(trial),
            tune_config=tune.TuneConfig(
                search_alg=_FromConductor(scheduler),
                num_samples=-1,
                max_concurrent_trials=at_once,
                # Only the supervisor is reused; every trial's workers are new processes.
                reuse_actors=True,
                trial_dirname_creator=lambda trial: trial.trial_id,
            ),
            run_config=tune.RunConfig(
                name="sweep", storage_path=scratch, verbose=0, callbacks=[_Ticker(scheduler)]
            ),
        ).fit()
