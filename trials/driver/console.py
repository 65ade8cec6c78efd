"""Showing one trial: a live line on a terminal, plain lines elsewhere, and a closing summary."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from algoray.runner.control import Control
from algoray.runner.records.conditions import Standing
from algoray.runner.records.result import Result
from algoray.runner.wording import counted
from algoray.trials.messages import WorkerStatus
from algoray.trials.plan import Plan

# Off a terminal, a line comes with each evaluation but not more often than the first figure,
# and at least as often as the second.
_PLAIN_S = (1.0, 60.0)


def progress_line(plan: Plan, status: WorkerStatus) -> str:
    schedule, target, row = plan.schedule, plan.facts.target, status.evaluation
    if not status.training:
        return "Starting the workers"
    value = row.get(f"validation/{target.metric}")
    metric = (
        "not measured yet" if value is None else f"{value:.5g} at step {row['global_step']:,.0f}"
    )
    return (
        f"step {status.step:,}  clock {status.clock_s:,.1f} of {schedule.budget_s:,g} s  "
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

    def on_status(self, news: Sequence[WorkerStatus]) -> Control:
        return Control()


class Console:
    """Writes to standard error, which leaves standard output to the result."""

    def __init__(self, plan: Plan, live: Any = None) -> None:
        self._plan = plan
        self._live = live
        self._shown = time.monotonic()
        self._status = WorkerStatus()
        self._evaluated: float | None = None

    def say(self, text: str) -> None:
        say(self._live, text)

    def on_status(self, news: Sequence[WorkerStatus]) -> Control:
        for self._status in news:
            if self._status.new_lines:
                self.say("\n".join(self._status.new_lines))
        self._show(self._status)
        return Control()

    def _show(self, status: WorkerStatus) -> None:
        if self._live:
            from rich.text import Text

            self._live.update(Text(progress_line(self._plan, status)))
            return
        evaluated, quiet_s = status.evaluation.get("global_step"), time.monotonic() - self._shown
        news = evaluated != self._evaluated and (quiet_s > _PLAIN_S[0] or self._evaluated is None)
        if news or quiet_s > _PLAIN_S[1]:
            self.say(progress_line(self._plan, status))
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
    seconds = "benchmark seconds" if result.time_scale else "s"
    if result.void_reason:
        verdict = f"gives no result, since {result.void_reason}"
    elif result.time_to_target_s is not None:
        verdict = (
            f"reached the target of {goal:g} in {result.time_to_target_s:,.2f} {seconds} and "
            f"{counted(result.steps_to_target or 0, 'step')}"
        )
    else:
        why = {"max_steps": "--max-steps", "submission": "the submission", "budget": "the budget"}
        verdict = result.status
        if result.status == "missed" and result.standing is Standing.CUT_SHORT:
            verdict = f"was cut short by {why[result.ended_by]}, before the target of {goal:g}"
        elif result.status == "missed":
            verdict = f"missed the target of {goal:g}; {why[result.ended_by]} ended it"
    rows = {
        "Last evaluation": measured if result.metrics else "none",
        "Steps": f"{result.steps:,} at batch size {result.batch_size}",
        "On the clock": f"{result.submission_time_s:,.2f} of {result.budget_s:,g} {seconds}, "
        + f"really {result.raw_submission_time_s:,.2f} s, " * bool(result.time_scale)
        + f"{result.data_wait_s:,.2f} s of it waiting for data",
        "Off the clock": f"{result.eval_time_s:,.2f} s evaluating, "
        f"{result.logging_time_s:,.2f} s logging",
        "Devices held": f"{result.held_time_s:,.2f} s, {result.training_share:.0%} of it training"
        if result.training_share
        else "not known",
        "Departures": f"\n{'':19}".join(result.departures) or "none",
        "Results": result.folder,
    }
    lines = [f"{result.submission} on {result.workload} ({result.framework}) {verdict}."]
    lines += [f"  {label:<17}{text}" for label, text in rows.items()]
    if result.divergence:
        lines.append(str(result.divergence))
    if result.step_parts_s:
        parts = ", ".join(f"{name} {1e3 * s:,.2f} ms" for name, s in result.step_parts_s.items())
        lines.append(f"A step: {parts}.")
    if result.optimizer_state_bytes is not None:
        lines.append(f"The optimizer's state has {result.optimizer_state_bytes:,} bytes.")
    if result.phases_s:
        lines.append("Time by phase:")
        lines += [f"  {name:<42}{spent:>10,.3f} s" for name, spent in result.phases_s.items()]
    return "\n".join(lines)
