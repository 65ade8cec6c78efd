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


def local_gpus() -> list[str]:
    """Return the names of the GPUs that this process may use, without starting CUDA."""
    if not (program := shutil.which("nvidia-smi")):
        return []
    asked = [program, "--query-gpu=name", "--format=csv,noheader"]
    answer = subprocess.run(asked, capture_output=True, text=True, check=False)
    names = answer.stdout.splitlines() if answer.returncode == 0 else []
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
