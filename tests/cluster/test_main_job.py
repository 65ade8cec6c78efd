"""The manual's Muon, on the real MNIST and two Ray workers, from a sweep to a report."""

import json
import re

import pytest

import algoray
from tests.launch import algoray as command
from tests.shared_files import ROOT, shared

FILES = {"pytorch": "torch_muon.py", "jax": "jax_muon.py"}


def source_of(framework):
    page = (ROOT / "docs/muon.md").read_text()
    return re.search(rf"cat > {FILES[framework]} <<'PYTHON'\n(.*?)^PYTHON", page, re.S | re.M)[1]


@pytest.mark.parametrize("framework", FILES)
def test_the_manuals_muon_has_under_forty_lines(framework):
    assert 15 < len(source_of(framework).splitlines()) < 40


@pytest.mark.release
@pytest.mark.parametrize("framework", FILES)
def test_the_manuals_muon_is_swept_scored_and_reported(framework, tmp_path):
    def run(line):
        return command(*line.split(), cwd=tmp_path).stdout

    (tmp_path / FILES[framework]).write_text(source_of(framework))
    (tmp_path / "rates.yaml").write_text("lr: {feasible_points: [1e-6, 3e-3]}")
    run(f"data prepare mnist --source {shared('samples/mnist')} --data-dir data --in-process")
    run(
        f"sweep mnist --optimizer {FILES[framework]}:muon --search-space rates.yaml --grid "
        "--set schedule=wsd --set weight_ema_decay=0.9 --workers 2 --device cpu --data-dir data "
        "--step-hint 300 --eval-every-steps 50 --batch-size 128 --target 0.8 --no-prune --seed 0"
    )
    trials = list(map(algoray.Result.read, tmp_path.glob("results/*/study_0/*/trial_*")))
    slow, quick = sorted(trials, key=lambda trial: trial.hyperparameters["learning_rate"])
    assert (slow.status, quick.status) == ("missed", "reached")
    assert len(quick.hardware["workers"]) == 2 and quick.hyperparameters["schedule"] == "wsd"
    scored = json.loads(run("score results --by steps --json"))
    assert scored["steps"] == {quick.submission: {"mnist": quick.steps_to_target}}
    run("report results")
    assert quick.submission in (tmp_path / "results/report.html").read_text()
