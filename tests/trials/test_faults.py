"""Restarts, hangs and signals, without Ray."""

import os
import signal
import socket
import subprocess
import sys
import textwrap
import time

import pytest
import torch  # noqa: F401  Under the limits that these tests set, its import would count as a hang.

import algoray
from algoray.runner.errors import UsageError, WorkerLostError
from algoray.trials.driver import monitor
from tests.launch import Transcript, steps, train
from tests.submitting import KILL, fault, notes, rows, submission

NOTICE = "os.kill(os.getpid(), signal.SIGTERM); time.sleep(0.05)"


def test_only_restarts_without_progress_between_are_counted(tmp_path):
    notices = "".join(fault(NOTICE, step).replace('"fault"', f'"at{step}"') for step in (3, 6))
    path = submission(tmp_path, "idle", notices)
    result = train("digits", "pytorch", tmp_path, submission=path, max_restarts=1, **steps(9))
    assert (result.steps, result.preemption_count) == (9, 2)

    path = submission(tmp_path, "idle", fault(KILL, 2).replace('once("fault")', "True"), "dies.py")
    with pytest.raises(WorkerLostError, match="1 restart without progress"):
        train("digits", "pytorch", tmp_path, submission=path, max_restarts=1, **steps(9))


HANGS = {
    "setting up": 'before("init_optimizer_state")(lambda *_: hang())',
    "evaluating": fault("_['workload'].predict = lambda *_: hang()", 0),
    "compiling": fault("hang()", 1),
    "training": fault("hang()", 5),
}


@pytest.mark.parametrize("phase", HANGS)
def test_a_hang_in_any_phase_ends_the_trial_and_shows_where(phase, tmp_path, monkeypatch):
    monkeypatch.setattr(monitor, "_LEAST_PATIENCE_S", 0)
    monkeypatch.setitem(monitor._PATIENCE, phase, 60 if phase in ("compiling", "training") else 1)
    path = submission(tmp_path, "idle", f"def hang():\n    time.sleep(600)\n{HANGS[phase]}")
    # In a step only the budget is short: a step that has overrun it is not waited for.
    options = {"in_process": True, "quiet": True, "budget": 1, "frozen_after": 2, "max_restarts": 0}
    with pytest.raises(
        WorkerLostError, match=rf"rank 0 .*: {phase} at step \d, in hang \(.*mine.py"
    ):
        algoray.run("digits", "pytorch", path, out=tmp_path, **options)
    assert algoray.Result.read(tmp_path / "mine/study_0/digits_pytorch/trial_1").status == "failed"


@pytest.mark.slow
def test_a_hang_on_one_rank_is_tried_once_more_and_every_rank_is_shown(tmp_path):
    always = fault("time.sleep(600)", 5, on_rank=1).replace('once("fault")', "True")
    path, view = submission(tmp_path, "pytorch", always), Transcript()
    with pytest.raises(WorkerLostError, match=r"(?s)rank 0 .*rank 1 .*mine.py.*hung before"):
        train(
            "digits",
            "pytorch",
            tmp_path,
            2,
            view,
            submission=path,
            budget=1.5,
            eval_period=99,
            frozen_after=2,
            max_restarts=5,
        )
    assert sum("Restarting" in text for text in view.said) == 1


@pytest.mark.parametrize(
    ("number", "where"),
    [
        (signal.SIGINT, "--in-process"),
        pytest.param(signal.SIGHUP, "--in-process", marks=pytest.mark.release),
        pytest.param(signal.SIGTERM, "--device=cpu", marks=pytest.mark.release),
        pytest.param(signal.SIGUSR1, "--device=cpu", marks=pytest.mark.release),
        pytest.param(signal.SIGUSR2, "--device=cpu", marks=pytest.mark.release),
    ],
)
def test_a_signal_to_the_whole_job_gives_a_checkpoint_though_its_reader_is_gone(
    number, where, tmp_path
):
    import psutil

    chatty = 'before("update_params")(lambda **_: (print("a step", flush=True), time.sleep(0.02)))'
    path = submission(tmp_path, "idle", chatty + fault("once('there')", 30))
    flags = (
        f"run digits --framework pytorch --submission {path} --eval-period 999 --budget 999 {where}"
    )
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # The tests themselves may run under nohup, which the command would respect.
    command = ["env", "--default-signal=HUP", sys.executable, "-m", "algoray", *flags.split()]
    with subprocess.Popen(command, cwd=tmp_path, **streams) as job:
        try:
            while not (tmp_path / "there").exists():
                assert job.poll() is None, job.stdout.read()
                time.sleep(0.05)
            job.stdout.close()
            for pid in (
                job.pid,
                *(p.pid for p in psutil.Process(job.pid).children(recursive=True)),
            ):
                os.kill(pid, number)
            assert job.wait(60) == 128 + number
        finally:
            job.kill()
    saved = [int(p.parent.name.split("_")[1]) for p in tmp_path.rglob("checkpoint_*/manifest.json")]
    assert max(saved) > 30


@pytest.mark.slow
def test_a_suspension_waits_for_a_checkpoint_that_is_written_in_the_background(tmp_path):
    slow_background = """
    from algoray.runner.checkpoint.checkpoints import Checkpoints
    _save, _commit = Checkpoints.save, Checkpoints._commit
    Checkpoints.save = lambda self, *more: (setattr(self, "background", True), _save(self, *more))
    Checkpoints._commit = lambda *given: (time.sleep(1), _commit(*given))[1]
    before("update_params")(lambda global_step, **_: note(global_step))
    """
    path = submission(tmp_path, "idle", textwrap.dedent(slow_background) + fault(NOTICE, 3))
    result = train("digits", "pytorch", tmp_path, 2, submission=path, max_restarts=1, **steps(12))
    assert result.preemption_count == 1 and notes(path) == list(range(12))


def test_a_trial_that_moves_and_then_crashes_records_all_its_hardware(tmp_path):
    path = submission(tmp_path, "idle", fault("1 / 0", 3))
    first = train("digits", "pytorch", tmp_path, submission=path, workers=2, **steps(2))
    with pytest.raises(algoray.TrialError, match="ZeroDivisionError"):
        train("digits", "pytorch", tmp_path, submission=path, resume=True, **steps(9))
    result = algoray.Result.read(first.folder)
    assert (result.status, result.batch_size) == ("failed", first.batch_size)
    assert (result.hardware["devices"], result.hardware["earlier_devices"]) == (
        ["cpu"],
        [["cpu"] * 2],
    )


def test_a_broken_driver_is_no_reason_to_train_on_cpus(tmp_path, monkeypatch):
    said = "Failed to initialize NVML: Driver/library version mismatch"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{said}'; exit 18")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    options = {"out": tmp_path, "in_process": True, "quiet": True, "overwrite": True, **steps(1)}
    with pytest.raises(algoray.UsageError, match=r"version mismatch.*--device cpu"):
        algoray.run("digits", "pytorch", **options)
    assert algoray.run("digits", "pytorch", device="cpu", **options).steps == 1


def test_a_folder_name_that_is_not_utf8_holds_a_trial_but_not_for_wandb(tmp_path):
    out = tmp_path / os.fsdecode(b"caf\xe9")
    with pytest.raises(UsageError, match=r"caf.* is not UTF-8.* leave --wandb out"):
        train("digits", "pytorch", out, wandb=True, **steps(3))
    assert not out.exists()
    result = train("digits", "pytorch", out, **steps(3))
    assert result.steps == 3 and len(list(out.glob("*/*/*/*/result.json"))) == 1


@pytest.mark.slow
def test_wandb_without_a_login_says_so_and_shows_the_way(tmp_path):
    flags = "run digits --framework pytorch --in-process --max-steps 1 --wandb"
    env = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    env |= {"NETRC": str(tmp_path / "netrc"), "HOME": str(tmp_path)}
    with socket.socket() as refuses:
        refuses.bind(("127.0.0.1", 0))
        env["WANDB_BASE_URL"] = f"http://127.0.0.1:{refuses.getsockname()[1]}"
        env["WANDB_ERROR_REPORTING"] = "false"
        command = [sys.executable, "-m", "algoray", *flags.split()]
        ended = subprocess.run(
            command, cwd=tmp_path, env=env, input="", capture_output=True, text=True
        )
    assert ended.returncode and "Traceback" not in ended.stderr
    assert "wandb login" in ended.stderr and "WANDB_MODE=offline" in ended.stderr


SLOW_TO_SAVE = """
from algoray.runner.checkpoint.checkpoints import Checkpoints

def save(self, *arguments, own=Checkpoints.save):
    note("saved")
    time.sleep(0.7)
    own(self, *arguments)

Checkpoints.save = save
"""


def test_a_loss_several_evaluations_after_a_checkpoint_costs_only_time(tmp_path):
    lost_work = fault(f"time.sleep(1); {KILL}", 7)
    path = submission(tmp_path, "pytorch", SLOW_TO_SAVE + lost_work)
    options = {"submission": path, "eval_every_steps": 2, "checkpoint_every": None, **steps(10)}
    result = train("digits", "pytorch", tmp_path / "a", max_restarts=1, **options)
    # The first of each attempt and the last, of nine evaluations in all.
    assert notes(path) == ["saved"] * 3
    unbroken = train("digits", "pytorch", tmp_path / "b", **options)
    assert (result.weights_digest, result.preemption_count) == (unbroken.weights_digest, 1)
    losses = [[row["validation/loss"] for row in rows(each)] for each in (result, unbroken)]
    assert losses[0] == losses[1] and len(losses[0]) == 6
    assert result.held_time_s > result.logging_time_s + result.raw_submission_time_s + 1
    assert result.training_share == result.raw_submission_time_s / result.held_time_s


def test_a_failed_trial_reports_the_evaluations_after_its_last_checkpoint(tmp_path):
    path = submission(tmp_path, "idle", SLOW_TO_SAVE + fault("raise RuntimeError", 7))
    options = {"submission": path, "eval_every_steps": 2, "checkpoint_every": None, **steps(10)}
    with pytest.raises(algoray.TrialError):
        train("digits", "pytorch", tmp_path, **options)
    (stored,) = tmp_path.glob("*/*/*/*/result.json")
    result = algoray.Result.read(stored.parent)
    assert (result.steps, result.submission_time_s) == (6, rows(result)[-1]["score"])
    assert 0 < result.training_share < 1
