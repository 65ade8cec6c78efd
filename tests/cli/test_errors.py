"""Bad input is refused before anything starts, in words, and leaves nothing behind."""

import importlib.util
import shlex
import sys

import pytest

from algoray.cli.app import main
from tests.submitting import submission


@pytest.fixture
def refused(tmp_path, monkeypatch, capsys):
    def refuse(line):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setattr(sys, "argv", ["algoray", *shlex.split(line)])
        monkeypatch.setattr("signal.signal", lambda *_: None)
        monkeypatch.setattr(
            "algoray.cluster.connection._init", lambda **_: pytest.fail("Ray began")
        )
        with pytest.raises(SystemExit) as caught:
            main()
        printed = capsys.readouterr()
        assert caught.value.code == 2 and not printed.out and "Traceback" not in printed.err
        assert not (tmp_path / "results").exists()
        return printed.err

    return refuse


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("rnu digits", "Did you mean 'run'?"),
        ("run mnsit", "Did you mean 'mnist'?"),
        ("run", "No workload is given"),
        ("run digits --framework tensorflow", "tensorflow"),
        ("run digits --wokers 2", "--wokers"),
        ("run digits --workers two", "--workers cannot be 'two'"),
        ("run digits --submission nadam", "Did you mean 'nadamw'?"),
        ("run digits --submission absent.py", "absent.py does not exist"),
        ("run digits --batch-size 63 --devices-per-worker 2", "63 does not divide over 2 devices"),
        ("run digits --workers 4096 --batch-size 4096 --device cpu", "4,096 workers"),
        ("run digits --gpus-per-node 64", "64 GPUs"),
        ("run digits --in-process --workers 2", "--in-process"),
        ("run digits --resume --overwrite", "contradict"),
        ("run digits --out /proc/results", "Cannot write to /proc/results"),
        ("run digits --address 127.0.0.1:1", "No Ray cluster answers at 127.0.0.1:1"),
        ("run mnist --data-dir 'my data'", "algoray data prepare mnist --data-dir '"),
        ("data prepare imagenet", "cannot be downloaded for you"),
        ("data prepare mnist --source absent", "absent does not exist"),
        ("sweep digits --trials 3", "--trials needs --ruleset external"),
        ("sweep digits --time-limit soon", "give a duration"),
        ("sweep digits mnist", "algoray data prepare mnist"),
        ("submission-runner --workload=digits", "needs --framework"),
    ],
)
def test_bad_command_lines(line, complaint, refused):
    assert complaint in refused(line)


@pytest.mark.parametrize(
    ("source", "complaint"),
    [
        ("def get_batch_size(name):\n  return 8\n", "does not define init_optimizer_state"),
        ("x = 1\ndef broken(:\n", "line 2"),
    ],
)
def test_bad_submissions(source, complaint, refused, tmp_path):
    (tmp_path / "mine.py").write_text(source)
    assert complaint in refused("run digits --submission mine.py")


def test_a_submissions_own_batch_size_and_framework_are_checked_early(refused, tmp_path):
    submission(tmp_path, "jax")
    assert "64 does not divide over 3" in refused(
        "run digits --submission mine.py --devices-per-worker 3"
    )
    assert "is written for jax" in refused("run digits --submission mine.py --framework pytorch")


def test_a_missing_framework_names_its_extra(refused, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name: (name != "torch" and find(name)) or None
    )
    assert "[torch]" in refused("run digits --framework pytorch")
