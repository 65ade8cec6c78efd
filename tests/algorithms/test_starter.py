import ast
import subprocess
import sys

import pytest

import algoray
from algoray.algorithms.starter import write_starter
from algoray.runner.errors import UsageError
from tests.launch import steps


@pytest.mark.parametrize("framework", ["jax", "pytorch"])
def test_the_starter_learns_and_needs_nothing_of_ours(framework, tmp_path):
    file, _ = write_starter(tmp_path / "mine", framework)
    assert "algoray" not in ast.dump(ast.parse(file.read_text()))
    # Whatever an optimizer raises is caught on purpose, to be explained.
    ruff = ["ruff", "check", "--isolated", "--ignore", "BLE001", file]
    subprocess.run([sys.executable, "-m", *ruff], check=True)
    result = algoray.run(
        "digits", submission=file.parent, in_process=True, out=tmp_path, seed=0, **steps(300)
    )
    assert (result.framework, result.submission) == (framework, "mine")
    assert result.metrics["validation/accuracy"] > 0.9


def test_nothing_is_written_over(tmp_path):
    (tmp_path / "mine.py").write_text("precious")
    with pytest.raises(UsageError, match="exists already"):
        write_starter(tmp_path / "mine.py", "jax")
    assert (tmp_path / "mine.py").read_text() == "precious"
