"""The one training loop. It knows neither Ray nor a framework."""

import math
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from algoray.runner.clock import Clock
from algoray.runner.data import Split
from algoray.runner.errors import SuspendedError
from algoray.runner.facts import Target
from algoray.runner.learner import Learner
from algoray.runner.pacing import Pacer
from algoray.runner.progress import Ending, Progress, Row
from algoray.runner.system.peers import Peers
from algoray.runner.trainer import State


@dataclass(frozen=True)
class Schedule:
    """When a trial evaluates and ends."""

    target: Target
    budget_s: float
    eval_period_s: float
    max_steps: int | None = None
    eval_splits: str = "validation"
    stop_at_target: bool = True

    def first_hit(self, rows: Sequence[Row], split: Any = "validation") -> Row | None:
        """Return the first evaluation that meets the split's target."""
        column = f"{split}/{self.target.metric}"
        hits = (row for row in rows if column in row and self.target.met(row[column], split))
        return next((row for row in hits if not diverged(row)), None)


@dataclass
class Orders:
    """What others ask of a running trial; any thread may set them."""

    # Past this submission time the trial cannot change its sweep's result.
    bound_s: float = math.inf
    suspend: bool = False


def diverged(row: Row) -> bool:
    return any(name.endswith("loss") and math.isnan(value) for name, value in row.items())


@dataclass
class Loop:
    schedule: Schedule
    progress: Progress
    learner: Learner
    peers: Peers
    clock: Clock
    orders: Orders
    mark: Callable[[State], Callable[[], Any] | None]
    evaluate: Callable[[State, Sequence[Split]], Row]
    log: Callable[[Row], None]
    save: Callable[[], None]

    def run(self) -> None:
        """Train until `progress.ending` is set."""
        progress = self.progress
        self.learner.eval_results[:] = map(_pair, progress.evaluations)
        self._pacer = Pacer(self.peers, self.clock.glance)
        self._last_eval_unix_s = self.peers.decide(time.time) if progress.evaluations else 0.0
        while progress.ending is None:
            self._show_train_state()
            self.clock.switch("submission_s")
            self._halt(self._train())
        self.clock.switch(None)

    def _next_eval_s(self) -> float:
        """Return the submission time at which an evaluation is due; no other time counts."""
        if self.schedule.eval_splits == "none":
            return math.inf
        if not self.progress.evaluations:
            return -math.inf
        return self.progress.evaluations[-1]["score"] + self.schedule.eval_period_s

    def _train(self) -> Ending | None:
        """Take steps until there is a reason to halt; return it if the run is complete."""
        progress, learner, pacer, orders = self.progress, self.learner, self._pacer, self.orders
        deadline_s = min(self._next_eval_s(), self.schedule.budget_s)

        def mark() -> Callable[[], Any] | None:
            return self.mark(learner.state)

        while True:
            wants_more = learner.step(progress.step)
            progress.step += 1
            if not wants_more:
                return "submission"
            if progress.step == self.schedule.max_steps:
                return "max_steps"
            if deadline_s == -math.inf:
                return None  # The first evaluation follows the first step.
            if pacer.halts(mark, min(deadline_s, orders.bound_s), orders.suspend):
                return None
            state = learner.train_state
            state["accumulated_submission_time"], state["last_step_end_time"] = max(
                pacer.agreed, (progress.submission_s, state["last_step_end_time"])
            )

    def _halt(self, complete: Ending | None) -> None:
        progress = self.progress
        self._pacer.meet(progress.step, unannounced=complete == "submission")
        self.clock.switch("submission_s")
        orders: Orders = self.peers.merge(self.orders, _strictest)
        due = complete or progress.submission_s >= self._next_eval_s()
        evaluates = due and self.schedule.eval_splits != "none" and not self._overrun(orders)
        if evaluates:
            self.learner.train_state["training_complete"] = complete is not None
            self.learner.prepare_for_eval(progress.step)
            self.clock.switch("eval_s")
        progress.ending = self._overrun(orders)
        if evaluates and progress.ending is None:
            progress.ending = self._evaluate(complete)
        else:
            progress.ending = progress.ending or complete
            if progress.ending is None and not orders.suspend:
                return  # The halt came a moment early.
            self.clock.switch("logging_s")
        self.save()
        if progress.ending is None and orders.suspend:
            raise SuspendedError(f"Stopped at step {progress.step}. Carry on with --resume.")

    def _overrun(self, orders: Orders) -> Ending | None:
        if self.progress.submission_s >= self.schedule.budget_s:
            return "budget"
        return "pruned" if self.progress.submission_s > orders.bound_s else None

    def _evaluate(self, complete: Ending | None) -> Ending | None:
        progress, schedule, state = self.progress, self.schedule, self.learner.state
        row = self.evaluate(state, ["validation"])
        reached = schedule.first_hit([row]) is not None
        if reached or complete or schedule.eval_splits == "all":
            row |= self.evaluate(state, ["eval_train", "test"])
        self.clock.switch("logging_s")
        self._last_eval_unix_s = self.peers.decide(time.time)
        row |= {
            "global_step": progress.step,
            "score": progress.submission_s,
            "accumulated_submission_time": progress.submission_s,
            "accumulated_eval_time": progress.eval_s,
            "accumulated_logging_time": progress.logging_s,
            "total_duration": progress.submission_s + progress.eval_s + progress.logging_s,
            "preemption_count": progress.preemptions,
        }
        progress.evaluations.append(row)
        self.learner.eval_results.append(_pair(row))
        self.log(row)
        if diverged(row):
            return "diverged"
        return "target" if reached and schedule.stop_at_target else complete

    def _show_train_state(self) -> None:
        progress, shown = self.progress, self.learner.train_state
        self.clock.switch("logging_s" if shown else None)
        news = progress.evaluations[-1:] if shown else progress.evaluations
        for split in ("validation", "test"):
            goal = f"{split}_goal_reached"
            shown[goal] = shown.get(goal) or self.schedule.first_hit(news, split) is not None
        shown.update(
            accumulated_submission_time=progress.submission_s,
            accumulated_eval_time=progress.eval_s,
            accumulated_logging_time=progress.logging_s,
            last_eval_time=self._last_eval_unix_s,
            last_step_end_time=self.peers.decide(time.time),
            is_time_remaining=True,
            training_complete=False,
        )


def _pair(row: Row) -> tuple[int, Row]:
    return int(row["global_step"]), dict(row)


def _strictest(asked: list[Orders]) -> Orders:
    return Orders(min(o.bound_s for o in asked), any(o.suspend for o in asked))
