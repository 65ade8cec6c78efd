"""This machine's cores and GPUs."""

import math
import os
import platform
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path


def local_cpus() -> int:
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # A container's quota, if it has one.
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_text().split())
        cpus = min(cpus, math.ceil(quota / period))
    return cpus


def _ask_driver() -> subprocess.CompletedProcess[str] | None:
    if not (program := shutil.which("nvidia-smi")):
        return None
    asked = [program, "--query-gpu=name", "--format=csv,noheader"]
    return subprocess.run(asked, capture_output=True, text=True, check=False)


def driver_fault() -> str | None:
    """Return what nvidia-smi says if this machine has GPUs, and they are broken."""
    # 6 and 9 are "no devices" and "no driver loaded", as on a login node or a laptop.
    if (answer := _ask_driver()) is None or answer.returncode in (0, 6, 9):
        return None
    return " ".join((answer.stdout + answer.stderr).split()) or f"status {answer.returncode}"


def local_gpus() -> list[str]:
    """Return the names of the GPUs that this process may use, without starting CUDA."""
    answer = _ask_driver()
    names = answer.stdout.splitlines() if answer and answer.returncode == 0 else []
    if (visible := os.environ.get("CUDA_VISIBLE_DEVICES")) is None:
        return names
    return names[: sum(item.strip() not in ("", "-1") for item in visible.split(","))]


def has_gpus() -> bool:
    """Say whether there is a real GPU here; a container may have one and lack nvidia-smi."""
    return Path("/dev/nvidiactl").exists() or bool(local_gpus())


def processor() -> str:
    with suppress(OSError, StopIteration), Path("/proc/cpuinfo").open() as lines:
        return next(line for line in lines if line.startswith("model name")).split(":")[1].strip()
    return platform.processor() or platform.machine()
