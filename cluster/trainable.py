"""A trial as a trainable for a user's own Tuner."""

import dataclasses
import math
import secrets
import zlib
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

from ray import tune

from algoray.cluster.connection import connected
from algoray.cluster.train import OnRay
from algoray.cluster.tuning import beside_the_driver
from algoray.runner.control import Control
from algoray.runner.options.config import QUEUE_S
from algoray.runner.options.hyperparameters import check_point
from algoray.trials import varied
from algoray.trials.driver.layout import lay_out
from algoray.trials.driver.planning import make_plan
from algoray.trials.messages import WorkerStatus
from algoray.trials.plan import Plan
from algoray.trials.run import StoppedFromOutside, run_trial


class _Reporter:
    def __init__(self) -> None:
        self._reported_step = 0.0

    def say(self, text: str) -> None:
        print(text)

    def on_status(self, news: Sequence[WorkerStatus]) -> Control:
        for row in (row for status in news for row in status.new_evaluations):
            if row["global_step"] > self._reported_step:
                self._reported_step = row["global_step"]
                try:
                    tune.report(row)
                except SystemExit:  # Tune stops the trial, and may end this process at any moment.
                    raise StoppedFromOutside from None
        return Control()


def make_trainable(template: Plan, requirements: Sequence[str]) -> Callable[[dict[str, Any]], Any]:
    config = template.config

    def algoray_trial(point: dict[str, Any]) -> dict[str, Any]:
        plain = {k: v.item() if hasattr(v, "item") else v for k, v in point.items()}
        own = {
            "hparams": {**(config.hparams or {}), **check_point(plain, "The Tuner's param_space")},
            # The same after `Tuner.restore`, which therefore resumes.
            "trial": zlib.crc32(tune.get_context().get_trial_id().encode()) + 1,
            "resume": not config.overwrite,
        }
        options = varied.with_conditions(template.changed(**own).config)
        plan = make_plan(options, template.submission, local=False)
        if "seed" in template.inherits:
            plan = plan.changed(seed=secrets.randbits(31))
        departures = ("search: a Tuner of the user's",)
        plan = dataclasses.replace(plan, departures=departures, inherits=template.inherits)
        with connected():
            launcher = OnRay(requirements)
            layout = dataclasses.replace(lay_out(plan, launcher.nodes(config)), threads=1)
            # Tune does not count the workers, so it may start more trials than fit.
            plan = plan.changed(wait_for_nodes=config.wait_for_nodes or QUEUE_S)
            result = run_trial(plan, lambda *_: nullcontext(launcher), _Reporter(), layout)
        time_s = math.inf if result.time_to_target_s is None else result.time_to_target_s
        ending = {"status": result.status, "time_to_target_s": time_s, "folder": result.folder}
        return {**result.metrics, **ending}

    return beside_the_driver(algoray_trial)  # type: ignore[no-any-return]
