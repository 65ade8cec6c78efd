"""Whole trials: what they train on, what they charge, and what they leave."""

import hashlib
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest

import algoray
from algoray.runner.errors import TrialError
from tests.launch import steps, train
from tests.submitting import FRAMEWORKS, fault, notes, rows, submission

SEEING = """
@before("update_params")
def _(batch, **_):
    targets = batch["targets"]
    parts = [shard.data for shard in getattr(targets, "addressable_shards", [])] or [targets]
    note([label for part in parts for label in part.tolist()])
"""


@pytest.mark.parametrize(
    ("framework", "layouts"),
    [
        pytest.param("jax", [(1, 1), (2, 1), (2, 2), (2, 2)], marks=pytest.mark.slow),
        ("pytorch", [(1, 1), (2, 1), (2, 1)]),
    ],
)
def test_any_layout_sees_the_same_batches_and_a_repeat_the_same_weights(
    framework, layouts, tmp_path
):
    path, results, batches = submission(tmp_path, framework, SEEING), [], []
    for number, (workers, devices) in enumerate(layouts):
        options = {"submission": path, "devices_per_worker": devices, "seed": 0, **steps(20)}
        results.append(train("digits", framework, tmp_path / str(number), workers, **options))
        by_rank = [notes(path, rank) for rank in range(workers)]
        batches.append(
            [[x for part in parts for x in part] for parts in zip(*by_rank, strict=True)]
        )
    assert len(batches[0]) == 20 and all(seen == batches[0] for seen in batches)
    for name in ("train/loss", "validation/loss", "test/loss", "validation/accuracy"):
        values = [result.metrics[name] for result in results]
        assert values == pytest.approx([values[0]] * len(values), abs=1e-5)
    assert results[-1].weights_digest == results[-2].weights_digest


DELAYS = """
from algoray.runner import evaluation
from algoray.runner.checkpoint import checkpoints

def slow(seconds):
    return lambda *args, **kwargs: time.sleep(seconds)

def prepare_for_eval(optimizer_state, current_param_container, model_state, **_):
    time.sleep(0.25)
    return optimizer_state, current_param_container, model_state

def slowed(owner, name, seconds):
    own = getattr(owner, name)
    setattr(owner, name, lambda *args: (time.sleep(seconds), own(*args))[1])

time.sleep(0.5)
before("init_optimizer_state")(slow(2))
before("data_selection")(slow(0.1))
before("update_params")(slow(0.2))
before("data_selection")(lambda *_: note(time.time()))
slowed(evaluation.Evaluator, "__call__", 0.4)
slowed(checkpoints.Checkpoints, "save", 0.7)
"""


@pytest.mark.parametrize(
    ("framework", "workers"), [pytest.param("jax", 1, marks=pytest.mark.slow), ("pytorch", 2)]
)
def test_known_delays_land_on_the_right_clocks_which_add_up(framework, workers, tmp_path):
    path = submission(tmp_path, "idle", DELAYS)
    result = train(
        "digits", framework, tmp_path, workers, submission=path, eval_every_steps=4, **steps(4)
    )
    wall_s = (Path(result.folder) / "checkpoint_4/manifest.json").stat().st_mtime - notes(path)[0]
    assert result.submission_time_s >= 4 * 0.3 + 2 * 0.25
    assert result.eval_time_s >= 3 * 0.4
    assert result.logging_time_s >= 2 * 0.7
    # With each clock at least what it is owed, a sum that is right leaves none too much.
    total_s = result.submission_time_s + result.eval_time_s + result.logging_time_s
    assert total_s == pytest.approx(wall_s, abs=0.3)
    assert result.submission_time_s < 4 * 0.3 + 2 * 0.25 + 0.7


def run(tmp_path, **options):
    options = {"framework": "pytorch", "seed": 0, "device": "cpu", **options}
    return algoray.run("digits", in_process=True, out=tmp_path / "out", quiet=True, **options)


def test_a_trial_reaches_its_target_and_leaves_the_official_files(tmp_path):
    point = {"learning_rate": 0.005}
    result = run(tmp_path, ruleset="external", hparams=point, eval_period=0.05, wandb=True)
    trial = tmp_path / "out/nadamw/study_0/digits_pytorch/trial_1"
    assert algoray.Result.read(trial) == result and result.status == "reached"
    assert json.loads((trial / "hparams.json").read_text()) == point
    first, *_, last = evaluations = rows(result)
    assert (first["global_step"], last["score"]) == (1, result.time_to_target_s)
    assert last == result.metrics and last["validation/num_examples"] == 270
    assert [row["validation/accuracy"] >= 0.96 for row in evaluations].count(True) == 1
    assert "test/loss" in last and "test/loss" not in first
    assert set(rows(result, "measurements.csv")[-1]) == {"score", "global_step", "preemption_count"}
    assert len(list(trial.glob("checkpoint_*"))) == 2 and list(trial.glob("events.out.tfevents.*"))
    assert b"validation/accuracy" in next(trial.glob("wandb/offline-*/*.wandb")).read_bytes()
    assert [text.partition(":")[0] for text in result.departures] == ["hardware", "eval_period"]
    assert result.peak_host_bytes > 1e7 and result.versions["torch"]


def test_budgets_and_departures(tmp_path):
    path = submission(tmp_path, "idle")
    assert run(tmp_path / "a", max_steps=1).budget_s == 45
    result = run(
        tmp_path, submission=path, budget=0.2, precision="float32", size="tiny", synthetic=True
    )
    assert (result.status, result.ended_by, result.budget_s) == ("missed", "budget", 0.2)
    kinds = {text.partition(":")[0] for text in result.departures}
    assert kinds == {"hardware", "budget", "precision", "size", "data", "compile_cache"}
    assert result.submission_sha256 == hashlib.sha256(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_precision_is_tf32_unless_turned_off(framework, tmp_path):
    asking = {
        "jax": "jax.config.jax_default_matmul_precision",
        "pytorch": "torch.get_float32_matmul_precision()",
    }
    added = f"from algoperf import spec\nimport jax, torch\nnote({asking[framework]})"
    path = submission(tmp_path, "idle", added)
    for precision in ("tf32", "float32"):
        run(
            tmp_path / precision,
            framework=framework,
            submission=path,
            precision=precision,
            max_steps=1,
        )
    assert (
        notes(path)
        == {"jax": ["tensorfloat32", "float32"], "pytorch": ["high", "highest"]}[framework]
    )


def test_nan_is_a_divergence_and_the_result_stays_valid_json(tmp_path):
    spoil = fault("next(_['current_param_container'].parameters()).data.fill_(float('nan'))", 2)
    result = run(tmp_path, submission=submission(tmp_path, "pytorch", spoil), eval_period=1e-6)
    assert (result.status, result.steps, result.time_to_target_s) == ("diverged", 3, None)
    assert math.isnan(rows(result)[-1]["validation/loss"])
    assert "NaN" not in (Path(result.folder) / "result.json").read_text()


def test_an_error_in_evaluation_is_an_error(tmp_path):
    path = submission(tmp_path, "idle", fault("_['workload'].predict = lambda *_: 1 / 0", 0))
    with pytest.raises(TrialError, match="ZeroDivisionError"):
        run(tmp_path, submission=path)


@pytest.mark.parametrize("workers", [1, 2])
def test_a_bug_shows_its_own_traceback_is_not_retried_and_is_recorded(workers, tmp_path):
    path = submission(tmp_path, "pytorch", fault("raise RuntimeError('my bug')", 3, workers - 1))
    with pytest.raises(TrialError) as caught:
        train("digits", "pytorch", tmp_path, workers, submission=path, max_restarts=3)
    frames = [line for line in str(caught.value).splitlines() if line.startswith("  File")]
    assert frames and all(str(path) in line for line in frames)
    result = algoray.Result.read(tmp_path / "mine/study_0/digits_pytorch/trial_1")
    assert (result.status, result.steps, result.preemption_count) == ("failed", 1, 0)
    assert result.error.endswith("RuntimeError: my bug")


def test_out_of_memory_says_what_to_change(tmp_path):
    path = submission(tmp_path, "pytorch", fault("torch.empty(1 << 50)", 0))
    with pytest.raises(TrialError, match="--batch-size"):
        run(tmp_path, submission=path)


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_profile_writes_a_trace_and_splits_the_time(framework, tmp_path):
    path = submission(tmp_path, "idle", 'before("update_params")(lambda **_: time.sleep(0.02))')
    result = run(tmp_path, framework=framework, submission=path, profile=True, **steps(20))
    assert any(file.stat().st_size for file in Path(result.folder).glob("traces/**/*.json*"))
    assert result.phases_s["update_params"] >= 0.4 > result.phases_s["prepare_for_eval"]


@pytest.mark.slow
def test_in_process_imports_no_ray_and_json_is_all_that_is_printed(tmp_path):
    added = 'print("chatter"); os.system("echo more")\nassert not {"ray", "jax"} & set(sys.modules)'
    path = submission(tmp_path, "pytorch", added)
    flags = f"run digits --submission {path} --in-process --seed -5 --max-steps 2 --json"
    done = subprocess.run(
        [sys.executable, "-m", "algoray", *flags.split()],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    assert (printed["status"], printed["config"]["seed"]) == ("missed", -5)
    assert "chatter" in done.stderr and "(target 0.96)" in done.stderr
