"""Whether `--time-scale auto` gives a machine three times slower the same trial.

The slow machine is real: the command shares its one core with two busy processes.
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path


def trial(flags: list[str], rivals: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as out, ExitStack() as stack:
        for _ in range(rivals):
            rival = stack.enter_context(
                subprocess.Popen([sys.executable, "-c", "while True: pass"])
            )
            stack.callback(rival.kill)
        command = [sys.executable, "-m", "algoray", "run", *flags, "--out", out, "--json"]
        result = json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL))
        with (Path(result["folder"]) / "eval_measurements.csv").open() as file:
            evaluations = len(list(csv.DictReader(file)))
    shown = ("time_scale", "raw_submission_time_s", "steps", "time_to_target_s")
    return {name: result[name] for name in shown} | {"evaluations": evaluations}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--framework", choices=["jax", "pytorch"], default="pytorch")
    parser.add_argument("--data-dir", help="with mnist prepared")
    parser.add_argument("--target", default="0.9")
    options = parser.parse_args()
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    flags = (
        f"mnist --framework {options.framework} --in-process --device cpu --seed 0 --eval-period 3"
    )
    flags += f" --time-scale auto --no-stop-at-target --target {options.target}"
    data = ["--data-dir", options.data_dir] if options.data_dir else []
    quick, slow = (trial([*flags.split(), *data], rivals) for rivals in (0, 2))
    ratios = {name: quick[name] and slow[name] and slow[name] / quick[name] for name in quick}
    print(json.dumps({"quick": quick, "slow": slow, "slow_over_quick": ratios}, indent=2))


if __name__ == "__main__":
    main()
