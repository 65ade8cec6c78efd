"""What the runner costs off the clock: starting, the first evaluation, and a long run's growth."""

import argparse
import csv
import json
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from subprocess import DEVNULL
from typing import Any

import psutil

ALGORAY = [sys.executable, "-m", "algoray"]


def evaluations(out: str) -> tuple[Path, list[dict[str, str]]]:
    (path,) = Path(out).glob("*/*/*/*/eval_measurements.csv")
    with path.open() as file:
        return path, list(csv.DictReader(file))


def help_s() -> float:
    start = time.perf_counter()
    subprocess.run([*ALGORAY, "--help"], check=True, capture_output=True)
    return time.perf_counter() - start


def first_step(flags: list[str]) -> tuple[float, float]:
    """Return the seconds from the command to the end of its first step, and of the evaluation."""
    with tempfile.TemporaryDirectory() as out:
        start = time.time()
        command = [*ALGORAY, "run", "mnist", "--max-steps=1", "--out", out, *flags]
        subprocess.run(command, check=True, capture_output=True)
        path, (row,) = evaluations(out)
        eval_s = float(row["accumulated_eval_time"])
        return path.stat().st_mtime - eval_s - start, eval_s


def long_run(flags: list[str], steps: int, period_s: float) -> dict[str, float]:
    """Compare the second tenth of a run with the last."""
    with tempfile.TemporaryDirectory() as out:
        command = [*ALGORAY, "run", "mnist", "--in-process", "--out", out, *flags]
        command += f"--max-steps {steps} --eval-period {period_s} --budget 9999".split()
        resident = []
        with subprocess.Popen(
            [*command, "--no-stop-at-target"], stdout=DEVNULL, stderr=DEVNULL
        ) as running:
            process = psutil.Process(running.pid)
            while running.poll() is None:
                if any(Path(out).glob("*/*/*/*/eval_measurements.csv")):
                    resident.append(process.memory_info().rss / 1e6)
                time.sleep(0.2)
        logged = [float(row["accumulated_logging_time"]) for row in evaluations(out)[1]]
    row_ms = [1e3 * (later - earlier) for earlier, later in pairwise(logged)]
    figures: dict[str, float] = {"evaluations": len(logged)}
    for name, series in {"resident_mb": resident, "row_and_checkpoint_ms": row_ms}.items():
        tenth = max(len(series) // 10, 1)
        figures[f"{name}_early"] = statistics.median(series[tenth : 2 * tenth])
        figures[f"{name}_late"] = statistics.median(series[-tenth:])
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", help="with mnist prepared")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=100_000, help="of the long run; 0 for none")
    parser.add_argument("--eval-period", type=float, default=0.03, help="of the long run")
    options = parser.parse_args()
    figures: dict[str, Any] = {"help_s": statistics.median(help_s() for _ in range(options.rounds))}
    for framework in ("jax", "pytorch"):
        flags = ["--framework", framework, "--device", "cpu", "--seed", "0"]
        flags += ["--data-dir", options.data_dir] if options.data_dir else []
        mine = figures[framework] = {}
        for name, more in {"in_process": ["--in-process"], "new_ray": []}.items():
            starts, evals = zip(
                *(first_step(flags + more) for _ in range(options.rounds)), strict=True
            )
            mine[f"first_step_{name}_s"] = statistics.median(starts)
            mine["first_evaluation_s"] = statistics.median(evals)
        if options.steps:
            mine["long_run"] = long_run(flags, options.steps, options.eval_period)
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
