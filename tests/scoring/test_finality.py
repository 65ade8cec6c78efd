"""Trials that are running, waiting, failed, pruned or given up."""

import json

import pytest

import algoray
from algoray.cli.app import dispatch
from tests.scoring.logs import begun_trial, our_trial, pruned_trial, sweep_record


def where(study, trial=1):
    return f"a/study_{study}/digits_jax/trial_{trial}"


def warned(root, **options):
    return " ".join(algoray.score(root, **options)["warnings"])


@pytest.mark.parametrize(("age_s", "state"), [(1, "running"), (600, "unfinished")])
def test_a_trial_without_a_result_is_never_called_a_miss(tmp_path, capsys, age_s, state):
    begun_trial(tmp_path, where(0), age_s=age_s)
    dispatch(["score", str(tmp_path)])
    text = capsys.readouterr().out
    assert all(part in text for part in ("pending ?", "is not final", f"1 {state}"))
    assert "miss" not in text.replace("submission", "")


def test_a_target_counts_whatever_happens_afterwards(tmp_path):
    begun_trial(tmp_path, where(0), 2.0, age_s=1)
    # The crash came before a checkpoint held the evaluation.
    our_trial(tmp_path, where(1), 4.0, status="failed", record={"time_to_target_s": None})
    result = algoray.score(tmp_path)
    assert (result["times"], result["not_final"]) == ({"a": {"digits": 3}}, {})
    assert "crashed after reaching the target" in warned(tmp_path)
    assert "miss" not in warned(tmp_path)


def test_a_sweeps_waiting_trials_keep_the_time_open(tmp_path):
    sweep_record(tmp_path, "a", "digits_jax", studies=3, trials=1)
    assert "3 waiting" in warned(tmp_path)
    our_trial(tmp_path, where(0), 2.0)
    assert algoray.score(tmp_path)["times"] == {"a": {"digits": None}}
    our_trial(tmp_path, where(1), 4.0)
    result = algoray.score(tmp_path)
    assert (result["times"], result["not_final"]) == ({"a": {"digits": 4}}, {"a": ["digits"]})


def test_pruning_counts_only_while_its_reason_stands(tmp_path):
    our_trial(tmp_path, where(0), 2.0)
    our_trial(tmp_path, where(1), 4.0)
    pruned_trial(tmp_path, where(2), 4.1)
    assert algoray.score(tmp_path)["not_final"] == {}
    our_trial(tmp_path, where(1), 9.0)
    assert "reason for pruning no longer stands" in warned(tmp_path)


def test_pruning_by_seconds_may_leave_the_steps_open(tmp_path):
    our_trial(tmp_path, where(0), 4.0)
    slow = pruned_trial(tmp_path, where(0, 2), 4.1) / "result.json"
    slow.write_text(json.dumps(json.loads(slow.read_text()) | {"steps": 10}))
    assert "not final" not in warned(tmp_path)
    assert "--no-prune" in warned(tmp_path, by="steps")


def test_a_given_up_trial_may_make_the_score_too_low(tmp_path):
    pruned_trial(tmp_path, where(0), 8.0, "gave_up")
    result = algoray.score(tmp_path)
    assert (result["may_be_too_low"], result["not_final"]) == (["a"], {})
    assert "given up" in warned(tmp_path) and "may be too low" in warned(tmp_path)


def test_status_shows_what_is_running_done_and_waiting(tmp_path, capsys):
    sweep_record(tmp_path, "a", "digits_jax", studies=2, trials=2)
    our_trial(tmp_path, where(0), 2.0)
    begun_trial(tmp_path, where(0, 2), age_s=1)
    begun_trial(tmp_path, where(1), age_s=600)
    dispatch(["status", str(tmp_path), "--json"])
    found = json.loads(capsys.readouterr().out)
    assert found["counts"] == {"running": 1, "unfinished": 1, "waiting": 1, "reached": 1}
    assert [(row["trial"], row["progress"], row["time_left_s"]) for row in found["trials"]] == [
        (where(0, 2), 0.25, 45),
        (where(1), 0.25, 45),
        (where(1, 2), 0, 60),
        (where(0), 1, None),
    ]
    dispatch(["status", str(tmp_path)])
    text = capsys.readouterr().out
    assert all(part in text for part in ("running (training)", "25%", "accuracy 0.5", "0:02:30"))
