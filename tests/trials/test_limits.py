"""Stopping: what the messages promise, a sweep's GPU hours, and a limit during an import."""

import json
import sys

import pytest

import algoray
from algoray.trials.driver.interrupts import Interrupted
from tests.launch import steps
from tests.submitting import fault, submission, write

HERE = {"in_process": True, "quiet": True, "seed": 0}
SLOW = 'before("update_params")(lambda **_: time.sleep(0.05))\n'
WARNED = fault("os.kill(os.getpid(), signal.SIGUSR1)", at_step=3)


@pytest.mark.parametrize(
    ("kept", "message"), [(2, r"with a checkpoint at step \d+"), (0, "Nothing was saved")]
)
def test_a_stop_promises_only_a_checkpoint_that_is_there(kept, message, tmp_path):
    path = submission(tmp_path, "idle", SLOW + WARNED)
    with pytest.raises(Interrupted, match=message):
        algoray.run("digits", "pytorch", path, out=tmp_path, keep_checkpoints=kept, **HERE)


def test_gpu_hours_count_over_all_commands_of_a_sweep(tmp_path):
    path = submission(tmp_path, "idle", SLOW)
    usage = tmp_path / "mine/study_0/digits_pytorch/.sweep/usage.json"

    def sweep(**more):
        options = {"out": tmp_path, "studies": 1, "resume": True, **HERE, **more}
        return algoray.sweep("digits", "pytorch", path, **options)

    sweep(**steps(20))
    held_s = json.loads(usage.read_text())["device_s"]
    assert held_s > 0.5
    assert sweep(max_gpu_hours=0.99 * held_s / 3600, **steps(99)).stopped_by == "--max-gpu-hours"
    usage.unlink()  # As a sweep of an earlier release has none.
    assert sweep(max_gpu_hours=0.9 / 3600, **steps(99)).stopped_by == "--max-gpu-hours"
    assert algoray.load_checkpoint(usage.parent.with_name("trial_1")).step == 20
    assert sweep(max_gpu_hours=1, **steps(21)).trials[0].steps == 21


def test_a_stop_lets_a_library_finish_its_import(tmp_path, monkeypatch):
    library = """
        import os, signal, time
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(1)
        WHOLE = True
        """
    write(tmp_path, {"site-packages/slow_library.py": library})
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    path = submission(tmp_path / "code", "idle", "import slow_library\ntime.sleep(60)")
    with pytest.raises(Interrupted):
        algoray.run("digits", "pytorch", path, out=tmp_path, **HERE)
    assert sys.modules.pop("slow_library").WHOLE
