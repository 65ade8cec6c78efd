"""Sweeps of short runs: objectives, grids, seeds, several submissions, and growth."""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import algoray
from algoray.runner.errors import UsageError
from algoray.runner.options.search_space import parse_search_space
from algoray.runner.records import calibration
from algoray.runner.system.storage import Store
from algoray.trials.driver.layout import Node, choose_layout, side_by_side
from algoray.trials.folder.trial_folder import TrialFolder
from algoray.trials.sweep import points
from algoray.trials.sweep.config import SweepConfig
from tests.submitting import rows, submission

RATES = {"learning_rate": {"feasible_points": [1e-5, 1e-2]}}
SHORT = {
    "in_process": True,
    "quiet": True,
    "seed": 0,
    "eval_every_steps": 10,
    "framework": "pytorch",
}


def test_a_grid_over_seeds_compares_submissions_by_a_metric(say, tmp_path):
    (tmp_path / "rates.json").write_text(json.dumps(RATES))
    line = (
        "sweep digits --submission adamw --optimizer torch.optim.RMSprop --search-space rates.json "
        "--grid --seeds 2 --objective loss --set weight_decay=0 --step-hint 20"
        " --in-process --resume"
    )
    assert len([row for row in say(line).splitlines() if row.endswith("missed")]) == 8
    found = json.loads(say(f"{line} --json"))
    assert list(found["workloads"]) == ["adamw/digits", "torch.optim.RMSprop/digits"]
    best = found["workloads"]["adamw/digits"]
    assert best["best_hparams"] == {"learning_rate": 1e-2, "weight_decay": 0}
    assert best["best_value"] == pytest.approx(sum(row["value"] for row in found["table"][:2]) / 2)
    assert len({(t["study"], t["seed"]) for t in found["plan"]}) == 2


def test_a_resumed_sweep_grows_and_keeps_what_it_has(tmp_path):
    space = {"learning_rate": {"min": 1e-4, "max": 1e-2, "scaling": "log"}}

    def sweep(out, **shape):
        options = {"search_space": space, "stop_at_target": False, "resume": True, **SHORT, **shape}
        return algoray.sweep("digits", out=tmp_path / out, **options).trials

    (small,) = sweep("grown", studies=1, trials=1, max_steps=10)
    grown = sweep("grown", studies=2, trials=2, max_steps=20)
    assert grown[0].config["hparams"] == small.config["hparams"] and grown[0].preemption_count == 1
    assert len({t.config["hparams"]["learning_rate"] for t in grown}) == 4
    assert (
        grown[0].weights_digest
        == sweep("whole", studies=1, trials=1, max_steps=20)[0].weights_digest
    )
    assert [text for text in grown[0].departures if "max_steps" in text] == [
        "max_steps: ended after 20 steps at most"
    ]
    with pytest.raises(UsageError, match="trials was 2, not 1"):
        sweep("grown", studies=2, trials=1, max_steps=20)


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    st.booleans(),
    st.integers(0, 99),
    *[st.integers(1, 3)] * 2,
    *[st.integers(0, 2)] * 2,
    st.randoms(),
)
def test_growth_moves_no_begun_point_and_repeats_none(
    listed, seed, studies, trials, more_studies, more_trials, rng
):
    space = parse_search_space(
        [{"a": n} for n in range(5)] if listed else {"a": {"min": 0, "max": 1, "scaling": "linear"}}
    )
    begun = {
        k: v
        for k, v in points.dealt(space, studies, trials, seed, {}).items()
        if rng.random() < 0.7
    }
    grown = points.dealt(space, studies + more_studies, trials + more_trials, seed, begun)
    assert all(grown[place] == point for place, point in begun.items())
    assert len({(study * listed, point["a"]) for (study, _), point in grown.items()}) == len(grown)


def test_a_metric_that_the_workload_lacks_stops_the_sweep_at_its_first_evaluation(tmp_path):
    with pytest.raises(UsageError, match=r"Unknown metric of digits 'bleu'.*accuracy, loss"):
        algoray.sweep("digits", objective="bleu", out=tmp_path, **SHORT)


def test_a_miss_by_the_budget_has_train_and_test_figures_in_its_last_row(tmp_path):
    path = submission(tmp_path, "idle")
    options = {**SHORT, "eval_every_steps": None, "budget": 0.3, "eval_period": 0.05}
    result = algoray.run("digits", submission=path, out=tmp_path, **options)
    assert result.ended_by == "budget" and {"train/loss", "test/loss"} <= result.metrics.keys()
    assert "test/loss" not in rows(result)[0]


def test_set_wins_over_a_file_and_next_takes_a_free_number(say, tmp_path):
    (tmp_path / "point.yaml").write_text("learning_rate: 1\nweight_decay: 0.5\n")
    line = "run digits --framework pytorch --in-process --max-steps 1 --hparams point.yaml --json"
    results = [
        json.loads(say(f"{line} --set learning_rate=3e-3 --trial {n}")) for n in ("4", "next")
    ]
    assert results[1]["config"]["hparams"] == {"learning_rate": 0.003, "weight_decay": 0.5}
    assert (results[1]["config"]["trial"], results[1]["folder"][-8:]) == (5, "/trial_5")


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--set learning_rate", "NAME=VALUE"),
        ("--set learning_rate=0,003", "the text '0,003'"),
        ("--grid --set a=1 --seeds 2 --studies 2", "--seeds and --studies"),
        ("--objective speed", "--objective-mode"),
        ("--objective correct_answer", "--objective-mode"),
        ("--give-up", "--time-scale auto"),
        ("--give-up 0.5 --time-scale 2", "--give-up cannot be '0.5'"),
        ("--submission adamw --submission nadamw --name both", "share a folder"),
        ("--gpus-per-trial 0.5 --workers 2", "one worker"),
    ],
)
def test_bad_options_are_explained(flags, complaint, say):
    with pytest.raises(UsageError, match=complaint):
        say(f"sweep digits {flags}")


def test_a_dry_run_takes_its_expected_cost_from_the_calibration(say, tmp_path):
    line = "sweep ogbg --time-scale auto --dry-run --max-concurrent 2"
    assert "official pace for each card" in say(line)
    setting = SweepConfig(workloads="ogbg").model_dump(include=calibration.OPTIONS)
    figures = {"framework": "jax", "official_step_s": 0.2, "step_s": 0.05, "steps": 90}
    known = calibration.Calibration(setting=setting | {"workload": "ogbg"}, **figures)
    calibration.keep(str(tmp_path / "results"), known)
    found, quitting = (json.loads(say(f"{line} {more} --json")) for more in ("", "--give-up"))
    assert found["worst_case_gpu_hours"] == pytest.approx(3 * 4 * 1.5 * 11_303 / 4 / 3600)
    assert (
        quitting["expected_gpu_hours"] < found["expected_gpu_hours"] < found["worst_case_gpu_hours"]
    )
    assert "official pace" not in say(line)
    short = json.loads(say(f"{line} --step-hint 200 --json"))
    assert short["expected_gpu_hours"] == pytest.approx(3 * 4 * 200 * 11_303 / 52_000 / 4 / 3600)


def test_a_trial_far_behind_the_published_ones_is_given_up(tmp_path, monkeypatch):
    from algoray.scoring.versions import Target
    from algoray.trials.sweep import giving_up, scheduler

    # No envelope is published for `digits`.
    envelope = giving_up.Envelope(Target("accuracy", 0.96, True), (0.0,), (0.9,))
    monkeypatch.setattr(scheduler, "published_envelope", lambda _: envelope)
    options = {**SHORT, "eval_every_steps": None, "studies": 1, "time_scale": 15, "give_up": True}
    (trial,) = algoray.sweep(
        "digits", submission=submission(tmp_path, "idle"), out=tmp_path, **options
    ).trials
    assert (trial.status, trial.ended_by) == ("pruned", "gave_up") and trial.submission_time_s > 4.5


def test_small_trials_share_a_card():
    layout = choose_layout(
        SweepConfig(workloads="digits", framework="jax", gpus_per_trial=0.25), [Node(8, 2)]
    )
    assert (layout.devices, side_by_side(layout, [Node(8, 2)])) == (1, 8)


def test_help_begins_with_the_options_that_matter(say):
    text = say("run --help")
    first = text[text.index("Start here") : text.index("Hyperparameters and tuning")]
    assert "--optimizer" in first and "--frozen-after" not in first


def two_points(out, **more):
    options = {**SHORT, "seed": None, "studies": 1, "max_steps": 10, "objective": "loss", **more}
    space = [{"learning_rate": 1e-5}, {"learning_rate": 1e-2}]
    return algoray.sweep("digits", search_space=space, out=out, **options)


def test_a_short_list_leaves_no_trial_waiting_and_a_late_baseline_gets_the_same_seeds(tmp_path):
    first = two_points(tmp_path, submission="nadamw")
    assert algoray.load_results(tmp_path).trials["status"].to_pylist() == ["missed"] * 2
    both = two_points(tmp_path, submission=["adamw", "nadamw"], resume=True)
    assert [t["seed"] for t in both.plan] == [t["seed"] for t in first.plan] * 2


def test_a_sweep_never_overwrites_the_trial_that_it_starts_from(tmp_path):
    source = two_points(tmp_path).trials[1].folder
    with pytest.raises(UsageError, match="own folder"):
        two_points(tmp_path, init_from=source, overwrite=True)
    assert algoray.load_checkpoint(source).step == 10


def test_the_best_point_survives_what_happens_to_its_table(tmp_path):
    first = two_points(tmp_path, keep_checkpoints=0)
    (best,) = (t for t in first.trials if t.config["hparams"]["learning_rate"] == 1e-2)
    table = Path(best.folder) / "eval_measurements.csv"
    table.write_text(table.read_text().replace(",", ";").replace(".", ","))
    assert two_points(tmp_path, keep_checkpoints=0, resume=True).table == first.table
    table.unlink()
    with pytest.warns(UserWarning, match="has lost evaluations"):
        two_points(tmp_path, keep_checkpoints=0, resume=True)
    kept = two_points(tmp_path / "kept")
    for table in (tmp_path / "kept").rglob("eval_measurements.csv"):
        table.write_text("".join(table.read_text().splitlines(keepends=True)[:2]))
    assert two_points(tmp_path / "kept", resume=True).table == kept.table


def test_a_loss_that_is_not_a_number_is_told_from_an_empty_cell(tmp_path):
    table = "global_step,score,train/loss\n1,1,0.5\n2,2,\n3,3,nan\n4,4,0.1"
    (tmp_path / "eval_measurements.csv").write_text(table)
    found = TrialFolder(Store(tmp_path)).evaluations(whole_lines=True)
    assert [str(row.get("train/loss")) for row in found] == ["0.5", "None", "nan"]
