"""`algoray check` against `algoray run`, and against the official runner."""

import json
from pathlib import Path

import pytest

from algoray.cli import check
from algoray.cli.app import dispatch
from algoray.launch.run import plan_trial
from algoray.runner.errors import TrialError
from algoray.runner.options.config import RunConfig, build_config
from algoray.trials.checking import Verdict, check_official
from tests.submitting import notes, submission, write

SPACE = {"mine/tuning_search_space.json": '[{"rate": 0.5}]'}


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def planned(added, **options):
    submission(Path("mine"), "idle", added, "submission.py")
    given = {"submission": "mine", "framework": "pytorch", **options}
    (checked,) = check._plans(["digits"], {**given, "hparams": None}, None)
    return checked, plan_trial(build_config(RunConfig, {**given, "workload": "digits"}))


@pytest.mark.parametrize(
    ("body", "options", "expected"),
    [
        ("return hyperparameters.rate", {}, ("external", {"rate": 0.5})),
        ("return hyperparameters.rate", {"ruleset": "self"}, ("self", None)),
        ("return hyperparameters.rate if hyperparameters else 1", {}, ("self", None)),
        ("return 1", {}, ("self", None)),
    ],
)
def test_check_and_run_take_the_same_ruleset_and_point(body, options, expected, tmp_path):
    write(tmp_path, SPACE)
    for plan in planned(
        f"def init_optimizer_state(a, b, c, hyperparameters, e): {body}", **options
    ):
        assert (plan.config.ruleset, plan.config.hparams) == expected


@pytest.mark.parametrize(
    ("added", "complaint"),
    [
        ("from algoperf import spec\nfrom . import helper\nfrom mine.helper import x", None),
        ("sys.path.append('mine')\nimport helper", None),
        ("from algoray import sharding", "imports algoray"),
        ("import algorithmic_efficiency.spec", "now called algoperf"),
        ("import algoperf.workloads.librispeech_deepspeech.workload", "BaseDeepspeech"),
        ("from algoperf.workloads.librispeech_deepspeech import workload", "BaseDeepspeech"),
        ("from algoperf.workloads.librispeech_conformer import workload", None),
        ("import helper", "or as mine.helper"),
        ("from elsewhere.mine.helper import x", "only algoray finds"),
        ("def size(workload): return workload.facts", "workload.facts"),
    ],
)
def test_what_only_algoray_runs_is_named(added, complaint, tmp_path):
    write(tmp_path, {"mine/helper.py": "x = 1"})
    verdict = check_official(planned(added)[0], [Verdict("ogbg", "ok")])
    assert verdict.status == ("failed" if complaint else "ok") and (complaint or "") in verdict.note


@pytest.mark.release
def test_check_uses_several_workers_and_names_a_missing_batch_size(tmp_path, capsys):
    added = "def get_batch_size(name): return note(os.environ['WORLD_SIZE'])"
    path = submission(tmp_path / "mine", "pytorch", added, "submission.py")
    with pytest.raises(TrialError, match="get_batch_size does not know mnist"):
        dispatch(["check", "mine", "--workloads=mnist", "--workers=2", "--official", "--json"])
    verdicts = json.loads(capsys.readouterr().out)
    assert [verdict["status"] for verdict in verdicts] == ["ok", "failed"]
    assert set(notes(path, rank=1)) == {"2"}


def test_set_changes_single_values_of_the_point_that_comes_with_a_submission(tmp_path):
    write(tmp_path, {"mine/tuning_search_space.json": '[{"rate": 0.5, "decay": 0.1}]'})
    needs = "def init_optimizer_state(a, b, c, hyperparameters, e): return hyperparameters.rate"
    submission(Path("mine"), "idle", needs, "submission.py")

    def point(**more):
        given = {"submission": "mine", "framework": "pytorch", "workload": "digits", **more}
        return plan_trial(build_config(RunConfig, given)).config.hparams

    assert point(set=["rate=2"]) == {"rate": 2, "decay": 0.1}
    assert point(set=["rate=2"], hparams={"other": 1}) == {"rate": 2, "other": 1}
