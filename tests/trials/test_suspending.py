"""A suspension that meets a trial's first step: each step that was taken is saved."""

import time

import psutil
import pytest

from algoray.runner.control import Control
from algoray.runner.errors import SuspendedError
from tests.launch import Transcript, steps, train
from tests.submitting import notes, submission

WAITS_TO_BEGIN = """
@before("init_optimizer_state")
def _(*_):
    while not (NOTES / "begin").exists():
        time.sleep(0.01)

@before("update_params")
def _(global_step, **_):
    note(global_step)
    time.sleep(0.02)
"""


class LateDriver(Transcript):
    """Lets the trial begin once a status fits, and answers that status only when it is stale."""

    def __init__(self, folder, suspends_early):
        super().__init__()
        self.folder, self.suspends_early = folder, suspends_early

    def on_status(self, news):
        if not news:
            return Control()
        if self.suspends_early and not news[-1].suspending:
            return Control(suspend=True)
        (self.folder / "begin").touch()
        deadline = time.monotonic() + 120
        while not self.has_stepped_or_left(news[-1].pid):
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return Control(suspend=True)

    def has_stepped_or_left(self, pid):
        return (self.folder / "notes_0.jsonl").exists() or not psutil.pid_exists(pid)


@pytest.mark.parametrize("suspends_early", [False, True])
def test_no_step_is_taken_twice(suspends_early, tmp_path):
    path = submission(tmp_path, "idle", WAITS_TO_BEGIN)
    options = {"submission": path, "out": tmp_path / "out", "resume": True, **steps(100)}
    said = "from step 0" if suspends_early else "with a checkpoint at step"
    with pytest.raises(SuspendedError, match=said):
        train("digits", "pytorch", view=LateDriver(tmp_path, suspends_early), **options)
    assert train("digits", "pytorch", **options).steps == 100
    assert notes(path) == list(range(100))
