"""Benchmark seconds, and runs that repeat exactly, on real trials."""

import json
import shutil

import pytest

import algoray
from algoray.runner.errors import UsageError
from algoray.trials.worker import calibrating
from algoray.trials.worker.step_timing import Length
from tests.launch import interrupted, steps, train
from tests.submitting import KILL, fault, notes, rows, submission


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(calibrating, "_LENGTH", Length(warm_up=3, steps=20, within_s=1))

    def go(framework="pytorch", **options):
        usual = {"in_process": True, "quiet": True, "seed": 1, "device": "cpu", "out": tmp_path}
        return algoray.run("digits", framework, **usual | options)

    return go


def test_auto_calibrates_once_for_both_frameworks_and_holds_across_a_resume(run, tmp_path):
    options = {"time_scale": "auto", "eval_every_steps": 5, **steps(10)}
    first = run(**options)
    (file,) = (tmp_path / ".calibration").iterdir()
    kept = json.loads(file.read_text())
    assert first.time_scale == 30 / 4000 / kept["step_s"] and kept["setting"]["processors"]
    assert any(text.startswith("time_scale:") for text in first.departures)
    assert (
        run("jax", submission=submission(tmp_path, "idle"), **options).time_scale
        == first.time_scale
    )

    assert run(name="other", precision="float32", **options).time_scale != first.time_scale
    shutil.rmtree(tmp_path / ".calibration")
    interrupted(first, after_step=5)
    assert run(resume=True, **options).time_scale == first.time_scale
    with pytest.raises(UsageError, match="time_scale was 'auto'"):
        run(resume=True, **options | {"time_scale": None})


def test_rows_and_results_keep_the_raw_seconds(run):
    result = run(time_scale=8, eval_every_steps=10, target=0.5, **steps(20))
    first, second, last = rows(result)
    assert first["score"] == 30 / 4000 and first["raw_submission_time"] > 0
    raw_s = last["raw_submission_time"] - second["raw_submission_time"]
    assert last["score"] - second["score"] == pytest.approx(8 * raw_s)
    hit = next(row for row in (first, second, last) if row["validation/accuracy"] >= 0)
    assert result.raw_submission_time_s == last["raw_submission_time"] >= hit["raw_submission_time"]
    assert result.target["value"] == 0.5


def test_a_step_hint_and_a_target_reach_the_submission_and_are_departures(run, tmp_path):
    noted = "note([w.step_hint, w.validation_target_value])"
    seen = f'before("init_optimizer_state")(lambda w, *_: {noted})'
    path = submission(tmp_path, "idle", seen)
    result = run(submission=path, step_hint=7, target=0.75, eval_every_steps=3)
    assert notes(path) == [[7, 0.75]] and [row["global_step"] for row in rows(result)] == [
        1,
        3,
        6,
        7,
    ]
    kinds = {text.partition(":")[0] for text in result.departures}
    assert {"step_hint", "target", "eval_every_steps"} <= kinds


@pytest.mark.parametrize(
    ("step_s", "effect"), [(0.02, "fewer steps"), (0.0075, None), (0.002, "more steps")]
)
def test_a_pace_far_from_the_official_one_is_named_with_its_effect(step_s, effect):
    from algoray.launch.run import plan_trial
    from algoray.runner.options.config import RunConfig

    for scale in (None, 2):
        said = []
        check = calibrating.PaceCheck(
            plan_trial(RunConfig(workload="digits", time_scale=scale)), 0, said.append
        )
        for step in range(0, 2000, 50):
            check.observe(step, step * step_s + 60 * bool(step))
        assert [effect in text and "--time-scale auto" in text for text in said] == [True] * bool(
            effect and not scale
        )


def test_a_slow_trial_on_the_raw_clock_warns(run, tmp_path):
    path = submission(tmp_path, "idle", 'before("update_params")(lambda **_: time.sleep(0.03))')
    assert any("--time-scale auto" in text for text in run(submission=path, **steps(50)).warnings)


def test_evaluating_by_steps_repeats_exactly_also_through_a_kill(tmp_path):
    def evaluations(name, added="", **more):
        path = submission(tmp_path / name, "pytorch", added)
        result = train(
            "digits",
            "pytorch",
            tmp_path / name,
            submission=path,
            eval_every_steps=20,
            **steps(70),
            **more,
        )
        return [
            {k: v for k, v in row.items() if "/" in k or k == "global_step"} for row in rows(result)
        ]

    calm = evaluations("calm")
    assert [row["global_step"] for row in calm] == [1, 20, 40, 60, 70]
    assert evaluations("killed", fault(KILL, 47), max_restarts=1, checkpoint_every=1e-3) == calm
