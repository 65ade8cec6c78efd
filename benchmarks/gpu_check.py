"""Checks algoray on a machine's CUDA cards: parity, speed, memory, kill and resume.

One card needs no Ray. Several are all used at once, in the layout that `algoray run` gives them.

Each part adds its figures to one JSON file, beside which the table for the docs is written.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from algoray.runner.facts import OFFICIAL_GPUS
from algoray.runner.system.machine import local_gpus
from algoray.trials.outcome import versions
from algoray.workloads.registry import all_facts, find_facts

ROOT = Path(__file__).resolve().parents[1]
FRAMEWORKS = ("jax", "pytorch")
WORKLOADS = [facts.name for facts in all_facts() if facts.kind == "scored"]
PARTS = [
    *(f"parity-{framework}" for framework in FRAMEWORKS),
    *(f"{workload}-{framework}" for workload in WORKLOADS for framework in FRAMEWORKS),
    "resume",
]
LIMIT_S = 580


class Failed(Exception):
    pass


class Check:
    def __init__(self, tiny: bool, cards: int) -> None:
        self._tiny, self._cards = tiny, cards
        self._common = ["--synthetic", "--device", "cpu" if tiny else "gpu"]
        self._common += ["--size", "tiny"] * tiny
        self._deadline = time.monotonic() + LIMIT_S

    def _on_all_cards(self, framework: str, rows: int) -> list[str]:
        """Return the flags that give each card so many rows of a batch."""
        if self._cards == 1:
            where = ["--in-process"]
        elif framework == "jax":
            where = ["--workers", "1", "--devices-per-worker", str(self._cards)]
        else:
            where = ["--workers", str(self._cards)]
        return [*self._common, *where, "--batch-size", str(rows * self._cards)]

    def _python(self, *arguments: str, **variables: str) -> str:
        try:
            done = subprocess.run(
                [sys.executable, "-m", *arguments],
                cwd=ROOT,
                env={**os.environ, **variables},
                capture_output=True,
                text=True,
                timeout=self._deadline - time.monotonic(),
            )
        except subprocess.TimeoutExpired:
            raise Failed(f"not finished after {LIMIT_S} s") from None
        if done.returncode:
            raise Failed((done.stdout + done.stderr)[-3000:])
        return done.stdout

    def parity(self, framework: str) -> dict[str, Any]:
        chosen = f"official_model and {framework}{' and mnist' if self._tiny else ''}"
        # The figures are float32; and JAX must fail rather than fall back on the CPU.
        exact = {"NVIDIA_TF32_OVERRIDE": "0", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
        exact["JAX_PLATFORMS"] = "cpu" if self._tiny or framework != "jax" else "cuda,cpu"
        if framework == "pytorch" and not self._tiny:
            self._python("timeit", "-n1", "-r1", "import torch; torch.zeros(1, device='cuda')")
        selection = "tests/workloads", "-m", "not release", "-k", chosen
        return {"summary": self._python("pytest", "-q", *selection, **exact).splitlines()[-1]}

    def steps(self, workload: str, framework: str) -> dict[str, Any]:
        """Time steps in which each card has an official GPU's share of the batch."""
        facts, figures = find_facts(workload, "tiny" if self._tiny else "full"), {}
        flags = ["--steps", "3" if self._tiny else "30", "--warm-up", "3", "--seconds", "20"]
        flags += self._on_all_cards(framework, facts.batch_size // OFFICIAL_GPUS)
        for precision in ("tf32", "float32"):
            asked = workload, "--framework", framework, "--precision", precision, "--json"
            printed = self._python("algoray", "bench", "step", *asked, *flags)
            (figures[precision],) = json.loads(printed)["steps"]
        return figures

    def resume(self) -> dict[str, Any]:
        figures = {}
        for framework in FRAMEWORKS:
            with tempfile.TemporaryDirectory() as out:
                run = ["algoray", "run", "digits", "--framework", framework]
                run += self._on_all_cards(framework, 64)
                run += [
                    "--seed",
                    "0",
                    "--max-steps",
                    "300",
                    "--no-stop-at-target",
                    "--eval-period",
                    "1e-6",
                ]
                unbroken = json.loads(self._python(*run, "--json", "--out", f"{out}/unbroken"))
                self._kill_halfway([*run, "--out", f"{out}/killed"], Path(out, "killed"))
                resumed = json.loads(
                    self._python(*run, "--json", "--resume", "--out", f"{out}/killed")
                )
            losses = [result["metrics"]["validation/loss"] for result in (unbroken, resumed)]
            same = resumed["weights_digest"] == unbroken["weights_digest"]
            # A GPU need not add in the same order twice, so only the loss has to agree.
            if resumed["preemption_count"] != 1 or abs(losses[0] - losses[1]) > 1e-5:
                raise Failed(f"{framework}: the resumed run does not match: {resumed}")
            figures[framework] = {"same_weights": same, "losses": losses}
        return figures

    def _kill_halfway(self, arguments: list[str], out: Path) -> None:
        quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen([sys.executable, "-m", *arguments], cwd=ROOT, **quiet) as running:
            while running.poll() is None and time.monotonic() < self._deadline:
                if any(out.glob("*/*/*/*/checkpoint_1??")):
                    break
                time.sleep(0.002)
            running.kill()

    def run(self, part: str) -> dict[str, Any]:
        name, _, framework = part.partition("-")
        try:
            if name == "resume":
                return self.resume()
            return self.parity(framework) if name == "parity" else self.steps(name, framework)
        except Failed as failure:
            return {"failed": str(failure)}


def table(found: dict[str, Any]) -> str:
    parts = found["parts"]
    lines = [
        f"On {found['device']}, with a quarter of the official batch on each:\n",
        "| workload | framework | TF32, ms | float32, ms | peak GB | PyTorch / JAX |",
        "| --- | --- | --- | --- | --- | --- |",
    ]
    for workload in WORKLOADS:
        timed = {f: parts[p] for f in FRAMEWORKS if "tf32" in parts.get(p := f"{workload}-{f}", {})}
        times = [figures["tf32"]["step_s"] for figures in timed.values()]
        for framework, figures in timed.items():
            cells = [f"{1e3 * figures[precision]['step_s']:.1f}" for precision in figures]
            peak = figures["tf32"]["peak_device_bytes"]
            cells.append(f"{peak / 1e9:.1f}" if peak else "-")
            cells.append(
                f"{times[1] / times[0]:.2f}" if len(times) == 2 and framework != "jax" else ""
            )
            lines.append(f"| `{workload}` | {framework} | {' | '.join(cells)} |")
    lines.append("")
    for part, figures in parts.items():
        if "tf32" not in figures:
            lines.append(f"- {part}: {'FAILED' if 'failed' in figures else 'passed'}")
    return "\n".join(lines) + "\n"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"default: all of {', '.join(PARTS)}")
    parser.add_argument("--out", type=Path, default=Path("results/gpu-check.json"))
    parser.add_argument("--tiny", action="store_true", help="on the CPU, at the tiny size")
    parser.add_argument("--cards", type=int, help="default: all, or one with --tiny")
    options = parser.parse_args()
    if not all(any(name in part for part in PARTS) for name in options.parts):
        parser.error(f"choose parts from {', '.join(PARTS)}")
    if not (gpus := ["a CPU, at the tiny size"] if options.tiny else local_gpus()):
        parser.error("nvidia-smi finds no GPU here; --tiny tries the check itself on the CPU")
    cards = options.cards or len(gpus)
    device = f"{cards} x {gpus[0]}" if cards > 1 else gpus[0]
    found = {"device": device, "versions": versions("jax") | versions("pytorch"), "parts": {}}
    if (
        options.out.exists()
        and (earlier := json.loads(options.out.read_text()))["device"] == device
    ):
        found["parts"] = earlier["parts"]
    options.out.parent.mkdir(parents=True, exist_ok=True)
    chosen = [part for part in PARTS if any(name in part for name in options.parts or [""])]
    for part in chosen:
        figures = found["parts"][part] = Check(options.tiny, cards).run(part)
        print(f"{part}: {figures.get('failed', 'done')}", file=sys.stderr)
        options.out.write_text(json.dumps(found, indent=2))
        options.out.with_suffix(".md").write_text(table(found))
    print(table(found))
    sys.exit(any("failed" in found["parts"][part] for part in chosen))


if __name__ == "__main__":
    main()
