"""The one training loop. It knows neither Ray nor a framework."""

import functools
import math
import operator
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from algoray.runner.checkpoint.timing import CheckpointTimer
from algoray.runner.clock import Clock
from algoray.runner.control import Control
from algoray.runner.data import Split
from algoray.runner.errors import SuspendedError
from algoray.runner.facts import Target
from algoray.runner.pacing import Pacer
from algoray.runner.progress import Ending, Progress, Row
from algoray.runner.submission import SubmissionRunner
from algoray.runner.system.peers import Peers
from algoray.runner.trainer import State

# Frameworks compile in an attempt's first steps, JAX often in two of them.
WARM_UP_STEPS = 3


@dataclass(frozen=True)
class Schedule:
    """When a trial evaluates and ends."""

    target: Target
    budget_s: float
    eval_period_s: float
    max_steps: int | None = None
    eval_splits: str = "validation"
    stop_at_target: bool = True
    # Takes the place of the period.
    eval_every_steps: int | None = None
    # In wall time, and then each evaluation brings one too. With None, as many as are affordable.
    checkpoint_every_s: float | None = None
    # On a scaled clock the first compilation is free: its time does not follow a machine's pace,
    # so no scale could convert it.
    scaled: bool = False

    def first_hit(self, rows: Sequence[Row], split: Any = "validation") -> Row | None:
        """Return the first evaluation that meets the split's target."""
        column = f"{split}/{self.target.metric}"
        hits = (row for row in rows if column in row and self.target.met(row[column], split))
        return next((row for row in hits if not diverged(row)), None)

    def next_eval(self, evaluations: Sequence[Row]) -> tuple[float, float]:
        """Return the step and the submission time at either of which an evaluation is due."""
        if self.eval_splits == "none":
            return math.inf, math.inf
        if not evaluations:
            return 1, math.inf
        if every := self.eval_every_steps:
            return (evaluations[-1]["global_step"] // every + 1) * every, math.inf
        return math.inf, evaluations[-1]["score"] + self.eval_period_s

    def is_eval_due(self, progress: Progress) -> bool:
        eval_step, eval_s = self.next_eval(progress.evaluations)
        return progress.step >= eval_step or progress.submission_s >= eval_s

    def owes_last_eval(self, progress: Progress) -> bool:
        """Say whether the progress was saved at the step limit, ahead of the evaluation there."""
        at_limit = progress.ending == "max_steps" and progress.step == self.max_steps
        evaluated = any(row["global_step"] == progress.step for row in progress.evaluations[-1:])
        return at_limit and self.eval_splits != "none" and not evaluated

    def is_over(self, progress: Progress) -> bool:
        """Say whether a trial that is resumed from this progress has nothing left to do."""
        if progress.ending == "max_steps":
            return progress.step == self.max_steps and not self.owes_last_eval(progress)
        return progress.ending not in (None, "pruned", "gave_up")


@dataclass(frozen=True)
class Halt:
    """What follows a halt. An evaluation may yet give the trial an ending, or a checkpoint."""

    ending: Ending | None = None
    evaluate: bool = False
    save: bool = True


def decide_halt(
    schedule: Schedule,
    progress: Progress,
    control: Control,
    complete: Ending | None,
    checkpoint_due: bool,
) -> Halt:
    """Return what to do once all ranks have halted; `complete` says why no step may follow."""
    if progress.submission_s >= schedule.budget_s:
        return Halt("budget")  # A run past its budget gets no free evaluation.
    if complete:
        # It has only its evaluation left, and could not be taken up again, so nothing stops it.
        return Halt(complete, evaluate=schedule.eval_splits != "none")
    if control.stop:
        return Halt(control.stop)
    if progress.submission_s > control.bound_s:
        return Halt("pruned")
    if schedule.is_eval_due(progress):
        return Halt(evaluate=True, save=control.suspend or checkpoint_due)
    # Without either, the halt came a moment early.
    return Halt(save=control.suspend or checkpoint_due)


def diverged(row: Row) -> bool:
    return any(name.endswith("loss") and math.isnan(value) for name, value in row.items())


@dataclass
class Loop:
    schedule: Schedule
    progress: Progress
    runner: SubmissionRunner
    peers: Peers
    clock: Clock
    control: Callable[[], Control]
    mark: Callable[[State], Callable[[], Any] | None]
    evaluate: Callable[[State, Sequence[Split]], Row]
    log: Callable[[Row], None]
    save: Callable[[], None]
    # Makes known the rows of an evaluation that no checkpoint follows.
    sync: Callable[[], None]
    wall_s: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        self._pacer = Pacer(self.peers, self.clock.elapsed_s)
        self._warm_from = self.progress.step + (WARM_UP_STEPS if self.schedule.scaled else 0)
        self._has_prepared = False
        self._last_eval_unix_s = 0.0
        self._checkpoints = CheckpointTimer(self.schedule.checkpoint_every_s, self.wall_s)

    def run(self) -> None:
        """Train until `progress.ending` is set."""
        progress = self.progress
        self.runner.eval_results[:] = map(_pair, progress.evaluations)
        if progress.evaluations:
            self._last_eval_unix_s = self.peers.broadcast(time.time)
        if progress.ending == "max_steps" and progress.step != self.schedule.max_steps:
            progress.ending = None  # It has been given more steps.
        if progress.ending in ("pruned", "gave_up"):
            # Its sweep wants it after all, with the evaluation that pruning may have spared it.
            self._show_train_state()
            self._halt(None)
        elif self.schedule.owes_last_eval(progress):
            self._show_train_state()
            self._evaluate_after_saving()
        while progress.ending is None:
            self._show_train_state()
            cold = progress.step < self._warm_from
            self.clock.switch("submission_s", compiles_free=cold)
            self._halt(self._train(one_step=cold))
        self.clock.switch(None)

    def _train(self, one_step: bool) -> Ending | None:
        """Take steps until there is a reason to halt; return it if the run is complete."""
        progress, runner, pacer = self.progress, self.runner, self._pacer
        eval_step, eval_s = self.schedule.next_eval(progress.evaluations)
        last_step = 0 if one_step else eval_step
        deadline_s = min(eval_s, self.schedule.budget_s)

        def mark() -> Callable[[], Any] | None:
            return self.mark(runner.state)

        while True:
            wants_more = runner.step(progress.step)
            progress.step += 1
            if not wants_more:
                return "submission"
            if progress.step == self.schedule.max_steps:
                return "max_steps"
            if progress.step >= last_step:
                return None
            control = self.control()
            urgent = control.suspend or bool(control.stop) or self._wants_checkpoint()
            if pacer.halts(mark, min(deadline_s, control.bound_s), urgent):
                return None
            # Just after a halt, what the ranks have agreed on is older than the halt's reading.
            clock_s, unix_s = pacer.agreed
            if clock_s >= progress.submission_s:
                runner.train_state["accumulated_submission_time"] = clock_s
                runner.train_state["last_step_end_time"] = unix_s

    def _wants_checkpoint(self) -> bool:
        return self.peers.leads and self._checkpoints.is_due()

    def _halt(self, complete: Ending | None) -> None:
        progress, schedule = self.progress, self.schedule
        self._pacer.meet(progress.step, unannounced=complete == "submission")
        self.clock.switch("logging_s")
        control = functools.reduce(operator.or_, self.peers.gather(self.control()))
        checkpoint_due = self.peers.broadcast(self._wants_checkpoint)
        halt = decide_halt(schedule, progress, control, complete, checkpoint_due)
        if halt.evaluate and complete == "max_steps" and not schedule.is_eval_due(progress):
            # A longer trial has no evaluation here, so one that is given more steps must go on
            # without it, and without what `prepare_for_eval` does for it.
            progress.ending = complete
            self.save()
            self._evaluate_after_saving()
            return
        progress.ending = self._evaluate_in_time(complete) if halt.evaluate else halt.ending
        if halt.save or progress.ending or (halt.evaluate and self._saves_evaluation()):
            with self._checkpoints.saving():
                self.save()
        elif halt.evaluate:
            self.sync()
        if progress.ending is None and control.suspend:
            raise SuspendedError(f"Stopped at step {progress.step}.")

    def _evaluate_after_saving(self) -> None:
        self.progress.ending = self._evaluate_in_time("max_steps")
        if self.progress.ending == "max_steps":
            self.sync()
        else:
            self.save()  # No further steps can take this ending back.

    def _saves_evaluation(self) -> bool:
        evaluations = self.progress.evaluations
        # A time to the target is a result, which no lost worker may take back.
        is_first_hit = self.schedule.first_hit(evaluations) is evaluations[-1]
        return is_first_hit or self.peers.broadcast(self._checkpoints.is_affordable)

    def _evaluate_in_time(self, complete: Ending | None) -> Ending | None:
        """Evaluate unless preparing for it spends the budget, and return the trial's ending."""
        self._prepare_for_eval(complete is not None)
        if self.progress.submission_s < self.schedule.budget_s:
            return self._evaluate(complete)
        self.clock.switch("logging_s")
        return "budget"

    def _prepare_for_eval(self, complete: bool) -> None:
        compiles = self.schedule.scaled and not self._has_prepared
        self._has_prepared = True
        self.runner.train_state["training_complete"] = complete
        self.clock.switch("submission_s", compiles_free=compiles)
        self.runner.prepare_for_eval(self.progress.step)
        self.clock.switch("eval_s")

    def _evaluate(self, complete: Ending | None) -> Ending | None:
        progress, schedule, state = self.progress, self.schedule, self.runner.state
        row = self.evaluate(state, ["validation"])
        reached = schedule.first_hit([row]) is not None
        if reached or complete or schedule.eval_splits == "all" or self._may_be_last():
            row |= self.evaluate(state, ["eval_train", "test"])
        self.clock.switch("logging_s")
        self._last_eval_unix_s = self.peers.broadcast(time.time)
        row |= {
            "global_step": progress.step,
            "batches_drawn": progress.batches_drawn,
            "score": progress.submission_s,
            "accumulated_submission_time": progress.submission_s,
            "accumulated_eval_time": progress.eval_s,
            "accumulated_logging_time": progress.logging_s,
            "total_duration": progress.raw_submission_s + progress.eval_s + progress.logging_s,
            "preemption_count": progress.preemptions,
        }
        if self.schedule.scaled:
            row["raw_submission_time"] = progress.raw_submission_s
        progress.evaluations.append(row)
        self.runner.eval_results.append(_pair(row))
        self.log(row)
        if diverged(row):
            return "diverged"
        return "target" if reached and schedule.stop_at_target else complete

    def _may_be_last(self) -> bool:
        """Say whether the budget may be spent before the next evaluation, which can come late."""
        progress, schedule = self.progress, self.schedule
        step, clock_s = (
            progress.evaluations[-1][name] if progress.evaluations else 0
            for name in ("global_step", "score")
        )
        gap_s = progress.submission_s - clock_s
        if schedule.eval_every_steps:
            gap_s *= schedule.eval_every_steps / (progress.step - step) if step else 1
        else:
            gap_s = max(gap_s, schedule.eval_period_s)
        return progress.submission_s + 2 * gap_s >= schedule.budget_s

    def _show_train_state(self) -> None:
        progress, shown = self.progress, self.runner.train_state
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
            last_step_end_time=self.peers.broadcast(time.time),
            is_time_remaining=True,
            training_complete=False,
        )


def _pair(row: Row) -> tuple[int, Row]:
    return int(row["global_step"]), dict(row)
