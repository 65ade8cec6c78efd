"""A sweep with a limit on its GPU hours: its plan, its order, and what it leaves out."""

import json

import pytest

import algoray
from algoray.cli.app import dispatch
from algoray.runner.errors import UsageError
from algoray.scoring.rank.forecast import Attempt, Forecast
from algoray.scoring.rank.outlook import published_prior
from algoray.trials.sweep.capped import CappedChooser, Hours, Subject
from algoray.trials.sweep.pruning import PlannedTrial
from tests.submitting import notes, submission

HERE = {"in_process": True, "quiet": True, "seed": 0}
LIMIT_S = 5
# Each step is noted. Under a limit two steps outlast it, so that it stops a trial halfway.
COUNTED = f"""
@before("update_params")
def count(global_step, **_):
    note(global_step)
    outlasts = global_step in (3, 7) and (NOTES / "limited").exists()
    time.sleep({LIMIT_S + 2} if outlasts else 0.03)
"""


def chooser_with(hours):
    prior = published_prior("self")
    forecast = Forecast(prior, [Attempt(0)])
    trials = [
        PlannedTrial(study, 1, each.limit, workload=name)
        for name, each in prior.workloads.items()
        for study in range(3)
    ]
    subjects = {name: Subject(forecast, name) for name in prior.workloads}
    return CappedChooser(trials, subjects, Hours(3600 * hours))


def test_only_what_is_likely_to_end_in_time_is_started():
    assert chooser_with(0.1).next_trial() is None
    chooser, started = chooser_with(6), []
    while trial := chooser.next_trial():
        started.append((trial.workload, chooser.likely_s(trial)))
        chooser.running(trial)
    assert started[0][0] == "fastmri" and len(started) > 1
    assert sum(likely_s for _, likely_s in started) < 6 * 3600


def test_each_result_changes_what_comes_next():
    def after(time_s):
        chooser = chooser_with(100)
        chooser.running(first := chooser.next_trial())
        chooser.finished(first, time_s)
        return chooser.doubts()["fastmri"], chooser.likely_s(chooser.heads()[1])

    (doubt, likely_s), (doubt_after_miss, likely_after_miss_s) = after(1200.0), after(None)
    assert doubt < doubt_after_miss and likely_s < likely_after_miss_s


@pytest.mark.slow
def test_a_sweep_that_its_limit_stops_twice_ends_with_the_trials_of_an_unlimited_one(tmp_path):
    path = submission(tmp_path / "code", "pytorch_sharded", COUNTED)
    # With two studies no trial races another's time, so noise on the clock decides no ending.
    options = {"studies": 2, "size": "tiny", "synthetic": True, "step_hint": 12, "resume": True}

    def sweep(out, **more):
        where = {"out": tmp_path / out, **HERE}
        return algoray.sweep("ogbg criteo1tb", "pytorch", path, **where, **options, **more)

    def outcomes(found):
        return [(t.workload, t.config["seed"], t.status, t.steps, t.weights_digest) for t in found]

    whole, all_steps = sweep("whole"), notes(path)
    assert [trial.status for trial in whole.trials] == ["reached", "reached", "missed", "pruned"]
    (limited := path.with_name("limited")).touch()
    for _ in range(2):
        usage = tmp_path.glob("parts/*/*/*/.sweep/usage.json")
        held_s = sum(json.loads(file.read_text())["device_s"] for file in usage)
        stopped = sweep("parts", max_gpu_hours=(held_s + LIMIT_S) / 3600)
        assert stopped.stopped_by == "--max-gpu-hours"
        assert sum(each.trials for each in stopped.left_out) == 4 - len(stopped.trials)
        assert "criteo1tb" not in [trial.workload for trial in stopped.trials]
    limited.unlink()
    resumed = sweep("parts", max_gpu_hours=1)
    assert (resumed.stopped_by, resumed.left_out) == (None, [])
    assert outcomes(resumed.trials) == outcomes(whole.trials)
    assert sorted(notes(path)) == sorted(all_steps)


def test_workloads_without_data_are_left_out_only_under_a_limit(tmp_path, capsys):
    path = submission(tmp_path / "code", "idle", "")
    line = f"--submission {path} --framework pytorch --in-process --studies 1 --max-steps 2 "
    line += f"--data-dir {tmp_path}/data --out {tmp_path}/out --max-gpu-hours 9"
    with pytest.raises(UsageError, match=r"(?s)No workload's data.*276 GB.*prepare criteo1tb"):
        dispatch(f"sweep all {line}".split())
    assert not (tmp_path / "out").exists()
    for more in ("", "--resume"):
        dispatch(f"sweep digits fastmri {line} {more}".split())
        printed = capsys.readouterr().out
        assert "fastmri, 1 trial: its data is not prepared" in printed and "1 cut short" in printed
        assert "algoray data prepare fastmri --source PATH" in printed


def test_an_overwrite_removes_no_trials_that_it_lacks_the_data_to_run_again(tmp_path):
    options = {"studies": 1, "max_steps": 1, "out": tmp_path / "out", "data_dir": tmp_path, **HERE}
    path = submission(tmp_path / "code", "idle", "")
    algoray.sweep("digits mnist", "pytorch", path, synthetic=True, **options)
    with pytest.raises(UsageError, match="would remove the trials of mnist"):
        algoray.sweep("digits mnist", "pytorch", path, overwrite=True, max_gpu_hours=1, **options)
    assert len(list(tmp_path.rglob("result.json"))) == 2


def test_a_plan_of_one_study_leaves_the_score_in_doubt_and_prunes_nothing(tmp_path):
    options = {"studies": 1, "max_gpu_hours": 5000, "out": tmp_path, "data_dir": tmp_path}
    plan = algoray.sweep("all", dry_run=True, **options)
    before, after = plan.forecast.score_widths
    assert len(plan.forecast.trials) == 9 and 0.05 < after < before
    assert plan.expected_gpu_hours == pytest.approx(0.84 * plan.worst_case_gpu_hours)


def test_a_plan_needs_no_gpu_and_no_data_and_its_hours_follow_the_cards(tmp_path):
    def plan(**more):
        return algoray.sweep("all", dry_run=True, out=tmp_path / "out", data_dir=tmp_path, **more)

    one, four = plan(gpus_per_node=1, max_gpu_hours=48), plan(gpus_per_node=4)
    assert one.expected_gpu_hours == four.expected_gpu_hours == pytest.approx(849, abs=1)
    assert one.expected_hours == pytest.approx(4 * four.expected_hours)
    assert len(one.assumes_official_pace) == 9 and len(four.data) == 7
    fitting = {trial.workload for trial in one.forecast.trials}
    assert 24 < sum(trial.gpu_hours for trial in one.forecast.trials) <= 48
    assert "fastmri" in fitting and fitting.isdisjoint(each.workload for each in one.left_out)
    assert {"imagenet_vit", "librispeech_conformer"} < {each.workload for each in one.left_out}
    assert {each.name for each in one.data} == fitting and not any(d.prepared for d in one.data)
    before, after = one.forecast.score_widths
    assert 0 < after < before and not list(tmp_path.iterdir())
