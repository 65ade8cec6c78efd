import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import algoray
from algoray.runner.errors import StorageError, TrialError, UsageError, WorkerLostError
from algoray.trials.folder import lock
from algoray.trials.folder.trial_folder import remove_trial
from tests.launch import Transcript, interrupted, steps, train
from tests.submitting import KILL, fault, rows, submission, write

OFTEN = {"eval_period": 1e-6, **steps(20)}
LOGGING = """
@before("update_params")
def _(workload, global_step, **_):
    if workload.metrics_logger:
        workload.metrics_logger.append_scalar_metrics({"mine": global_step}, global_step)
"""
WHILE_WRITING = """
from algoray.runner.checkpoint import checkpoints

def seal(checkpoint, own=checkpoints._seal):
    if int(checkpoint.name.split("_")[1]) > 8 and once("fault"):
        {}
    return own(checkpoint)

checkpoints._seal = seal
"""


def matrix(framework, shard, when):
    quick = (framework, shard, when) == ("pytorch", "none", "step")
    usual = (shard, when) == ("full", "step") or (framework, shard) == ("pytorch", "none")
    marks = () if quick else pytest.mark.slow if usual else pytest.mark.release
    return pytest.param(framework, shard, when, marks=marks)


@pytest.mark.parametrize(
    ("framework", "shard", "when"),
    [
        matrix(framework, shard, when)
        for framework in ("jax", "pytorch")
        for shard in ("none", "optimizer", "full")
        for when in ("step", "checkpoint")
    ],
)
def test_killed_run_ends_with_the_same_weights(framework, shard, when, tmp_path):
    kill = fault(KILL, on_rank=1) if when == "step" else WHILE_WRITING.format(KILL)
    options = {
        "submission": submission(tmp_path, framework, LOGGING + kill),
        "shard": shard,
        **OFTEN,
    }
    with pytest.raises(WorkerLostError):
        train("digits", framework, tmp_path / "a", 2, **options)
    resumed = train("digits", framework, tmp_path / "a", 2, resume=True, **options)
    unbroken = train("digits", framework, tmp_path / "b", 2, **options)
    assert resumed.weights_digest == unbroken.weights_digest
    assert (resumed.preemption_count, unbroken.preemption_count) == (1, 0)
    assert any(text.startswith("resume") for text in resumed.departures)
    for name in ("eval_measurements.csv", "measurements.csv"):
        kept = [
            [
                (row["global_step"], row.get("validation/loss"), row.get("mine"))
                for row in rows(result, name)
            ]
            for result in (resumed, unbroken)
        ]
        assert kept[0] == kept[1]
    scores = [row["score"] for row in rows(resumed)]
    assert scores == sorted(scores)


@pytest.mark.parametrize("what", [KILL, "os.kill(os.getpid(), signal.SIGTERM)"])
def test_a_lost_worker_restarts_by_itself_and_lost_work_is_not_charged(what, tmp_path):
    lost_s = 2 if what == KILL else 0
    path = submission(tmp_path, "pytorch", fault(f"time.sleep({lost_s}); {what}", on_rank=1))
    options = {"submission": path, "eval_period": 3600, "overwrite": True, **steps(20)}
    view = Transcript()
    result = train("digits", "pytorch", tmp_path, 2, view, max_restarts=1, **options)
    assert result.preemption_count == 1 and "Restarting (1 of 1)" in view.said[-1]
    assert result.submission_time_s < 2
    if what != KILL:
        assert any(11 < int(p.name[11:]) < 20 for p in Path(result.folder).glob("checkpoint_*"))
    assert (
        result.weights_digest == train("digits", "pytorch", tmp_path, 2, **options).weights_digest
    )


@pytest.fixture
def unfinished(tmp_path):
    """A trial that was cut off after step 5, its result had it gone on, and how to resume it."""
    path = submission(tmp_path / "code", "pytorch")
    options = {"submission": path, "eval_period": 1e-6, "keep_checkpoints": 3, **steps(6)}
    unbroken = train("digits", "pytorch", tmp_path, **options)
    interrupted(unbroken, after_step=5)
    return unbroken, lambda **more: train(
        "digits", "pytorch", tmp_path, **{"resume": True, **options, **more}
    )


@pytest.mark.parametrize("file", ["arrays_0.bin", "contents.json", "manifest.json"])
def test_a_corrupt_newest_checkpoint_gives_way_to_the_one_before(file, unfinished):
    unbroken, resume = unfinished
    damaged = Path(unbroken.folder) / "checkpoint_5" / file
    damaged.write_bytes(damaged.read_bytes()[:-9] + b"\0" * 9)
    resumed = resume()
    assert resumed.weights_digest == unbroken.weights_digest
    assert "checkpoint_5 is corrupt" in resumed.warnings[0]


def test_resume_names_what_changed_and_allows_other_paths(unfinished, tmp_path):
    unbroken, resume = unfinished
    with pytest.raises(UsageError, match="seed was 1 and is now 2"):
        resume(seed=2)
    moved = shutil.copy(tmp_path / "code/mine.py", tmp_path / "moved.py")
    with (tmp_path / "code/mine.py").open("a") as file:
        file.write("EDITED = 1\n")
    with pytest.raises(UsageError, match="the submission has changed"):
        resume()
    assert (
        resume(submission=moved, name="mine", seed=None).weights_digest == unbroken.weights_digest
    )


def test_a_finished_trial_is_left_alone_and_never_overwritten_unasked(unfinished, tmp_path):
    _, resume = unfinished
    finished = resume()

    def files():
        return {
            p: p.read_bytes()
            for p in Path(finished.folder).rglob("*")
            if p.is_file() and p.suffix != ".log"
        }

    before = files()
    assert resume() == finished
    with pytest.raises(UsageError, match="--overwrite"):
        resume(resume=False)
    with pytest.raises(UsageError, match="Give it the parameters"):
        broken = submission(tmp_path / "other", "idle", "def update_params(nothing): pass")
        resume(resume=False, overwrite=True, submission=broken)
    assert files() == before
    assert resume(resume=False, overwrite=True, max_steps=2).steps == 2
    assert not (Path(finished.folder) / "checkpoint_6").exists()


def test_overwrite_waits_for_the_first_step_and_leaves_other_files(unfinished, tmp_path):
    unbroken, resume = unfinished
    trial = Path(unbroken.folder)
    write(trial, {"notes.txt": "mine", "plots/loss.png": ""})
    crashes = submission(tmp_path / "other", "idle", fault("typo", at_step=0))
    with pytest.raises(TrialError, match="typo"):
        resume(resume=False, overwrite=True, submission=crashes)
    assert resume().weights_digest == unbroken.weights_digest
    assert len(rows(resume(resume=False, overwrite=True, max_steps=2))) == 2
    remove_trial(str(trial))
    assert sorted(path.name for path in trial.iterdir()) == ["notes.txt", "plots"]
    assert resume(resume=False, max_steps=1).steps == 1


def test_a_resume_without_a_checkpoint_never_starts_again_in_silence(unfinished):
    unbroken, resume = unfinished
    trial = Path(unbroken.folder)
    for checkpoint in trial.glob("checkpoint_*"):
        (checkpoint / "manifest.json").unlink()
    with pytest.raises(UsageError, match="6 evaluations, but its checkpoints are gone"):
        resume()
    interrupted_rows = (trial / "measurements.csv").read_bytes()
    config = json.loads((trial / "config.json").read_text())
    config["config"]["keep_checkpoints"] = 0
    (trial / "config.json").write_text(json.dumps(config))
    assert "starts again at step 0" in resume().warnings[0]
    assert (trial / "measurements.csv.1.bak").read_bytes() == interrupted_rows


def test_state_that_differs_by_rank_needs_the_same_workers(tmp_path):
    path = submission(tmp_path, "idle", "def init_optimizer_state(*_): return {'rank': rank()}")
    options = {"submission": path, "eval_period": 3600, **steps(2)}
    interrupted(train("digits", "pytorch", tmp_path, 2, **options), after_step=1)
    with pytest.raises(UsageError, match="Use --workers 2"):
        train("digits", "pytorch", tmp_path, 1, resume=True, **options)


def test_a_batch_size_that_follows_the_workers_cannot_change_at_a_resume(tmp_path):
    added = "def get_batch_size(_): return 8 * int(os.environ['WORLD_SIZE'])"
    options = {"submission": submission(tmp_path, "idle", added), "eval_period": 3600, **steps(2)}
    interrupted(train("digits", "pytorch", tmp_path, 2, **options), after_step=1)
    with pytest.raises(UsageError, match="gave 16, and now gives 8"):
        train("digits", "pytorch", tmp_path, 1, resume=True, **options)


def test_two_commands_cannot_share_a_folder(tmp_path):
    trial = tmp_path / "nadamw/study_0/digits_pytorch/trial_1"
    with lock.locked(str(trial)), pytest.raises(UsageError, match="Another run is writing"):
        train("digits", "pytorch", tmp_path, overwrite=True)
    assert not list(tmp_path.iterdir())


def test_a_worker_that_was_given_up_writes_nothing_more(tmp_path):
    owner = tmp_path / "mine/study_0/digits_pytorch/trial_1/.owner"
    path = submission(tmp_path, "idle", fault(f"Path({str(owner)!r}).write_text('{{}}')", 3))
    with pytest.raises(WorkerLostError, match="taken over"):
        train("digits", "pytorch", tmp_path, submission=path, **OFTEN)
    assert len((owner.parent / "eval_measurements.csv").read_text().splitlines()) == 1 + 3


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", disk]).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.parametrize(
    ("framework", "shard"),
    [
        ("pytorch", "none"),
        pytest.param("pytorch", "full", marks=pytest.mark.slow),
        pytest.param("jax", "full", marks=pytest.mark.release),
    ],
)
def test_a_full_disk_is_a_clear_error_and_the_last_checkpoint_is_whole(
    framework, shard, small_disk, tmp_path
):
    filler = small_disk / "filler"
    free = f"__import__('shutil').disk_usage({str(small_disk)!r}).free"
    fill = f"Path({str(filler)!r}).write_bytes(bytes({free} - 60_000))"
    options = {"submission": submission(tmp_path, framework, fault(fill)), "shard": shard, **OFTEN}
    with pytest.raises(StorageError, match=r"(?s)No space left.*--resume"):
        train("digits", framework, small_disk, 2, **options)
    trial = small_disk / f"mine/study_0/digits_{framework}/trial_1"
    assert {(path / "manifest.json").exists() for path in trial.glob("checkpoint_*")} == {True}
    assert "No space left" in json.loads((trial / "result.json").read_text())["error"]
    filler.unlink()
    resumed = train("digits", framework, small_disk, 2, resume=True, **options)
    assert rows(resumed)[3]["preemption_count"] == 0
    assert (
        resumed.weights_digest == train("digits", framework, tmp_path, 2, **options).weights_digest
    )


@pytest.mark.parametrize(
    "number",
    [
        pytest.param(signal.SIGINT, marks=pytest.mark.slow),
        signal.SIGUSR2,
        pytest.param(signal.SIGTERM, marks=pytest.mark.slow),
    ],
)
def test_a_signal_checkpoints_first(number, tmp_path):
    path = submission(
        tmp_path, "idle", 'before("update_params")(lambda **_: (note(1), time.sleep(0.02)))'
    )
    flags = f"run digits --framework pytorch --submission {path} --in-process --eval-period 999"
    with subprocess.Popen(
        [sys.executable, "-m", "algoray", *flags.split()],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
    ) as command:
        while "(target" not in command.stderr.readline():
            assert command.poll() is None
        time.sleep(0.3)
        os.kill(command.pid, number)
        assert "--resume" in command.stderr.read()
    assert command.returncode == 128 + number
    trial = tmp_path / "results/mine/study_0/digits_pytorch/trial_1"
    taken = len((tmp_path / "notes_0.jsonl").read_text().split())
    saved = json.loads((trial / f"checkpoint_{taken}/contents.json").read_text())
    assert saved["progress"]["step"] == taken > 1
    with pytest.raises(algoray.UsageError, match="has no result"):
        algoray.Result.read(trial)
