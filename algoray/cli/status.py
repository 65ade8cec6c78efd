"""`algoray status`."""

import datetime
import json as json_library
import math
import sys
import time
from collections import Counter
from typing import Any

from algoray.cli.options import Switch
from algoray.cli.tables import print_table, shown_state

_EVERY_S = 5.0
_MOST_OF_A_STATE = 20


def status(root: str = "results", *, watch: Switch = False, json: Switch = False) -> None:
    """Show which trials are running, done and waiting, from any machine that sees the files.

    Parameters
    ----------
    root
        The results: a folder, or an s3:// or gs:// URI.
    watch
        Show it again every five seconds, until Ctrl-C.
    json
        Print JSON with every trial; with --watch, one line each time.
    """
    from algoray.runner.system.files import strict_json
    from algoray.scoring.read.layout import NothingFoundError, local_root
    from algoray.scoring.read.reading import read_results, select
    from algoray.scoring.show.status import status_of

    while True:
        try:
            with local_root(root) as folder:
                found = status_of(read_results(select(folder)))
        except NothingFoundError:
            if not watch:
                raise
            print(f"No trial has started in {root} yet.", file=sys.stderr)
        else:
            if json:
                text = strict_json(found)
                print(json_library.dumps(json_library.loads(text)) if watch else text.rstrip())
            else:
                print("\033[H\033[2J" * (watch and sys.stdout.isatty()), end="")
                _print(found)
        if not watch:
            return
        sys.stdout.flush()
        time.sleep(_EVERY_S)


def _duration(seconds: float | None) -> str:
    return "" if seconds is None else str(datetime.timedelta(seconds=math.ceil(seconds)))


def _cells(row: dict[str, Any]) -> list[str]:
    begun, ended = row["state"] != "waiting", row["progress"] == 1 and not row["phase"]
    metric = (row["metric"] or "").removeprefix("validation/")
    value = "" if row["value"] is None else f"{metric} {row['value']:.5g}"
    if value and row["target"] is not None:
        value += f" (target {row['target']:g})"
    state = shown_state(row["state"], row["standing"])
    state += f" ({row['phase']})" if row["phase"] else ""
    return [
        row["trial"],
        row["comparison"],
        state,
        f"{row['step']:,}" if begun and row["step"] is not None else "",
        f"{row['clock_s']:,.1f} s" if begun else "",
        f"{row['progress']:.0%}" if begun and not ended else "",
        value,
        _duration(row["time_left_s"]),
    ]


def _print(found: dict[str, Any]) -> None:
    rows = []
    for state, count in found["counts"].items():
        most = count if state == "running" else _MOST_OF_A_STATE
        rows += [_cells(row) for row in found["trials"] if row["state"] == state][:most]
        if count > most:
            rows.append([f"and {count - most:,} more; --json lists all", "", state, *[""] * 5])
    header = ["trial", "compared as", "state", "step", "clock", "done", "validation"]
    header.append("left, at most")
    # The trials' names give their workloads, so this column is news only beside conditions.
    if not any(row["comparison"].endswith(")") for row in found["trials"]):
        for cells in (header, *rows):
            del cells[1]
    print_table(header, rows)
    states = Counter(shown_state(row["state"], row["standing"]) for row in found["trials"])
    summary = ", ".join(f"{count:,} {state}" for state, count in states.items())
    if found["time_left_s"] is not None:
        summary += f". Time left, if every trial uses its budget: {_duration(found['time_left_s'])}"
    elif "running" not in found["counts"] and {"waiting", "unfinished"} & found["counts"].keys():
        summary += ". Nothing is running; carry on with --resume"
    print(f"\n{summary}.")
    for warning in found["warnings"]:
        print(f"Warning: {warning}")
