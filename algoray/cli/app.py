"""The command line. Commands load on use, so that help needs next to no imports."""

import io
import os
import re
import signal
import sys
from contextlib import suppress
from typing import Any

from algoray import __version__

COMMANDS = {
    "compare": ("compare:compare", "Find out whether an optimizer beats a tuned baseline."),
    "run": ("run:run", "Train one submission on one workload."),
    "sweep": ("sweep:sweep", "Run the studies and trials that a score needs."),
    "calibrate": ("calibrate:calibrate", "Compare this hardware's pace with the official one."),
    "status": ("status:status", "Show what is running, done and waiting."),
    "score": ("score:score", "Score a folder of results."),
    "report": ("report:report", "Write an HTML report on a folder of results."),
    "eval": ("evaluate:evaluate", "Evaluate a trial's checkpoint on any split."),
    "export": ("export:export", "Write submissions and logs in the official layout."),
    "new": ("new:new", "Write a submission to start from."),
    "check": ("check:check", "Try a submission on every workload, at the tiny size."),
    "data": ("data:app", "Prepare data sets, and see which are ready."),
    "workloads": ("lists:workloads", "List the workloads."),
    "algorithms": ("lists:algorithms", "List the built-in algorithms."),
    "bench": ("bench:app", "Measure the speed of data loading and of steps."),
    "doctor": ("doctor:doctor", "Check a cluster's nodes, storage, data and collectives."),
    "cluster": ("cluster:app", "Write the files that launch a cluster."),
}
_OFFICIAL = "submission-runner"


def _overview() -> str:
    summaries = {name: summary for name, (_, summary) in COMMANDS.items()}
    summaries[_OFFICIAL] = "Run with the official runner's flags and folders."
    rows = "".join(f"  {name:<19}{summary}\n" for name, summary in summaries.items())
    return (
        "Usage: algoray COMMAND [ARGUMENTS]\n\n"
        "Run AlgoPerf submissions, unchanged, on anything from a laptop to a Ray cluster.\n\n"
        f"Commands:\n{rows}\n`algoray COMMAND --help` shows a command's options."
    )


def spelled_out(arguments: list[str]) -> list[str]:
    """Give a bare --give-up a value; the parser knows no flag whose value is optional."""
    return [
        "--give-up=true" if word == "--give-up" and not re.match(r"[-+.]?\d", after) else word
        for word, after in zip(arguments, [*arguments[1:], ""], strict=False)
    ]


def dispatch(arguments: list[str]) -> None:
    """Run one command line; errors are raised."""
    from algoray.runner.errors import UsageError, unknown

    name = arguments[0] if arguments else "--help"
    if name in ("--help", "-h", "help", "--version"):
        print(__version__ if name == "--version" else _overview())
    elif name.replace("_", "-") == _OFFICIAL:
        from algoray.cli.submission_runner import submission_runner

        submission_runner(arguments[1:])
    elif name in COMMANDS:
        import cyclopts

        app = cyclopts.App(
            name="algoray",
            version=__version__,
            result_action="return_value",
            suppress_keyboard_interrupt=False,
        )
        app.command(f"algoray.cli.{COMMANDS[name][0]}", name=name)
        try:
            app(spelled_out(arguments), exit_on_error=False, print_error=False)
        except cyclopts.CycloptsError as error:
            error.verbose = False
            raise UsageError(f"{error} See `algoray {name} --help`.") from None
    else:
        raise unknown("command", name, [*COMMANDS, _OFFICIAL])


def _terminate(number: int, frame: Any) -> None:
    raise SystemExit(128 + number)  # Unlike the default, this lets a private Ray be stopped.


def main() -> None:
    from algoray.runner.errors import AlgorayError, UsageError
    from algoray.runner.system.signals import SCHEDULER_SIGNALS

    for number in SCHEDULER_SIGNALS:
        signal.signal(number, _terminate)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A file's name need not be UTF-8.
    try:
        dispatch(sys.argv[1:])
    except AlgorayError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except KeyboardInterrupt as interrupt:
        with suppress(OSError):  # The same Ctrl-C may have ended whatever reads this.
            print(str(interrupt) or "Interrupted.", file=sys.stderr, flush=True)
        sys.exit(128 + getattr(interrupt, "number", signal.SIGINT))
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # The reader has had enough.
        sys.exit(128 + signal.SIGPIPE)
