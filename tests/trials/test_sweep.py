"""Sweeps without Ray; the same scheduler drives Ray Tune."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import algoray
from algoray.cli.app import dispatch
from algoray.runner.errors import TrialError, UsageError
from algoray.scoring.rank.scoring import score_folder
from algoray.scoring.show.scores_json import as_dict
from algoray.trials.folder import lock
from tests.submitting import SCRIPTED, notes, submission


@pytest.fixture
def sweep(tmp_path):
    path = submission(tmp_path, "idle", SCRIPTED)

    def run(*steps, **options):
        space = [{"steps": count} for count in steps]
        usual = {"search_space": space, "seed": 0, "eval_period": 0.02, "keep_checkpoints": 1}
        options = {"in_process": True, "quiet": True, "out": tmp_path / "out", **usual, **options}
        return algoray.sweep("digits", "pytorch", path, **options)

    run.started = lambda: notes(path)
    return run


def test_trials_are_pruned_recorded_and_scored(sweep, tmp_path):
    found = sweep(3, 5000, 6000, budget=2)
    assert len(found.trials) == 9 and len({trial.config["seed"] for trial in found.trials}) == 9
    assert {t.config["hparams"]["steps"] for t in found.trials if t.status == "reached"} == {3}
    pruned = [trial for trial in found.trials if trial.status == "pruned"]
    assert len(pruned) >= 4 and all(trial.submission_time_s < 1.9 for trial in pruned)
    (digits,) = found.workloads.values()
    assert digits.best_hparams == {"steps": 3} and digits.complete
    scored = as_dict(score_folder(tmp_path / "out", method="rules"))
    assert scored["times"]["mine"]["digits"] == digits.time_s


def test_self_tuning_skips_the_last_study_once_two_have_missed(tmp_path):
    options = {"in_process": True, "quiet": True, "max_steps": 1}
    for prune, statuses in ((True, "missed missed pruned"), (False, "missed missed missed")):
        found = algoray.sweep(
            "digits", "pytorch", out=tmp_path / str(prune), prune=prune, **options
        )
        assert [trial.status for trial in found.trials] == statuses.split()
        assert found.workloads["digits"].time_s is None and found.trials[0].budget_s == 45


def test_one_failure_stops_nothing_and_a_resume_redoes_only_that(sweep):
    first = sweep(-1, 2, studies=1)
    assert sorted(trial.status for trial in first.trials) == ["failed", "reached"]
    assert not first.workloads["digits"].complete and sweep.started() == [2]
    again = sweep(-1, 2, studies=1, resume=True, seed=None)
    assert [t for t in again.trials if t.status == "reached"] == [
        t for t in first.trials if t.status == "reached"
    ]
    with pytest.raises(FileNotFoundError):
        sweep.started()


def test_a_time_limit_checkpoints_and_a_resume_goes_on_from_there(sweep):
    sweep(1, studies=1, name="warm")
    stopped = sweep(800, studies=1, time_limit="5s", eval_period=0.5)
    assert not stopped.trials and sweep.started() == [1, 800]
    assert [row["status"] for row in stopped.table] == ["unfinished"]
    (trial,) = sweep(800, studies=1, eval_period=0.5, resume=True).trials
    assert (trial.status, trial.preemption_count) == ("reached", 1)
    assert not Path(trial.config["submission"]).with_name("notes_0.jsonl").exists()


def test_old_results_are_kept_or_replaced_whole(sweep, tmp_path):
    sweep(1, 2, studies=2)
    with pytest.raises(UsageError, match="--overwrite"):
        sweep(1, 2, studies=2)
    with pytest.raises(UsageError, match="search space has changed"):
        sweep(1, 3, studies=2, resume=True)
    with pytest.raises(UsageError, match="budget was None"):
        sweep(1, 2, studies=2, resume=True, budget=9)
    sweep(1, studies=1, overwrite=True)
    assert len(list(tmp_path.glob("out/mine/*/*/trial_*"))) == 1


def test_a_point_may_hold_a_list_but_no_keyword(sweep):
    (trial,) = sweep(search_space=[{"steps": 1, "betas": [0.9, 0.99]}], studies=1).trials
    assert (trial.status, trial.config["hparams"]["betas"]) == ("reached", [0.9, 0.99])
    with pytest.raises(UsageError, match="'lambda' cannot name"):
        sweep(search_space=[{"lambda": 1}])


def test_optuna_chooses_points_within_the_space_as_a_departure(sweep):
    space = {"steps": {"feasible_points": [1, 2]}, "unused": {"min": 1, "max": 9, "scaling": "log"}}
    found = sweep(search_space=space, search="optuna", studies=1, trials=4, prune=False)
    points = [trial.config["hparams"] for trial in found.trials]
    assert len({p["unused"] for p in points}) == 4 and all(1 <= p["unused"] <= 9 for p in points)
    assert all("search: optuna" in t.departures and "unused" in t.warnings[0] for t in found.trials)


@pytest.mark.parametrize(
    ("flags", "trials", "hours"),
    [
        ("all --ruleset external", 135, 15 * 265_883 * 4 / 3600),
        ("all", 27, 3 * 1.5 * 265_883 * 4 / 3600),
        (
            "qualification --ruleset external --nodes 2 --gpus-per-node 8",
            15,
            5 * 36_332 * 4 / 3600,
        ),
    ],
)
def test_a_dry_run_gives_the_official_counts_and_writes_nothing(
    flags, trials, hours, tmp_path, capsys
):
    dispatch(f"sweep {flags} --dry-run --json --out {tmp_path}/out".split())
    printed = json.loads(capsys.readouterr().out)
    assert (len(printed["plan"]), printed["worst_case_gpu_hours"]) == (trials, pytest.approx(hours))
    assert not list(tmp_path.iterdir())


def test_the_command_reports_failed_trials_after_its_summary(tmp_path, capsys):
    path = submission(tmp_path, "idle", "import a_package_that_is_absent")
    line = f"sweep digits --framework pytorch --submission {path} --in-process --out {tmp_path}"
    with pytest.raises(TrialError, match="3 of 3 trials failed"):
        dispatch(line.split())
    printed = capsys.readouterr()
    assert "not final" in printed.out and "a_package_that_is_absent" in printed.err


@pytest.mark.release
def test_a_tiny_sweep_of_all_workloads_ends_in_a_score(tmp_path):
    command = [sys.executable, "-m", "algoray"]
    flags = f"sweep all --size tiny --synthetic --studies 1 --out {tmp_path}"
    subprocess.run([*command, *flags.split()], check=True)
    scored = json.loads(subprocess.check_output([*command, "score", tmp_path, "--json"]))
    assert len(scored["times"]["nadamw"]) == 9 and 0 <= scored["scores"]["nadamw"] <= 1


def test_overwrite_keeps_old_results_from_a_typo_and_from_a_live_trial(sweep, tmp_path):
    sweep(1, 2, studies=1, prune=False)
    old = {
        path: path.read_bytes()
        for path in tmp_path.glob("out/mine/*/*/trial_*/*.*")
        if path.suffix != ".log"
    }
    assert [t.status for t in sweep(-1, -2, studies=1, overwrite=True).trials] == ["failed"] * 2
    live = lock.locked(str(tmp_path / "out/mine/study_0/digits_pytorch/trial_2"))
    with live, pytest.raises(UsageError, match="Another run"):
        sweep(1, studies=1, overwrite=True)
    assert old == {path: path.read_bytes() for path in old}


def test_a_resume_never_takes_the_trials_that_an_overwrite_was_to_replace(sweep, tmp_path):
    records = tmp_path / "out/mine/study_0/digits_pytorch/.sweep"
    old, hours = sweep(1, studies=1).trials, (records / "usage.json").read_text()

    def stop_an_overwrite():
        with pytest.raises(UsageError, match=r"earlier trials are still there.*--overwrite again"):
            sweep(1, studies=1, overwrite=True, time_limit=1e-6)
        with pytest.raises(UsageError, match=r"give --overwrite again.*delete .*overwrite_pending"):
            sweep(1, studies=1, resume=True)

    stop_an_overwrite()
    assert (records / "usage.json").read_text() == hours
    (records / "overwrite_pending").unlink()
    assert sweep(1, studies=1, resume=True).trials == old
    stop_an_overwrite()
    new = sweep(1, studies=1, overwrite=True).trials
    assert sweep(1, studies=1, resume=True).trials == new != old


def test_no_prune_runs_what_was_pruned(sweep):
    options = {"studies": 1, "seed": 0, "eval_period": None, "eval_every_steps": 1}
    assert [t.status for t in sweep(2, 40, **options).trials] == ["reached", "pruned"]
    again = sweep(2, 40, resume=True, prune=False, **options).trials
    assert [t.steps_to_target for t in again] == [2, 40] and sweep.started() == [2, 40]


def test_a_sweep_stopped_by_its_gpu_hours_resumes_to_the_same_steps(sweep):
    options = {"studies": 2, "eval_period": None, "eval_every_steps": 10, "prune": False}
    stopped = sweep(65, max_gpu_hours=0.3 / 3600, **options)
    assert stopped.stopped_by == "--max-gpu-hours" and len(stopped.trials) < 2
    assert [t.steps_to_target for t in sweep(65, resume=True, **options).trials] == [70, 70]


def test_an_overwrite_that_is_stopped_leaves_no_old_trial_for_a_resume_to_find(tmp_path):
    options = {"in_process": True, "quiet": True, "synthetic": True, "studies": 1, "out": tmp_path}
    path = submission(tmp_path, "idle", 'before("update_params")(lambda **_: time.sleep(0.02))')
    algoray.sweep("digits mnist", "pytorch", path, max_steps=1, **options)
    stopped = algoray.sweep(
        "digits mnist", "pytorch", path, overwrite=True, max_gpu_hours=4 / 3600, **options
    )
    assert stopped.stopped_by and not list(tmp_path.rglob("result.json"))
    # Nor do the old trials' hours count, on the workload that it never got to.
    held_s = [json.loads(file.read_text())["device_s"] for file in tmp_path.rglob("usage.json")]
    assert min(held_s) == 0 < max(held_s)
