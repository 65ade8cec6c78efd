"""Deciding which trial runs next, and how long each may go on."""

import json
import math
import secrets
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from algoray.runner.errors import AlgorayError
from algoray.runner.options.config import WAIT_S
from algoray.runner.progress import Progress
from algoray.runner.records.result import Result
from algoray.runner.system import storage
from algoray.trials import stored
from algoray.trials.driver import lock
from algoray.trials.driver.interrupts import Interrupts
from algoray.trials.messages import Board, Plan, Word, WorkerStatus
from algoray.trials.outcome import result_of
from algoray.trials.run import record_ending
from algoray.trials.sweep.planning import Design
from algoray.trials.sweep.pruning import PlannedTrial, Pruner
from algoray.trials.sweep.suggestions import suggest


@dataclass(eq=False)
class SweepTrial:
    """One trial and all that is known of it."""

    plan: Plan
    result: Result | None = None
    running: bool = False
    # Its own name on the board.
    key: str = field(default_factory=lambda: secrets.token_hex(6))
    report: WorkerStatus = field(default_factory=WorkerStatus)
    word: Word = field(default_factory=Word)
    said: int = 0

    def __post_init__(self) -> None:
        config = self.plan.config
        point = config.hparams and json.dumps(config.hparams, sort_keys=True)
        budget_s = self.plan.schedule.budget_s
        self.planned = PlannedTrial(config.study, config.trial, budget_s, point or None)
        self.workload = config.workload
        self.label = f"{config.workload} study {config.study} trial {config.trial}"

    @property
    def state(self) -> str:
        return self.result.status if self.result else "running" if self.running else "waiting"


@dataclass
class SweepScheduler:
    """An executor asks for `next_slot`, calls `tick` often, and tells when one has `ended`."""

    design: Design
    slots: Sequence[SweepTrial]
    board: Board
    interrupts: Interrupts
    deadline: float
    say: Callable[[str], None]
    show: Callable[[Sequence[SweepTrial]], None]
    # Says whether a trial's newest evaluation lags so far behind that it should stop.
    lags: Callable[[SweepTrial], bool] = lambda slot: False

    def __post_init__(self) -> None:
        config = self.design.config
        # Whether no trial has had workers for as long as one may wait for nodes.
        self.starved = False
        self._last_worked = time.monotonic()
        # A trial that goes on past its target is wanted for its own sake.
        self._prunes = config.prune and config.stop_at_target
        self._by_trial = {(slot.workload, slot.planned): slot for slot in self.slots}
        self._pruners = {
            workload: Pruner(slot.planned for slot in self.slots if slot.workload == workload)
            for workload in self.design.workloads
        }
        for slot in self.slots:
            if slot.result:
                self._note(slot, slot.result)

    @property
    def stopping(self) -> bool:
        return self.starved or bool(self.interrupts.number) or time.monotonic() > self.deadline

    def next_trial(self) -> SweepTrial | None:
        """Return the trial to start now, or None once there will be no more."""
        while not self.stopping and (slot := self._most_useful()):
            if self.design.config.search and not _begun(slot.plan):
                self._choose_point(slot)
            if self._prunes and self._pruners[slot.workload].bound_s(slot.planned) == 0:
                self._skip(slot)
                continue
            self._pruners[slot.workload].running(slot.planned)
            slot.running = True
            self._steer(slot)
            self.show(self.slots)
            return slot
        return None

    def _most_useful(self) -> SweepTrial | None:
        """Prefer the workload with the fewest running trials, whose bounds then come in time."""
        heads = [
            self._by_trial[workload, trial]
            for workload, pruner in self._pruners.items()
            if (trial := pruner.next_trial())
        ]
        busy = [slot.workload for slot in self.slots if slot.running]
        return min(heads, key=lambda slot: busy.count(slot.workload), default=None)

    def _choose_point(self, slot: SweepTrial) -> None:
        assert self.design.space, "a search needs external tuning"
        place = slot.workload, slot.planned.study
        siblings = [s.result for s in self.slots if (s.workload, s.planned.study) == place]
        known = [result for result in siblings if result and result.steps]
        point = suggest(self.design.space, known, self.design.trials, slot.plan.seed)
        slot.plan = slot.plan.changed(hparams=point)

    def _skip(self, slot: SweepTrial) -> None:
        with lock.locked(slot.plan.folder) as held:
            self._note(slot, record_ending(slot.plan, held.store, "pruned"))
        self.show(self.slots)

    def tick(self) -> None:
        if any(slot.running and slot.report.beats for slot in self.slots):
            self._last_worked = time.monotonic()
        elif time.monotonic() - self._last_worked > (self.design.config.wait_for_nodes or WAIT_S):
            self.starved = True
        for slot in self.slots:
            if slot.running:
                self._hear(slot)
                self._steer(slot)
        self.show(self.slots)

    def _hear(self, slot: SweepTrial) -> None:
        before, slot.report = slot.report, WorkerStatus.loads(self.board.read(f"{slot.key}/report"))
        self._pruners[slot.workload].running(slot.planned, slot.report.saved_s)
        if slot.report.evaluation not in ({}, before.evaluation) and self.lags(slot):
            slot.word.bound_s = 0.0
        said = json.loads(self.board.read(f"{slot.key}/said") or "[]")
        for text in said[slot.said :]:
            self.say(f"{slot.label}: {text}")
        slot.said = len(said)

    def _steer(self, slot: SweepTrial) -> None:
        bound_s = self._pruners[slot.workload].bound_s(slot.planned) if self._prunes else math.inf
        if bound_s < slot.planned.budget_s:
            slot.word.bound_s = min(slot.word.bound_s, bound_s)
        slot.word.suspend = self.stopping
        slot.word.abort = self.interrupts.out_of_patience()
        self.board.post(f"{slot.key}/word", slot.word.dumps())

    def ended(self, slot: SweepTrial, error: str | None) -> None:
        self._hear(slot)
        slot.running, result = False, None
        self.board.clear(slot.key)
        with storage.opened(slot.plan.folder) as store, suppress(AlgorayError, OSError):
            result = stored.stored_result(store)
        if result and result.status != "failed":
            self._note(slot, result)
        elif error:
            self._note(
                slot, result if result and result.error == error else _fail(slot.plan, error)
            )
            self.say(f"{slot.label} failed:\n{error}")
        self.show(self.slots)

    def abort(self) -> None:
        """Have all running trials stop without a checkpoint."""
        for slot in self.slots:
            if slot.running:
                self.board.post(f"{slot.key}/word", Word(abort=True).dumps())

    def _note(self, slot: SweepTrial, result: Result) -> None:
        slot.result, pruner = result, self._pruners[slot.workload]
        if result.status == "failed":
            pruner.failed(slot.planned)
        elif result.status == "pruned":
            pruner.pruned(slot.planned)
        else:
            pruner.finished(slot.planned, result.time_to_target_s)


def _begun(plan: Plan) -> bool:
    with storage.opened(plan.folder) as store:
        return stored.carries_on(plan, store) is not None


def _fail(plan: Plan, error: str) -> Result:
    """Return the record of a trial whose own supervisor could not leave one."""
    with suppress(AlgorayError, OSError), lock.locked(plan.folder) as held:
        return record_ending(plan, held.store, None, error=error)
    return result_of(plan, Progress(), error=error)
