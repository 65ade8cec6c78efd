"""What the runner adds to a step: `algoray run` against a bare loop, interleaved in one run."""

import argparse
import csv
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import algoray
from algoray.runner.system.network import free_port, interface_of

IDLE = """
def get_batch_size(workload_name): return 16
def init_optimizer_state(*_): return {}
def data_selection(workload, input_queue, *_): return next(input_queue)
def update_params(optimizer_state, current_param_container, model_state, **_):
    return optimizer_state, current_param_container, model_state
"""


def ours_s(
    framework: Any, workers: int, steps: int, submission: Any = "nadamw", **more: Any
) -> float:
    """Return the time on the clock for each step after the first, which compiles."""
    with tempfile.TemporaryDirectory() as out:
        options = {"max_steps": steps, "stop_at_target": False, "budget": 3600, "eval_period": 3600}
        result = algoray.run(
            "mnist", framework, submission, workers=workers, device="cpu", synthetic=True,
            seed=0, out=out, quiet=True, **options, **more,
        )  # fmt: skip
        with (Path(result.folder) / "eval_measurements.csv").open() as file:
            first, last = csv.DictReader(file)
    return (float(last["score"]) - float(first["score"])) / (steps - 1)


def bare_s(framework: str, workers: int, steps: int) -> float:
    script, port = Path(__file__).with_name("bare_loops.py"), free_port("127.0.0.1")
    ranks = [
        subprocess.Popen(
            [sys.executable, script, framework, *map(str, (steps, rank, workers, port))],
            env={**os.environ, "GLOO_SOCKET_IFNAME": interface_of("127.0.0.1")},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank in range(workers)
    ]
    printed = [rank.communicate()[0] for rank in ranks]
    return float(printed[0].split()[-1])


def compare(framework: str, workers: int, steps: int, rounds: int) -> dict[str, float]:
    pairs = [
        (ours_s(framework, workers, steps), bare_s(framework, workers, steps))
        for _ in range(rounds)
    ]
    name = framework if workers == 1 else f"{framework}_two_workers"
    return {
        f"{name}_ratio": statistics.median(ours / bare for ours, bare in pairs),
        f"{name}_ours_ms": 1e3 * statistics.median(ours for ours, _ in pairs),
        f"{name}_bare_ms": 1e3 * statistics.median(bare for _, bare in pairs),
    }


_ONE_RUN = "import overhead, sys; print(overhead.in_process_s(*sys.argv[1:]))"


def in_process_s(framework: Any, submission: str, steps: str) -> float:
    return ours_s(framework, 1, int(steps), submission, in_process=True)


def against(revision: str, framework: str, steps: int, rounds: int) -> dict[str, float]:
    """Return a step's time over that of another revision; the two take turns in fresh processes."""
    here = Path(__file__).resolve().parent
    figures = {}
    with tempfile.TemporaryDirectory() as theirs:
        archive = subprocess.check_output(["git", "archive", revision], cwd=here.parent)
        subprocess.run(["tar", "-x", "-C", theirs], input=archive, check=True)

        def step_s(root: Path | str, submission: str) -> float:
            command = [sys.executable, "-c", _ONE_RUN, framework, submission, str(steps)]
            variables = {**os.environ, "PYTHONPATH": f"{root}{os.pathsep}{here}"}
            return float(subprocess.check_output(command, cwd=root, env=variables))

        for submission in ("nadamw", "optax.adamw" if framework == "jax" else "torch.optim.AdamW"):
            pairs = [
                (step_s(here.parent, submission), step_s(theirs, submission)) for _ in range(rounds)
            ]
            name = f"{framework}_{submission}"
            figures[f"{name}_ratio"] = statistics.median(now / then for now, then in pairs)
            figures[f"{name}_now_ms"] = 1e3 * statistics.median(now for now, _ in pairs)
            figures[f"{name}_then_ms"] = 1e3 * statistics.median(then for _, then in pairs)
    return figures


def against_bare_loops(options: argparse.Namespace) -> dict[str, float]:
    figures: dict[str, float] = {}
    with algoray.local_ray(), tempfile.TemporaryDirectory() as folder:
        (idle := Path(folder) / "idle.py").write_text(IDLE)
        for framework in options.frameworks:
            for workers in options.workers:
                steps = options.steps if workers == 1 else max(options.steps // 10, 2)
                figures |= compare(framework, workers, steps, options.rounds)
            # A submission that only draws a batch leaves nothing on the clock but us.
            idle_s = (ours_s(framework, 1, 3 * options.steps, idle) for _ in range(options.rounds))
            figures[f"{framework}_runner_us"] = 1e6 * statistics.median(idle_s)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12_000, help="on one worker; a tenth on two")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2], choices=[1, 2])
    parser.add_argument("--frameworks", nargs="+", default=["jax", "pytorch"])
    parser.add_argument("--against", help="a git revision to compare with, not the bare loops")
    parser.add_argument("--json", action="store_true")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    figures: dict[str, float] = {}
    if options.against:
        for framework in options.frameworks:
            figures |= against(options.against, framework, options.steps, options.rounds)
    else:
        figures = against_bare_loops(options)
    table = "\n".join(f"{name:<40}{value:10.3f}" for name, value in figures.items())
    print(json.dumps(figures, indent=2) if options.json else table)


if __name__ == "__main__":
    main()
