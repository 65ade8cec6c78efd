"""Checks algoray on a CUDA card, in at most nine minutes and with the most telling parts first.

The results are written after each part, and a second run carries on with those that are left. One
card needs no Ray.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from algoray.runner.system.files import write_atomically
from algoray.runner.system.machine import local_gpus
from algoray.trials.outcome import versions
from benchmarks.gpu_parts import FRAMEWORKS, FailedError, Parts


def _in_both(*names: str) -> list[str]:
    return [f"{name}-{framework}" for name in names for framework in FRAMEWORKS]


# First what every trial rests on, then whether the numbers are right, and then the workloads: those
# with code of their own for GPUs before those that take longest to compile.
PARTS = [
    *_in_both("resume"),
    "ddp-pytorch",
    *_in_both("ogbg"),
    "calibration-jax",
    *_in_both("parity", "criteo1tb", "librispeech_deepspeech", "wmt", "finewebedu_lm"),
    *_in_both("librispeech_conformer", "fastmri", "imagenet_vit", "imagenet_resnet"),
]
# For this program's own start, and for ending a part that has run out of time.
_SPARE_S = 15.0
# No part is started with less of the run left than this.
_LEAST_SHARE = 0.05
# A part that hangs must leave time for others, unless it is the first of a later run.
_MOST_SHARE = 0.45


def still_to_run(outcomes: dict[str, Any]) -> list[str]:
    """Return the parts that have not passed, with those that have had their turn last."""
    states = {part: outcomes.get(part, {}).get("state") for part in PARTS}
    return [
        part for state in (None, "out of time", "FAILED") for part in PARTS if states[part] == state
    ]


def run_part(part: str, options: Any, limit_s: float, *, last_chance: bool) -> dict[str, Any]:
    began = time.monotonic()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        try:
            parts = Parts(options.tiny, options.cards, began + limit_s, Path(scratch))
            outcome = {"state": "passed", **parts.run(part)}
        except FailedError as error:
            outcome = {"state": "FAILED", "error": str(error)}
        except TimeoutError:
            outcome = {"state": "out of time"}
            if last_chance:
                outcome = {"state": "FAILED", "error": f"Not finished after {limit_s:.0f} s."}
    return {**outcome, "seconds": time.monotonic() - began}


def report(found: dict[str, Any]) -> str:
    """Return the results as Markdown, for a bug report."""
    outcomes = found["parts"]
    lines = [
        f"`make gpu-check` on {found['device']}",
        "",
        ", ".join(f"{name} {version}" for name, version in found["versions"].items()),
        "",
        "| part | result | s | ms a step | peak GB | note |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for part in PARTS:
        outcome = outcomes.get(part, {})
        cells = [
            part,
            outcome.get("state", "not run"),
            f"{outcome['seconds']:.0f}" if outcome else "",
            f"{1e3 * outcome['step_s']:.1f}" if "step_s" in outcome else "",
            f"{outcome['peak_bytes'] / 1e9:.1f}" if outcome.get("peak_bytes") else "",
            outcome.get("note", ""),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    for part, outcome in outcomes.items():
        if "error" in outcome:
            lines += ["", f"{part}:", "", "````", *outcome["error"].splitlines()[-25:], "````"]
    return "\n".join(lines) + "\n"


def describe_machine(options: Any) -> dict[str, Any]:
    found = versions("jax") | versions("pytorch")
    if options.tiny:
        return {"device": f"{options.cards} x a CPU, at the tiny size", "versions": found}
    asked = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    found["driver"] = subprocess.check_output(asked, text=True).split()[0]
    return {"device": f"{options.cards} x {local_gpus()[0]}", "versions": found}


def parse() -> Any:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"words from {', '.join(PARTS)}; run them again")
    parser.add_argument("--out", type=Path, default=Path("results/gpu-check.json"))
    parser.add_argument("--tiny", action="store_true", help="on the CPU, at the tiny size")
    parser.add_argument("--cards", type=int, default=1, help="several need Ray")
    parser.add_argument("--minutes", type=float, default=9)
    options = parser.parse_args()
    if not all(any(word in part for part in PARTS) for word in options.parts):
        parser.error(f"choose parts from {', '.join(PARTS)}")
    if options.minutes < 0.5 or options.cards < 1:
        parser.error("it needs at least half a minute and one card")
    if not options.tiny and (present := len(local_gpus())) < options.cards:
        parser.error(f"nvidia-smi finds {present} GPUs here; --tiny tries the check on the CPU")
    return options


def main() -> None:
    began, options = time.monotonic(), parse()
    found = describe_machine(options)
    earlier = json.loads(options.out.read_text()) if options.out.exists() else {}
    outcomes = found["parts"] = earlier["parts"] if found.items() <= earlier.items() else {}
    named = [part for part in PARTS if any(word in part for word in options.parts)]
    chosen, whole_s = named or still_to_run(outcomes), 60 * options.minutes - _SPARE_S
    options.out.parent.mkdir(parents=True, exist_ok=True)
    for part in chosen:
        left_s = began + whole_s - time.monotonic()
        if left_s < _LEAST_SHARE * whole_s:
            break
        has_whole_run = part == chosen[0] and (part in outcomes or len(chosen) == 1)
        limit_s = left_s if has_whole_run else min(left_s, _MOST_SHARE * whole_s)
        outcome = run_part(part, options, limit_s, last_chance=has_whole_run)
        print(f"{part}: {outcome['state']}", file=sys.stderr)
        # Being cut off by the run's end says nothing of a part, nor does it undo what is known.
        if outcome["state"] != "out of time" or (limit_s < left_s and part not in outcomes):
            outcomes[part] = outcome
        write_atomically(options.out, json.dumps(found, indent=2))
        write_atomically(options.out.with_suffix(".md"), report(found))
    print(report(found))
    states = [outcomes.get(part, {}).get("state") for part in named or PARTS]
    if left := len(states) - states.count("passed") - states.count("FAILED"):
        print(f"Parts still to run: {left}. Run the same command again to carry on.")
    sys.exit("FAILED" in states)


if __name__ == "__main__":
    main()
