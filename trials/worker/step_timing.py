"""Timing steps outside any trial: no clock, no evaluation and no files."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from algoray.runner.data import BatchShard, Source
from algoray.runner.pacing import LAG
from algoray.runner.progress import Progress
from algoray.runner.queue import InputQueue, Stream
from algoray.runner.submission import SubmissionRunner
from algoray.trials.plan import Plan
from algoray.trials.worker.components import WorkerComponents, assemble
from algoray.trials.worker.context import WorkerContext
from algoray.trials.worker.step_parts import split_step_s, state_bytes


@dataclass(frozen=True)
class Length:
    """How long to measure: so many steps, or fewer if they would take longer than `within_s`."""

    warm_up: int
    steps: int
    within_s: float
    # More steps are taken if they would be over sooner than this.
    at_least_s: float = 0.0


@dataclass(frozen=True)
class StepTime:
    step_s: float
    # The part of it that the slowest rank spent in the input queue.
    data_wait_s: float
    steps: int
    batch_size: int
    devices: list[str]
    peak_device_bytes: int | None
    # Only where they were asked for.
    step_parts_s: dict[str, float] = field(default_factory=dict)
    optimizer_state_bytes: int | None = None


Feeder = Callable[[BatchShard, int], AbstractContextManager[Stream]]


@dataclass
class Stepper:
    """Takes a submission's steps as a trial does. Every rank makes the same calls."""

    context: WorkerContext
    components: WorkerComponents
    runner: SubmissionRunner
    queue: InputQueue
    progress: Progress
    _marks: deque[Callable[[], Any] | None] = field(default_factory=deque)

    def mean_s(self, steps: int, drain: bool = True) -> float:
        """Take more steps, and return their mean time on the slowest rank.

        Without `drain` the devices stay as far behind as they were, so that no call stalls them.
        """
        trainer, progress, marks = self.components.trainer, self.progress, self._marks
        self.context.enter("compiling")
        progress.data_wait_s, start = 0.0, time.perf_counter()
        for _ in range(steps):
            self.runner.step(progress.step)
            progress.step += 1
            # As in a trial, the host runs only so far ahead of the devices.
            marks.append(trainer.mark(self.runner.state))
            if len(marks) > LAG and (wait := marks.popleft()):
                wait()
        # Until the host is that far ahead, its own time would say nothing of a step's.
        if drain or progress.step <= LAG:
            trainer.wait()
        return max(self.context.peers.gather(time.perf_counter() - start)) / steps


@contextmanager
def stepping(plan: Plan, context: WorkerContext, source: Source, feed: Feeder) -> Iterator[Stepper]:
    """Yield the plan's submission, ready for its first step; every rank must call it."""
    with ExitStack() as stack:
        components, progress = assemble(plan, context, source, stack), Progress()
        queue = InputQueue(progress, components.trainer.place)
        keys = components.trainer.keys(plan.seed, plan.key_ruleset)
        runner = SubmissionRunner(
            components.submission, components.workload, components.hyperparameters, keys, queue
        )
        runner.train_state.update(accumulated_submission_time=0.0, last_step_end_time=time.time())
        stream = stack.enter_context(feed(components.shard, 0))
        queue.connect(stream, source.train_batch(plan.seed, 0, components.shard))
        yield Stepper(context, components, runner, queue, progress)
        components.trainer.wait()


def time_steps(
    plan: Plan,
    context: WorkerContext,
    source: Source,
    feed: Feeder,
    length: Length,
    with_parts: bool = False,
) -> StepTime:
    """Return the mean time of a step after the warm-up; every rank must call it."""
    with stepping(plan, context, source, feed) as stepper:
        components, runner, progress = stepper.components, stepper.runner, stepper.progress
        trainer, peers, mean_s = components.trainer, context.peers, stepper.mean_s

        def affordable(steps: int, step_s: float) -> int:
            return min(steps, math.floor(length.within_s / step_s))

        mean_s(1)  # It compiles.
        step_s = mean_s(1)
        if more := affordable(max(length.warm_up - 2, 0), step_s):
            step_s = mean_s(more)
        steps = max(affordable(length.steps, step_s), math.ceil(length.at_least_s / step_s), 1)
        step_s = mean_s(steps)
        mine = progress.data_wait_s, trainer.device_names(), trainer.peak_device_bytes() or 0
        waits, names, peaks = zip(*peers.gather(mine), strict=True)
        devices, batch_size = list(itertools.chain(*names)), components.shard.batch_size
        timed = StepTime(step_s, max(waits) / steps, steps, batch_size, devices, max(peaks) or None)
        if not with_parts:
            return timed
        update_s = timed.step_s - timed.data_wait_s
        parts = split_step_s(plan, context, components, runner.state, next(stepper.queue), update_s)
        size = state_bytes(plan, runner.state)
        return replace(timed, step_parts_s=parts, optimizer_state_bytes=size)
