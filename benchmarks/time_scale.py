"""Whether the baseline gets the official number of steps after its calibration has gone stale.

It is calibrated beside two busy processes and then runs alone, and the reverse. All share one
core, so the slow machine is real. The exit status is 1 if either is off by more than 15%.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack

from algoray.workloads.registry import find_facts

TOLERANCE = 0.15


def algoray(arguments, rivals):
    with ExitStack() as stack:
        for _ in range(rivals):
            busy = subprocess.Popen([sys.executable, "-c", "while True: pass"])
            stack.enter_context(busy)
            stack.callback(busy.kill)
        command = [sys.executable, "-m", "algoray", *arguments, "--json"]
        return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))


def calibrate_then_run(options, rivals_before, rivals_after):
    facts = find_facts(options.workload)
    with tempfile.TemporaryDirectory() as out:
        shared = [options.workload, "--framework", options.framework, "--out", out]
        shared += ["--in-process", "--device", "cpu"]
        shared += ["--data-dir", options.data_dir] if options.data_dir else []
        (stale,) = algoray(["calibrate", *shared], rivals_before)
        trial = ["--time-scale", "auto", "--no-stop-at-target", "--seed", "0"]
        trial += ["--budget", str(facts.budget_s), "--eval-period", str(facts.budget_s / 10)]
        result = algoray(["run", *shared, *trial], rivals_after)
    return {
        "stale_scale": stale["scale"],
        "scale": result["time_scale"],
        "steps": result["steps"],
        "steps_over_official": result["steps"] / facts.step_hint,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workload", default="digits")
    parser.add_argument("--framework", choices=["jax", "pytorch"], default="pytorch")
    parser.add_argument("--data-dir", help="with the workload's data prepared")
    options = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    found = {
        "calibrated busy, run alone": calibrate_then_run(options, 2, 0),
        "calibrated alone, run busy": calibrate_then_run(options, 0, 2),
    }
    print(json.dumps(found, indent=2))
    return int(any(abs(each["steps_over_official"] - 1) > TOLERANCE for each in found.values()))


if __name__ == "__main__":
    sys.exit(main())
