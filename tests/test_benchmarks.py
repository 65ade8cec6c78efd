"""The benchmarks run; how fast is for them to say."""

import json
import subprocess
import sys
from types import SimpleNamespace

import pytest

from algoray.workloads.registry import all_facts
from benchmarks import gpu_check
from tests.shared_files import ROOT


def benchmark(name, flags):
    command = [sys.executable, ROOT / f"benchmarks/{name}.py", *flags.split()]
    return json.loads(subprocess.check_output(command))


def test_gpu_check_keeps_to_its_time_and_later_runs_carry_on(tmp_path, monkeypatch, capsys):
    clock, ran = SimpleNamespace(now=0.0), []

    def run(parts, part):
        """Take a minute, on a machine where one part hangs and one fails."""
        ran.append(part)
        clock.now = min(parts.deadline, clock.now + (1e9 if part == "ddp-pytorch" else 60))
        if clock.now == parts.deadline:
            raise TimeoutError
        if part == "ogbg-jax":
            raise gpu_check.FailedError("CUDA_ERROR_UNKNOWN")
        return {}

    monkeypatch.setattr(gpu_check.Parts, "run", run)
    monkeypatch.setattr(gpu_check, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(sys, "argv", ["", "--tiny", "--out", str(tmp_path / "check.json")])
    for _ in range(5):
        began = clock.now
        with pytest.raises(SystemExit, match="True"):
            gpu_check.main()
        assert clock.now - began < 9 * 60
    page = (tmp_path / "check.md").read_text()
    assert page in capsys.readouterr().out and "CUDA_ERROR_UNKNOWN" in page
    assert page.count("| passed |") == len(gpu_check.PARTS) - 2 and ran.count("resume-jax") == 1
    assert "| ddp-pytorch | FAILED |" in page


def test_gpu_check_covers_every_scored_workload():
    scored = [facts.name for facts in all_facts() if facts.kind == "scored"]
    assert {f"{name}-{f}" for name in scored for f in ("jax", "pytorch")} <= set(gpu_check.PARTS)


@pytest.mark.release
def test_no_criteo_batch_opens_a_shard():
    figures = benchmark("cold_cache", "criteo1tb")
    # A GPU's quarter of a batch has 7.4 MB; opening all 494 GB reads a page for each record batch.
    assert figures["mb_a_batch"] < 2 * 7.4 and figures["opening_mb"] < 400


@pytest.mark.release
def test_a_large_state_is_not_saved_at_each_evaluation():
    figures = benchmark("checkpoint_share", "--gib 1 --seconds 10 --eval-period 1")
    assert figures["checkpoints_kept"] < figures["evaluations"] / 2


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
        "--framework pytorch --faults 2 --seed 6 --lost-state",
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
