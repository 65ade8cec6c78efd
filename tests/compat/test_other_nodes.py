"""A project on two nodes that do not share its folder."""

from pathlib import Path

import pytest

from algoray.runner.control import Control
from algoray.runner.records.result import Result
from tests.cluster.namespaces import HEAD, address, three_nodes
from tests.launch import steps, train
from tests.submitting import KILL, fault, submission, write

PROJECT = {
    "helpers/__init__.py": "from .rates import rate",
    "helpers/rates.py": "def rate(): return float(open('data/rate.txt').read())",
    "helpers/journal.py": """
        def keep(name, text):
            with open(f"logs/{name}.txt", "a") as file:
                print(text, file=file)
        """,
    "data/rate.txt": "0.5",
    "logs/.keep": "",
}
USES_IT = """
import helpers


@before("update_params")
def _(current_param_container, global_step, **_):
    from helpers import journal

    next(current_param_container.parameters()).data.mul_(helpers.rate())
    journal.keep(rank(), global_step)
"""


@pytest.mark.slow
def test_a_project_runs_unchanged_and_its_files_come_back(tmp_path, monkeypatch):
    with three_nodes() as nodes:
        if nodes is None:
            pytest.skip("needs root and iproute2, to make network namespaces")
        # Only the head has this folder, where it is called `nodes.private / "project"`.
        root = write(nodes.root / f"n{HEAD}/project", PROJECT)
        source = submission(tmp_path, "pytorch", USES_IT).read_text()
        write(root, {"entries/mine/submission.py": source})
        flags = "--submission entries/mine --nodes 2 --seed 1 --max-steps 4 --no-stop-at-target"
        places = "--out", tmp_path / "out", "--address", f"{address(HEAD)}:6379"
        command = "algoray", "run", "digits", *flags.split(), "--budget", 3600, *places
        job = nodes.popen(*command, cwd=nodes.private / "project")
        printed = job.communicate(timeout=600)[0]
        assert job.returncode == 0, printed
        result = Result.read(tmp_path / "out/mine/study_0/digits_pytorch/trial_1")
        assert {worker["node"] for worker in result.hardware["workers"]} == {address(2), address(3)}
        for name in ("logs/0.txt", "node_1/logs/1.txt"):
            assert Path(result.folder, "submission_files", name).read_text().split() == list("0123")
        monkeypatch.chdir(root)
        here = train("digits", "pytorch", tmp_path, 2, submission="entries/mine", **steps(4))
        monkeypatch.undo()
    assert here.weights_digest == result.weights_digest
    assert here.submission_sha256 == result.submission_sha256


def test_a_restart_away_from_the_project_goes_on_with_the_files_written(tmp_path, monkeypatch):
    root = write(tmp_path / "project", PROJECT)
    source = submission(tmp_path, "pytorch", USES_IT + fault(KILL, at_step=2)).read_text()
    monkeypatch.chdir(write(root, {"entries/mine/submission.py": source}))

    class Remover:
        """A view that takes the project away between the command's start and its workers'."""

        def say(self, text):
            if root.exists():
                root.rename(tmp_path / "elsewhere")

        def on_status(self, news):
            return Control()

    options = {"submission": "entries/mine", "eval_every_steps": 2, "max_restarts": 1, **steps(4)}
    result = train("digits", "pytorch", tmp_path / "out", 1, Remover(), **options)
    assert result.preemption_count == 1
    assert Path(result.folder, "submission_files/logs/0.txt").read_text().split() == list("0123")
