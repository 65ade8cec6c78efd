"""A trial as a trainable for a user's own Tuner."""

import dataclasses
import math
import zlib
from collections.abc import Callable
from typing import Any

from ray import tune

from algoray.cluster.train import OnRay
from algoray.cluster.tuning import beside_the_driver
from algoray.launch.run import plan_trial, to_install
from algoray.runner.errors import UsageError
from algoray.runner.options.config import QUEUE_S, RunConfig
from algoray.runner.options.hyperparameters import check_point
from algoray.trials.driver import folder, lock
from algoray.trials.driver.interrupts import Interrupts
from algoray.trials.driver.plan import make_plan
from algoray.trials.messages import Plan, Word, WorkerStatus
from algoray.trials.run import lay_out, record_ending, supervise


class _Reporter:
    def __init__(self, plan: Plan, held: lock.FolderLock) -> None:
        self._plan, self._claim = plan, held
        self._row: dict[str, float] = {}

    def say(self, text: str) -> None:
        print(text)

    def follow(self, report: WorkerStatus, word: Word) -> None:
        if report.evaluation in ({}, self._row) or report.done:
            return
        self._row = report.evaluation
        try:
            tune.report(self._row)
        except SystemExit:  # Tune stops the trial, and may end this process at any moment.
            self._claim.renew(new_attempt=True)
            record_ending(self._plan, self._claim.store, "pruned")
            raise


def make_trainable(config: RunConfig) -> Callable[[dict[str, Any]], Any]:
    if config.in_process or config.address:
        raise UsageError("A trainable runs on its Tuner's Ray. Leave in_process and address out.")
    template = plan_trial(config)
    requirements = to_install(config, template.entry)

    def algoray_trial(point: dict[str, Any]) -> dict[str, Any]:
        plain = {k: v.item() if hasattr(v, "item") else v for k, v in point.items()}
        own = {
            "hparams": {**(config.hparams or {}), **check_point(plain, "The Tuner's param_space")},
            # The same after `Tuner.restore`, which therefore resumes.
            "trial": zlib.crc32(tune.get_context().get_trial_id().encode()) + 1,
            "resume": not config.overwrite,
        }
        plan = make_plan(template.changed(**own).config, template.entry, local=False)
        plan = dataclasses.replace(plan, departures=("search: a Tuner of the user's",))
        launcher = OnRay(requirements)
        layout = dataclasses.replace(lay_out(plan, launcher.nodes()), threads=1)
        # Tune does not count the workers, so it may start more trials than fit.
        plan = plan.changed(wait_for_nodes=config.wait_for_nodes or QUEUE_S)
        with lock.locked(plan.folder) as held:
            plan, result = folder.admit(plan, held.store)
            view = _Reporter(plan, held)
            result = result or supervise(plan, held, launcher, layout, view, Interrupts())
        time_s = math.inf if result.time_to_target_s is None else result.time_to_target_s
        ending = {"status": result.status, "time_to_target_s": time_s, "folder": result.folder}
        return {**result.metrics, **ending}

    return beside_the_driver(algoray_trial)  # type: ignore[no-any-return]
