"""The benchmarks run; how fast is for them to say."""

import json
import subprocess
import sys

import pytest

from tests.shared_files import ROOT


def benchmark(name, flags):
    command = [sys.executable, ROOT / f"benchmarks/{name}.py", *flags.split()]
    return json.loads(subprocess.check_output(command))


@pytest.mark.release
def test_gpu_check_runs_on_a_cpu_at_the_tiny_size(tmp_path):
    parts = f"criteo1tb resume --tiny --out {tmp_path}/check.json"
    subprocess.run(
        ["make", "gpu-check", f"ARGS={parts}", f"PYTHON={sys.executable}"], cwd=ROOT, check=True
    )
    found = json.loads((tmp_path / "check.json").read_text())["parts"]
    assert all(figures["same_weights"] for figures in found["resume"].values())
    assert (tmp_path / "check.md").read_text().count("| `criteo1tb` |") == 2


@pytest.mark.release
def test_overhead_compares_both_frameworks_on_one_worker_and_two():
    figures = benchmark("overhead", "--steps 60 --rounds 1 --json")
    names = ("jax_ratio", "pytorch_ratio", "jax_two_workers_ratio", "pytorch_two_workers_ratio")
    assert all(figures[name] > 0 for name in names)


@pytest.mark.release
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    "flags",
    [
        "--framework pytorch --faults 8 --seed 0",
        "--framework jax --faults 6 --seed 1 --bucket s3",
        "--framework pytorch --faults 32 --seed 2 --in-process",
        "--framework jax --faults 32 --seed 3 --in-process",
        "--framework pytorch --faults 22 --seed 4 --in-process --bucket s3",
        "--framework pytorch --faults 12 --seed 5 --in-process --bucket gs",
    ],
)
def test_a_hundred_faults_lose_no_trial_and_no_row(flags):
    figures = benchmark("chaos", flags)
    print(figures)
    assert (figures["trials_lost"], figures["rows_lost_or_doubled"]) == (0, 0)
    assert figures["preemptions"] > 0
