"""Kills a sweep's processes at seeded random moments, and checks that nothing was lost.

The sweep's trials must end with the weights and the rows of an undisturbed one.
"""

import argparse
import collections
import contextlib
import csv
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil

from algoray.algorithms.starter import write_starter

# Steps are slow while the file `slow` exists, so that the sweep outlasts the kills.
SLOWING = """

import pathlib, time
_draw = data_selection

def data_selection(*arguments):
    time.sleep(0.25 * pathlib.Path(__file__).with_name("slow").exists())
    return _draw(*arguments)
"""
# Whom to kill, by a word in its command line, and how often compared with the others.
VICTIMS = {"RayTrainWorker": 6, "_Controller": 1, "raylet/raylet": 1, "driver": 2}


def command(folder: Path, out: str, options: Any) -> list[str]:
    # With so short a period every step is evaluated, so the rows do not depend on speed.
    flags = (
        f"sweep digits --ruleset external --studies 2 --trials 2 --max-steps {options.steps} "
        "--eval-period 1e-6 --budget 9999 --no-stop-at-target --max-restarts 99 --device cpu "
        f"--seed {options.seed} --resume"
    )
    places = ["--submission", str(folder / "mine"), "--out", str(folder / out)]
    return [sys.executable, "-m", "algoray", *flags.split(), *places]


def records(out: Path) -> dict[str, Any]:
    found = {}
    for path in sorted(out.glob("*/*/*/trial_*/result.json")):
        with path.with_name("measurements.csv").open() as file:
            kept = ("global_step", "loss", "validation/loss")
            rows = [tuple(row[name] for name in kept) for row in csv.DictReader(file)]
        found[str(path.parent.relative_to(out))] = json.loads(path.read_text()), rows
    return found


def kill_one(driver: subprocess.Popen[bytes], kind: str, rng: random.Random) -> bool:
    """Kill a process of that kind among the driver's own; say whether there was one."""
    with contextlib.suppress(psutil.Error):
        top = psutil.Process(driver.pid)
        named = [p for p in top.children(recursive=True) if kind in " ".join(p.cmdline()[:1])]
        if victims := [top] if kind == "driver" else named:
            rng.choice(victims).kill()
            return True
    return False


def disturb(folder: Path, options: Any, log: Any) -> collections.Counter[str]:
    rng, kills = random.Random(options.seed), collections.Counter[str]()
    driver = None
    try:
        while kills.total() < options.kills:
            kind = rng.choices(list(VICTIMS), list(VICTIMS.values()))[0]
            due = time.monotonic() + rng.uniform(0, options.gap)
            while time.monotonic() < due or not (driver and kill_one(driver, kind, rng)):
                if driver and driver.poll() == 0:
                    sys.exit("The sweep ended before the kills did. Raise --steps.")
                if driver is None or driver.poll() is not None:
                    driver = subprocess.Popen(
                        command(folder, "chaos", options), stdout=log, stderr=log
                    )
                time.sleep(0.1)
            kills[kind] += 1
            print(f"kill {kills.total()}: {kind}", file=sys.stderr)
        (folder / "mine/slow").unlink()
        while driver and driver.wait():
            kills["(final resumes)"] += 1
            if kills["(final resumes)"] > 3:
                sys.exit("The sweep keeps failing.")
            driver = subprocess.Popen(command(folder, "chaos", options), stdout=log, stderr=log)
    finally:
        if driver:
            driver.terminate()
    return kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--gap", type=float, default=25.0, help="most seconds between two kills")
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--framework", choices=["jax", "pytorch"], default="pytorch")
    parser.add_argument("--log", default="/dev/null", help="a file for what the sweep prints")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, Path(options.log).open("w") as log:
        folder = Path(name)
        file, _ = write_starter(folder / "mine", options.framework)
        file.write_text(file.read_text() + SLOWING)
        subprocess.run(command(folder, "calm", options), stdout=log, stderr=log, check=True)
        (folder / "mine/slow").touch()
        start = time.monotonic()
        kills = disturb(folder, options, log)
        calm, chaos = records(folder / "calm"), records(folder / "chaos")
    intact = [
        t
        for t in calm
        if t in chaos and chaos[t][0]["weights_digest"] == calm[t][0]["weights_digest"]
    ]
    wrong_rows = 0
    for trial, (_, rows) in calm.items():
        wanted, found = map(collections.Counter, (rows, chaos.get(trial, (None, []))[1]))
        wrong_rows += ((wanted - found) + (found - wanted)).total()
    figures = {
        "kills": dict(kills),
        "trials": len(calm),
        "trials_lost": len(calm) - len(intact),
        "rows": sum(len(rows) for _, rows in calm.values()),
        "rows_lost_or_doubled": wrong_rows,
        "preemptions": sum(result["preemption_count"] for result, _ in chaos.values()),
        "seconds": round(time.monotonic() - start),
    }
    print(json.dumps(figures, indent=2))
    sys.exit(bool(figures["trials_lost"] or wrong_rows))


if __name__ == "__main__":
    main()
