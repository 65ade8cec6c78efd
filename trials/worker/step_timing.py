"""Timing steps outside any trial: no clock, no evaluation and no files."""

import itertools
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field, replace
from typing import Any

from algoray.runner.data import BatchShard, Source
from algoray.runner.pacing import LAG
from algoray.runner.progress import Progress
from algoray.runner.queue import InputQueue, Stream
from algoray.runner.submission import SubmissionRunner
from algoray.trials.plan import Plan
from algoray.trials.worker.components import assemble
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


def time_steps(
    plan: Plan,
    context: WorkerContext,
    source: Source,
    feed: Callable[[BatchShard, int], AbstractContextManager[Stream]],
    length: Length,
    with_parts: bool = False,
) -> StepTime:
    """Return the mean time of a step after the warm-up; every rank must call it."""
    with ExitStack() as stack:
        components, progress, peers = (
            assemble(plan, context, source, stack),
            Progress(),
            context.peers,
        )
        trainer = components.trainer
        queue = InputQueue(progress, trainer.place)
        keys = trainer.keys(plan.seed, plan.key_ruleset)
        runner = SubmissionRunner(
            components.submission, components.workload, components.hyperparameters, keys, queue
        )
        runner.train_state.update(accumulated_submission_time=0.0, last_step_end_time=time.time())
        stream = stack.enter_context(feed(components.shard, 0))
        queue.connect(stream, source.train_batch(plan.seed, 0, components.shard))
        numbers = itertools.count()

        def mean_s(steps: int) -> float:
            context.enter("compiling")
            marks: deque[Callable[[], Any] | None] = deque()
            progress.data_wait_s, start = 0.0, time.perf_counter()
            for _ in range(steps):
                runner.step(next(numbers))
                # As in a trial, the host runs only so far ahead of the devices.
                marks.append(trainer.mark(runner.state))
                if len(marks) > LAG and (wait := marks.popleft()):
                    wait()
            trainer.wait()
            return max(peers.gather(time.perf_counter() - start)) / steps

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
        parts = split_step_s(plan, context, components, runner.state, next(queue), update_s)
        size = state_bytes(plan, runner.state)
        return replace(timed, step_parts_s=parts, optimizer_state_bytes=size)
