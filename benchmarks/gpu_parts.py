"""The parts of `gpu_check.py`, each of which runs algoray in processes of its own."""

import contextlib
import csv
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from algoray.runner.facts import OFFICIAL_GPUS
from algoray.runner.system.machine import local_cpus
from algoray.workloads.registry import find_facts

ROOT = Path(__file__).resolve().parents[1]
FRAMEWORKS = ("jax", "pytorch")
# Its state is the largest, so it alone is also checkpointed at the full size.
_CHECKPOINTED = "criteo1tb"
_NEEDS_LOADERS = ("fastmri", "imagenet_resnet", "imagenet_vit")
_MOST_LOADERS = 8


class FailedError(Exception):
    """A part has gone wrong; the text is for a bug report."""


@dataclass(frozen=True)
class Parts:
    """Each part returns its figures, or raises `FailedError`, or `TimeoutError` at the deadline."""

    tiny: bool
    cards: int
    deadline: float
    scratch: Path

    def run(self, part: str) -> dict[str, Any]:
        name, _, framework = part.partition("-")
        if name in ("resume", "calibration", "parity", "ddp"):
            figures: dict[str, Any] = getattr(self, name)(framework)
            return figures
        return self.workload(name, framework)

    @property
    def _device(self) -> str:
        return "cpu" if self.tiny else "gpu"

    def _flags(self, framework: str) -> list[str]:
        if framework == "jax":
            layout = ["--workers", "1", "--devices-per-worker", str(self.cards)]
        else:
            layout = ["--workers", str(self.cards)]
        flags = ["--framework", framework, "--synthetic", "--device", self._device, *layout]
        if self.cards == 1:
            flags.append("--in-process")
        return [*flags, "--size", "tiny"] if self.tiny else flags

    def _trial(self, workload: str, framework: str, rows_a_card: int, flags: str) -> list[str]:
        """Return the arguments of a trial that only its steps can end, on an unscaled clock."""
        flags += f" --batch-size {rows_a_card * self.cards} --seed 0 --json"
        flags += " --time-scale off --budget 3600 --no-stop-at-target"
        return ["algoray", "run", workload, *self._flags(framework), *flags.split()]

    @contextlib.contextmanager
    def _started(
        self, arguments: list[str], out: IO[str], errors: IO[str], **variables: str
    ) -> Iterator[subprocess.Popen[bytes]]:
        """Run a module, and afterwards end whatever is left of it, so that the card is free."""
        process = subprocess.Popen(
            [sys.executable, "-m", *arguments],
            cwd=ROOT,
            env={**os.environ, "TMPDIR": str(self.scratch), **variables},
            stdout=out,
            stderr=errors,
            start_new_session=True,
        )
        try:
            yield process
        finally:
            if self.cards > 1 and process.poll() is None:
                process.terminate()  # So that the command ends its Ray.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(5)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()

    def _python(self, arguments: list[str], **variables: str) -> str:
        with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as errors:
            with self._started(arguments, out, errors, **variables) as process:
                try:
                    status = process.wait(self.deadline - time.monotonic())
                except subprocess.TimeoutExpired:
                    raise TimeoutError from None
            out.seek(0)
            errors.seek(0)
            if status:
                printed = (errors.read() + out.read())[-3000:]
                raise FailedError(f"{printed}\nIt ended with status {status}.")
            return out.read()

    def workload(self, name: str, framework: str) -> dict[str, Any]:
        """Train and evaluate with an official GPU's share of the batch on each card."""
        facts, steps = find_facts(name, "tiny" if self.tiny else "full"), 3 if self.tiny else 10
        loaders = 0
        if name in _NEEDS_LOADERS and not self.tiny:
            # A number, since `auto` would compile the step once more to time it.
            loaders = min(local_cpus() // self.cards - 1, _MOST_LOADERS)
        flags = (
            f"--max-steps {2 * steps} --eval-every-steps {steps} --loader-workers {max(loaders, 0)}"
        )
        flags += f" --keep-checkpoints {int(name == _CHECKPOINTED)}"
        trial = self._trial(name, framework, facts.batch_size // OFFICIAL_GPUS, flags)
        result = json.loads(self._python([*trial, "--out", str(self.scratch / "results")]))
        if result["ended_by"] != "max_steps":
            raise FailedError(f"It was ended by {result['ended_by']} at step {result['steps']}.")
        with Path(result["folder"], "eval_measurements.csv").open() as file:
            _, halfway_s, end_s = (float(row["score"]) for row in csv.DictReader(file))
        notes = [f"{result['data_wait_s']:.1f} s waiting for data"]
        if name == _CHECKPOINTED:
            notes.append(f"{result['logging_time_s']:.1f} s for checkpoints")
        if framework == "pytorch" and facts.kernels.compile_model and not self.tiny:
            notes.append("torch.compile")
        return {
            "step_s": (end_s - halfway_s) / steps,
            "peak_bytes": result["peak_device_bytes"],
            "note": "; ".join(notes),
        }

    def resume(self, framework: str) -> dict[str, Any]:
        """Kill a trial after a checkpoint, resume it, and compare it with an unbroken one."""
        flags = "--max-steps 200 --eval-every-steps 2 --checkpoint-every 600"
        trial = self._trial("digits", framework, 64, flags)
        unbroken = json.loads(self._python([*trial, "--out", str(self.scratch / "unbroken")]))
        trial += ["--out", str(killed := self.scratch / "killed")]
        with tempfile.TemporaryFile("w+") as out, self._started(trial, out, out) as process:
            while process.poll() is None and not any(killed.glob("*/*/*/*/checkpoint_[4-9]?")):
                if time.monotonic() > self.deadline:
                    raise TimeoutError
                time.sleep(0.002)
            process.kill()
        resumed = json.loads(self._python([*trial, "--resume"]))
        losses = [result["metrics"]["validation/loss"] for result in (unbroken, resumed)]
        # A GPU need not add in the same order twice, so only the loss has to agree.
        if resumed["preemption_count"] != 1 or abs(losses[0] - losses[1]) > 1e-5:
            resumes = resumed["preemption_count"]
            raise FailedError(f"After {resumes} resumes the loss is {losses[1]}, not {losses[0]}.")
        same = resumed["weights_digest"] == unbroken["weights_digest"]
        return {"note": "the same weights" if same else "the same loss, but other weights"}

    def ddp(self, _: str) -> dict[str, Any]:
        printed = self._python(["benchmarks.one_rank_ddp", "--device", self._device])
        found = json.loads(printed.splitlines()[-1])
        return {"note": f"one rank over {found['backend']}; {found['graphs']} graphs compiled"}

    def calibration(self, framework: str) -> dict[str, Any]:
        command = ["algoray", "calibrate", "ogbg", *self._flags(framework), "--json"]
        (found,) = json.loads(self._python([*command, "--out", str(self.scratch / "results")]))
        return {
            "step_s": found["step_s"],
            "note": f"a second of ogbg counts as {found['scale']:.3g}",
        }

    def parity(self, framework: str) -> dict[str, Any]:
        """Compare the models with the official ones' figures, which are float32."""
        variables = {"NVIDIA_TF32_OVERRIDE": "0", "JAX_DEFAULT_MATMUL_PRECISION": "highest"}
        # Either framework must fail rather than fall back on the CPU.
        variables["JAX_PLATFORMS"] = "cuda,cpu" if framework == "jax" and not self.tiny else "cpu"
        if framework == "pytorch" and not self.tiny:
            self._python(["timeit", "-n1", "-r1", "import torch; torch.zeros(1, device='cuda')"])
        chosen = f"official_model and {framework}" + (" and mnist" if self.tiny else "")
        tests = ["pytest", "-q", "tests/workloads", "-m", "not release", "-k", chosen]
        return {"note": self._python(tests, **variables).splitlines()[-1].partition(",")[0]}
