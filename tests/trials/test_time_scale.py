"""Benchmark seconds, and runs that repeat exactly, on real trials."""

import json

import pytest

import algoray
from algoray.launch.run import plan_trial
from algoray.runner.errors import UsageError
from algoray.runner.options.config import RunConfig
from algoray.trials.worker import calibrating, pace
from tests.launch import interrupted, steps, train
from tests.submitting import KILL, fault, notes, rows, submission


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setattr(pace, "_SHORTEST_BLOCK_S", 0.005)

    def go(framework="pytorch", **options):
        usual = {"in_process": True, "quiet": True, "seed": 1, "device": "cpu", "out": tmp_path}
        return algoray.run("digits", framework, **usual | options)

    return go


def test_a_calibration_is_checked_at_each_start_and_replaced_once_it_is_stale(run, tmp_path):
    options = {"eval_every_steps": 5, **steps(10)}
    first = run(time_scale="auto", **options)
    (file,) = (tmp_path / ".calibration").iterdir()
    kept = json.loads(file.read_text())
    assert first.time_scale == 30 / 4000 / kept["step_s"] and kept["setting"]["processors"]
    assert first.conditions.clock.checked

    file.write_text(json.dumps(kept | {"step_s": 1000.0}))
    second = run(name="second", time_scale="auto", **options)
    assert second.time_scale == 30 / 4000 / json.loads(file.read_text())["step_s"] > 1e-3

    interrupted(first, after_step=5)
    with pytest.raises(UsageError, match="time_scale was 'auto'"):
        run(resume=True, time_scale="off", **options)
    assert run(resume=True, **options).conditions.clock.kind == "calibrated"


def machine(step_s, slow_steps=()):
    """Return what times the steps of a machine whose listed steps are 20 times slower."""
    taken = []

    def mean_s(count):
        numbers = range(len(taken), len(taken) + count)
        taken.extend(numbers)
        return sum(step_s * (20 if n in slow_steps else 1) for n in numbers) / count

    return mean_s, taken


@pytest.mark.parametrize("slow_steps", [range(25), range(0, 200, 20), (0, 1, 40, 41, 42, 70)])
def test_a_few_slow_steps_do_not_throw_a_calibration(slow_steps):
    assert pace.measure(machine(0.05, slow_steps)[0]).step_s == pytest.approx(0.05)


@pytest.mark.parametrize(("now_s", "found_s"), [(0.102, 0.1), (0.11, 0.11), (0.05, 0.05)])
def test_a_check_is_short_unless_the_pace_has_moved(now_s, found_s):
    mean_s, taken = machine(now_s)
    assert pace.measure(mean_s, pace.Pace(0.1, 0.01, 90)).step_s == pytest.approx(found_s)
    assert (len(taken) < 40) == (found_s != now_s)


@pytest.mark.parametrize(
    ("options", "clock"),
    [
        ({"workload": "ogbg"}, "auto"),
        ({"workload": "ogbg", "time_scale": "off"}, "off"),
        ({"workload": "ogbg", "size": "tiny"}, "off"),
        ({"workload": "mnist"}, "off"),
    ],
)
def test_benchmark_seconds_are_the_default_for_a_scored_workload_at_full_size(options, clock):
    assert plan_trial(RunConfig(**options)).config.time_scale == clock


@pytest.mark.parametrize("framework", ["jax", "pytorch"])
def test_only_compilation_is_free(run, tmp_path, framework):
    compiled = {"jax": "jax.jit(slow)(1.0)", "pytorch": "torch.compile(abs_, backend=slow)(one)"}
    added = f"""
import {"jax" if framework == "jax" else "torch; one = torch.ones(1)"}
def abs_(x):
    return x.abs()
def slow(traced, *_):
    time.sleep(0.6)
    return traced
@before("update_params")
def work(global_step, **_):
    if global_step == 0:
        {compiled[framework]}
        time.sleep(0.2)
"""
    path = submission(tmp_path, "idle", added)
    result = run(framework, submission=path, time_scale=10, **steps(1))
    charged_s = result.submission_time_s / 10
    assert 0.2 <= charged_s <= result.raw_submission_time_s - 0.6


@pytest.mark.release
@pytest.mark.parametrize("framework", ["jax", "pytorch"])
def test_two_workers_calibrate_and_compile_for_free(framework, tmp_path):
    result = train("digits", framework, tmp_path, 2, time_scale="auto", **steps(10))
    assert result.conditions.clock.checked and result.conditions.clock.devices == "2 x cpu"
    charged_s = result.submission_time_s / result.time_scale
    assert (charged_s < 0.9 * result.raw_submission_time_s) == (framework == "jax")


def test_a_result_records_its_conditions_its_standing_and_the_examples_drawn(run, tmp_path):
    twice = 'before("data_selection")(lambda workload, queue, *_: next(queue))'
    path = submission(tmp_path, "pytorch", twice)
    first = run(submission=path, eval_every_steps=5, target=0.3, max_steps=500)
    assert first.examples_to_target == 2 * first.steps_to_target * first.batch_size
    assert (first.standing, first.conditions.length.max_steps) == ("complete", 500)

    options = {"name": "warm", "init_from": first.folder, "eval_every_steps": 2, **steps(4)}
    warm = run(**options)
    assert (warm.standing, warm.conditions.first_weights) == ("cut_short", first.weights_digest)
    interrupted(warm, after_step=2)
    assert run(resume=True, **options).conditions == warm.conditions
    assert algoray.Result.read(warm.folder).conditions == warm.conditions
    assert run(name="trivial", target=0.001).standing == "void"


def test_rows_and_results_keep_the_raw_seconds(run):
    result = run(time_scale=8, eval_every_steps=10, target=0.5, **steps(20))
    first, second, last = rows(result)
    assert first["score"] == pytest.approx(8 * first["raw_submission_time"])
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
    ("options", "step_s", "effect"),
    [
        ({}, 0.6, "fewer steps"),
        ({}, 0.22, None),
        ({}, 0.05, "more steps"),
        ({"time_scale": 2}, 0.6, None),
        ({"step_hint": 300}, 0.6, None),
        ({"workload": "digits"}, 0.6, None),
    ],
)
def test_a_raw_pace_far_from_the_official_one_is_named_where_it_matters(options, step_s, effect):
    said, config = [], RunConfig(**{"workload": "ogbg", "time_scale": "off"} | options)
    check = calibrating.PaceCheck(plan_trial(config), 0, said.append)
    for step in range(0, 2000, 50):
        check.observe(step, step * step_s + 60 * bool(step))
    assert [effect in text for text in said] == ([True] if effect else [])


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
