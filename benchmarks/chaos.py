"""Does to a sweep what machines, schedulers and users do, and checks that nothing was lost.

The faults come at seeded random moments. The sweep's trials must end with the weights and the rows
of an undisturbed one. A trial that is deleted must have the first of those rows.
"""

import argparse
import collections
import contextlib
import csv
import json
import math
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
from chaos_state import stateful_code
from local_gcs import LocalGcs
from local_s3 import LocalS3

from algoray.algorithms.starter import write_starter
from algoray.runner.system import storage

# Steps are slow while the file exists, so that the sweep outlasts the faults. Each
# step also touches it.
SLOWING = """
import contextlib, os, time
_draw = data_selection

def data_selection(*arguments):
    with contextlib.suppress(FileNotFoundError):
        os.utime(os.environ["CHAOS_SLOW"])
        time.sleep(0.1)
    return _draw(*arguments)
"""
# An edit that would show in the weights, if it ever ran.
EDIT = (
    "\n_drawn = data_selection\ndata_selection = lambda *given: _drawn(*given) and _drawn(*given)\n"
)
# Each fault, and how often it comes compared with the others. Ray's processes go by a word in
# their command line.
RAY_FAULTS = {"RayTrainWorker": 6, "TrainController": 1, "MemoryMailbox": 1, "raylet/raylet": 1}
SIGNALS = {f"{name} to all": signal.Signals[name] for name in ("SIGTERM", "SIGUSR1", "SIGUSR2")}
FAULTS = {"driver": 2, **dict.fromkeys(SIGNALS, 1), "deleted trial": 1, "code edit": 1}
# The content of the submission's data file, before and after an edit.
SIZES = "1e-4", "1e-3"
SERVERS = {"s3": LocalS3, "gs": LocalGcs}
TRIALS = [f"study_{study}/digits_%s/trial_{trial}" for study in (0, 1) for trial in (1, 2)]
Row = dict[str, str]


def read_rows(trial: str) -> list[Row]:
    with storage.opened(trial) as store:
        return list(csv.DictReader((store.read("measurements.csv") or b"").decode().splitlines()))


def read_result(trial: str) -> dict[str, Any]:
    with storage.opened(trial) as store:
        return json.loads(store.read("result.json") or b"{}")


def count_differences(wanted: list[Row], found: list[Row]) -> int:
    """Return how many rows are missing, changed or there twice."""

    def counted(rows: list[Row]) -> collections.Counter[tuple[str, ...]]:
        kept = ("global_step", "loss", "validation/loss")
        return collections.Counter(tuple(row.get(name, "") for name in kept) for row in rows)

    return (counted(wanted) - counted(found)).total() + (counted(found) - counted(wanted)).total()


class Sweep:
    def __init__(self, folder: Path, out: str, options: Any, log: Any) -> None:
        self._folder, self._options, self._log = folder, options, log
        self._out, self._file = out, folder / "mine/submission.py"
        self._code = self._file.read_text()
        self.trials = [
            storage.join(out, "mine", *(t % options.framework).split("/")) for t in TRIALS
        ]
        self.driver: subprocess.Popen[bytes] | None = None
        # The number and the rows of each trial that was deleted, which earlier faults have met.
        self.deleted: list[tuple[int, list[Row]]] = []

    def start(self) -> subprocess.Popen[bytes]:
        options = self._options
        flags = (
            f"sweep digits --ruleset external --studies 2 --trials 2 --max-steps {options.steps} "
            "--eval-every-steps 7 --checkpoint-every 0.5 --budget 9999 --no-stop-at-target "
            f"--max-restarts 99 --device cpu --seed {options.seed} --resume --submission mine"
        ).split()
        flags += ["--in-process"] * options.in_process + ["--stored-code"] * self._edited()
        command = [sys.executable, "-m", "algoray", *flags, "--out", self._out]
        self.driver = subprocess.Popen(
            command, cwd=self._folder, stdout=self._log, stderr=self._log
        )
        return self.driver

    def write(self, edited: bool) -> None:
        self._file.write_text(self._code + EDIT if edited else self._code)
        self._file.with_name("size.txt").write_text(SIZES[edited])

    def _edited(self) -> bool:
        return self._file.read_text() != self._code

    def _having(self, name: str) -> list[str]:
        def has(trial: str) -> bool:
            with storage.opened(trial) as store:
                return name in store.names()

        return list(filter(has, self.trials))

    def strike(self, fault: str, rng: random.Random, server: LocalS3 | LocalGcs | None) -> bool:
        """Bring the fault about, and say whether there was something to strike."""
        assert self.driver
        top = psutil.Process(self.driver.pid)
        family = [top, *top.children(recursive=True)]
        if fault == "storage outage":
            assert server
            server.__exit__()
            time.sleep(rng.uniform(3, 20))
            server.__enter__()
        elif fault == "code edit":
            if not self._having("config.json"):
                return False
            self.write(edited=True)
        elif fault in (*SIGNALS, "deleted trial"):
            if fault == "deleted trial" and not self._having("config.json"):
                return False
            for process in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(SIGNALS.get(fault, signal.SIGTERM))
            self.driver.wait()
            if fault == "deleted trial":
                self.write(edited=False)  # The trial may hold the only stored copy.
                trial = rng.choice(self._having("config.json"))
                self.deleted.append((self.trials.index(trial), read_rows(trial)))
                with storage.opened(trial) as store:
                    store.remove("")
        elif (
            victims := [top]
            if fault == "driver"
            else [p for p in family if fault in " ".join(p.cmdline()[:1])]
        ):
            rng.choice(victims).kill()
        else:
            return False
        return True


def disturb(
    sweep: Sweep, options: Any, server: LocalS3 | LocalGcs | None
) -> collections.Counter[str]:
    rng, struck = random.Random(options.seed), collections.Counter[str]()
    weights = (
        FAULTS
        | ({} if options.in_process else RAY_FAULTS)
        | ({"storage outage": 2} if server else {})
    )
    if options.lost_state:
        weights = {"RayTrainWorker": 1}  # After any other fault, the next command would refuse.
    # Each kind comes once before any comes again.
    each_once = rng.sample(list(weights), len(weights))
    driver = sweep.start()
    while struck.total() < options.faults:
        (fault,) = rng.choices(list(weights), list(weights.values()))
        fault = each_once.pop() if each_once else fault
        # Starting up takes most of the time, and is the less interesting part to disturb.
        in_training, delay_s, since = rng.random() < 0.7, rng.uniform(0, options.gap), time.time()
        due = math.inf
        while True:
            if driver.poll() == 0:
                sys.exit("The sweep ended before the faults did. Raise --steps.")
            driver = driver if driver.poll() is None else sweep.start()
            if not in_training or Path(os.environ["CHAOS_SLOW"]).stat().st_mtime > since + 0.5:
                due = min(due, time.monotonic() + delay_s)
            with contextlib.suppress(psutil.Error):
                if time.monotonic() > due and sweep.strike(fault, rng, server):
                    break
            time.sleep(0.1)
        struck[fault] += 1
        print(f"fault {struck.total()}: {fault}", file=sys.stderr)
    return struck


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", "--kills", type=int, default=20)
    parser.add_argument("--gap", type=float, default=3.0, help="most seconds before a fault")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--framework", choices=["jax", "pytorch"], default="pytorch")
    parser.add_argument(
        "--bucket", choices=SERVERS, help="results on minio, or on Google's emulator"
    )
    parser.add_argument("--in-process", action="store_true", help="without Ray, and its faults")
    parser.add_argument("--lost-state", action="store_true", help="which restarts from step 0")
    parser.add_argument("--log", default="/dev/null", help="a file for what the sweep prints")
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        folder, log = (
            Path(stack.enter_context(tempfile.TemporaryDirectory())),
            stack.enter_context(Path(options.log).open("w")),
        )
        server = options.bucket and stack.enter_context(SERVERS[options.bucket](folder / ".bucket"))
        os.environ |= {
            "CHAOS_SLOW": str(slow := folder / ".slow"),
            **(server.variables if server else {}),
        }
        (project := folder / "project").mkdir()
        file, _ = write_starter(project / "mine", options.framework)
        stateful = stateful_code(options.framework, options.lost_state)
        file.write_text(file.read_text() + SLOWING + stateful)
        alone = argparse.Namespace(**vars(options) | {"in_process": True})
        calm = Sweep(project, str(folder / "calm"), alone, log)
        chaos = Sweep(project, server.uri if server else str(folder / "chaos"), options, log)
        calm.write(edited=False)
        if calm.start().wait():
            sys.exit("The undisturbed sweep failed.")
        slow.touch()
        start = time.monotonic()
        stack.callback(lambda: chaos.driver and chaos.driver.kill())
        struck = disturb(chaos, options, server)
        slow.unlink()
        # The command that the last fault met may still fail; the next one must not.
        if chaos.driver and chaos.driver.wait() and chaos.start().wait():
            sys.exit("The sweep keeps failing.")
        wanted, found = ([read_rows(trial) for trial in sweep.trials] for sweep in (calm, chaos))
        results = [
            (read_result(a), read_result(b)) for a, b in zip(calm.trials, chaos.trials, strict=True)
        ]
    rows = list(zip(wanted, found, strict=True))
    rows += [(wanted[number][: len(so_far)], so_far) for number, so_far in chaos.deleted]
    preemptions = [result.get("preemption_count", 0) for _, result in results]
    preemptions += [
        max((int(row["preemption_count"] or 0) for row in so_far), default=0)
        for _, so_far in chaos.deleted
    ]
    figures = {
        "faults": dict(struck),
        "trials": len(results),
        "trials_lost": sum(a["weights_digest"] != b.get("weights_digest") for a, b in results),
        "rows": sum(len(expected) for expected, _ in rows),
        "rows_lost_or_doubled": sum(count_differences(*pair) for pair in rows),
        "preemptions": sum(preemptions),
        "seconds": round(time.monotonic() - start),
    }
    print(json.dumps(figures, indent=2))
    sys.exit(bool(figures["trials_lost"] or figures["rows_lost_or_doubled"]))


if __name__ == "__main__":
    main()
