"""Showing a sweep: a live table on a terminal, and a line for each change elsewhere."""

import collections
import time
from collections.abc import Sequence
from typing import Any

from algoray.trials.driver.console import progress_line, say
from algoray.trials.sweep.trial import SweepTrial

_ROWS = 20
_REDRAW_S = 0.25
_PLAIN_EVERY_S = 60.0


def _detail(trial: SweepTrial) -> str:
    if (result := trial.result) is None:
        return progress_line(trial.plan, trial.status) if trial.running else ""
    if trial.state == "done" and (value := result.metrics.get(trial.judged_by or "")) is not None:
        return f"{trial.judged_by} {value:.5g}"
    if result.time_to_target_s is not None:
        return f"in {result.time_to_target_s:,.2f} s"
    return f"after {result.submission_time_s:,.2f} s" if result.steps else "without a step"


class QuietSweep:
    def say(self, text: str) -> None:
        pass

    def show(self, trials: Sequence[SweepTrial]) -> None:
        pass


class SweepConsole:
    def __init__(self, live: Any) -> None:
        self._live = live
        self._states: dict[SweepTrial, str] = {}
        self._said: set[str] = set()
        self._shown = time.monotonic()

    def say(self, text: str) -> None:
        # All trials of a submission tend to give the same warning.
        _, mark, warning = text.partition(": Warning: ")
        if not mark or warning not in self._said:
            self._said.add(warning)
            say(self._live, f"Warning: {warning}" if mark else text)

    def show(self, trials: Sequence[SweepTrial]) -> None:
        quiet_s = time.monotonic() - self._shown
        if self._live:
            if quiet_s > _REDRAW_S:
                self._live.update(_table(trials))
                self._shown += quiet_s
            return
        overdue = quiet_s > _PLAIN_EVERY_S
        for trial in trials:
            if trial.judged_by and trial.running and not overdue:
                continue  # There are many, and most are short.
            if self._states.setdefault(trial, "waiting") != trial.state or (
                overdue and trial.running
            ):
                self._states[trial], self._shown = trial.state, time.monotonic()
                self.say(f"{trial.label}: {trial.state}  {_detail(trial)}".rstrip())


def _table(trials: Sequence[SweepTrial]) -> Any:
    from rich.table import Table
    from rich.text import Text

    counts = collections.Counter(trial.state for trial in trials)
    caption = ", ".join(f"{count} {state}" for state, count in counts.items())
    table = Table("trial", "state", "", box=None, caption=caption, caption_justify="left")
    chosen = sorted(trials, key=lambda trial: (not trial.running, trial.result is None))[:_ROWS]
    for trial in sorted(chosen, key=trials.index):
        table.add_row(*map(Text, (trial.label, trial.state, _detail(trial))))
    return table
