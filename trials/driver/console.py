"""Showing one trial: a live line on a terminal, plain lines elsewhere, and a closing summary."""

import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from algoray.runner.records.result import Result
from algoray.runner.wording import counted
from algoray.trials.messages import Plan, Word, WorkerStatus

# Off a terminal, a line comes with each evaluation but not more often than the first figure,
# and at least as often as the second.
_PLAIN_S = (1.0, 60.0)


def progress_line(plan: Plan, report: WorkerStatus) -> str:
    schedule, target = plan.schedule, plan.facts.target
    if not report.training:
        return "Starting the workers"
    value = report.evaluation.get(f"validation/{target.metric}")
    metric = "not measured yet" if value is None else f"{value:.5g}"
    return (
        f"step {report.step:,}  clock {report.clock_s:,.1f} of {schedule.budget_s:,g} s  "
        f"{target.metric} {metric} (target {target.validation:g})"
    )


def say(live: Any, text: str) -> None:
    """Print on standard error, above the live display if there is one."""
    if live:
        live.console.print(text, markup=False, highlight=False, emoji=False, soft_wrap=True)
    else:
        print(text, file=sys.stderr, flush=True)


class Quiet:
    def say(self, text: str) -> None:
        pass

    def follow(self, report: WorkerStatus, word: Word) -> None:
        pass


class Console:
    """Writes to standard error, which leaves standard output to the result."""

    def __init__(self, plan: Plan, live: Any = None) -> None:
        self._plan = plan
        self._live = live
        self._shown = time.monotonic()
        self._lines = 0
        self._evaluated: float | None = None

    def say(self, text: str) -> None:
        say(self._live, text)

    def follow(self, report: WorkerStatus, word: Word) -> None:
        # The count starts again with each attempt.
        if (new := report.lines_printed - self._lines) > 0:
            self.say("\n".join(report.printed[-new:]))
        self._lines = report.lines_printed
        if self._live:
            from rich.text import Text

            self._live.update(Text(progress_line(self._plan, report)))
            return
        evaluated, quiet_s = report.evaluation.get("global_step"), time.monotonic() - self._shown
        news = evaluated != self._evaluated and (quiet_s > _PLAIN_S[0] or self._evaluated is None)
        if news or quiet_s > _PLAIN_S[1]:
            self.say(progress_line(self._plan, report))
            self._shown, self._evaluated = time.monotonic(), evaluated


@contextmanager
def live_display() -> Iterator[Any]:
    """Yield rich's live display on a terminal, else None."""
    with ExitStack() as stack:
        if not sys.stderr.isatty():
            yield None
            return
        from rich import console, live

        screen = console.Console(stderr=True)
        # A debugger in an in-process trial needs the streams as they are.
        options: dict[str, Any] = {"redirect_stdout": False, "redirect_stderr": False}
        yield stack.enter_context(live.Live(console=screen, transient=True, **options))


def summary(result: Result) -> str:
    metric, goal = result.target["metric"], result.target["value"]
    value = result.metrics.get(metric)
    measured = f"{metric} {value:.5g}" if value is not None else f"no finite {metric}"
    if result.time_to_target_s is not None:
        verdict = (
            f"reached the target of {goal:g} in {result.time_to_target_s:,.2f} s and "
            f"{counted(result.steps_to_target or 0, 'step')}"
        )
    else:
        why = {"max_steps": "--max-steps", "submission": "the submission", "budget": "the budget"}
        verdict = result.status
        if result.status == "missed":
            verdict = f"missed the target of {goal:g}; {why[result.ended_by]} ended it"
    rows = {
        "Last evaluation": measured if result.metrics else "none",
        "Steps": f"{result.steps:,} at batch size {result.batch_size}",
        "On the clock": f"{result.submission_time_s:,.2f} of {result.budget_s:,g} s, "
        f"{result.data_wait_s:,.2f} s of it waiting for data",
        "Off the clock": f"{result.eval_time_s:,.2f} s evaluating, "
        f"{result.logging_time_s:,.2f} s logging",
        "Departures": f"\n{'':19}".join(result.departures) or "none",
        "Results": result.folder,
    }
    lines = [f"{result.submission} on {result.workload} ({result.framework}) {verdict}."]
    lines += [f"  {label:<17}{text}" for label, text in rows.items()]
    if result.phases_s:
        lines.append("Time by phase:")
        lines += [f"  {name:<42}{spent:>10,.3f} s" for name, spent in result.phases_s.items()]
    return "\n".join(lines)
