"""One trial of a sweep, run wherever the sweep's executor puts it."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from algoray.runner.errors import AlgorayError, SuspendedError, UsageError
from algoray.runner.options.config import QUEUE_S
from algoray.trials.driver import folder, lock
from algoray.trials.driver.interrupts import Interrupts
from algoray.trials.driver.monitor import Launcher
from algoray.trials.messages import Board, Layout, Plan, Word, WorkerStatus
from algoray.trials.run import record_ending, supervise


@dataclass
class Relay:
    """Passes the trial's news to its sweep, and the sweep's word back."""

    board: Board
    key: str
    after_each: Callable[[], None] = lambda: None
    said: list[str] = field(default_factory=list)

    def say(self, text: str) -> None:
        self.said.append(text)
        self.board.post(f"{self.key}/said", json.dumps(self.said))

    def follow(self, report: WorkerStatus, word: Word) -> None:
        self.board.post(f"{self.key}/report", replace(report, printed=[]).dumps())
        self.after_each()
        heard = Word.loads(self.board.read(f"{self.key}/word"))
        word.bound_s, word.suspend = heard.bound_s, word.suspend or heard.suspend
        if not report.done and (heard.abort or (heard.suspend and not report.training)):
            word.suspend = True
            raise SuspendedError("Stopped.")


def run_sweep_trial(plan: Plan, launcher: Launcher, layout: Layout, view: Relay) -> str | None:
    """Run the trial, leaving its result in its folder; return its error, if it has one."""
    try:
        with lock.locked(plan.folder) as held:
            plan, finished = folder.admit(plan, held.store)
            try:
                if not finished:
                    # After a node is lost a trial waits for its siblings; the sweep has the limit.
                    plan = plan.changed(wait_for_nodes=QUEUE_S)
                    supervise(plan, held, launcher, layout, view, Interrupts())
            except UsageError as error:
                with suppress(AlgorayError):
                    record_ending(plan, held.store, None, error=str(error))
                raise
    except SuspendedError:
        return None
    except AlgorayError as error:
        return str(error)
    return None
