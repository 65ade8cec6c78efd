"""Only like is compared with like, and what a trial knows against itself reaches the reader."""

import csv
import io
import json
import random

import pytest

import algoray
from algoray.cli.app import dispatch
from algoray.runner.errors import UsageError
from algoray.runner.options.config import RunConfig
from algoray.runner.records.conditions import ROLES
from algoray.scoring.versions import Target, target_of
from algoray.trials.sweep.entrants import CompareConfig
from tests.scoring.logs import begun_trial, official_trial, our_trial, pruned_trial, sweep_record

GPU = {"devices": ["NVIDIA H100"] * 4, "nodes": 1}
FIGURES = (
    *("times", "steps", "examples", "lower_bounds", "study_times", "ratios", "best_metrics"),
    *("scores", "speedups", "speedup_bounds"),
)


def test_every_option_says_whether_it_is_a_condition():
    listed = [name for names in ROLES.values() for name in names]
    assert sorted(listed) == sorted(
        RunConfig.model_fields.keys() | CompareConfig.model_fields.keys()
    )


def limited(steps):
    record = {"ended_by": "max_steps", "steps": steps, "submission_time_s": steps / 10}
    return {"config": {"max_steps": steps}, "record": record}


def untrained(root, where, **options):
    record = {"steps_to_target": 1, "ended_by": "target"}
    return our_trial(root, where, 0.1, evaluations=1, record=record, **options)


def other_conditions(target):
    return {
        "size": {"config": {"size": "tiny"}},
        "synthetic": {"config": {"synthetic": True}},
        "data": {"departures": ["data: 1,513 train graphs, not 350,343"]},
        "target": {"target": Target(target.metric, target.value * 0.9, target.higher_is_better)},
        "budget": {"config": {"budget": 77}},
        "step_hint": {"config": {"step_hint": 300}},
        "max_steps": limited(5),
        "first_weights": {"config": {"init_from": "/elsewhere"}},
    }


def add_other(rng, root, where, workload):
    """Add a trial that differs in one condition or in its standing, and return in what."""
    usual = {"target": target_of(workload), "point": {"rate": rng.choice([1, 2, 3])}}
    time_s = rng.choice([None, rng.uniform(0.5, 2), rng.uniform(2, 50)])
    changes = other_conditions(usual["target"])
    kind = rng.choice([*changes, "clock", "hardware", "running", "failed", "gave_up", "void"])
    if kind in changes:
        our_trial(root, where, time_s, **usual | changes[kind])
    elif kind == "clock":
        scaled = {"config": {"time_scale": "auto"}, "record": {"time_scale": 9.0}}
        our_trial(root, where, time_s, **usual | scaled)
    elif kind == "hardware":
        our_trial(root, where, time_s, **usual, record={"hardware": GPU})
    elif kind == "running":
        begun_trial(root, where, age_s=rng.choice([1, 600]), **usual)
    elif kind == "failed":
        our_trial(root, where, None, status="failed", end_s=1.0, **usual)
    elif kind == "gave_up":
        record = {"submission_time_s": 1.0, "ended_by": "gave_up"}
        our_trial(root, where, None, status="pruned", end_s=1.0, record=record, **usual)
    else:
        untrained(root, where, **usual)
    return kind


@pytest.mark.parametrize("seed", range(40))
def test_no_figure_moves_for_unlike_trials_unless_it_gains_a_mark(tmp_path, seed):
    rng = random.Random(seed)
    workloads = rng.choice([["digits"], ["digits", "mnist"], ["ogbg"], ["ogbg", "wmt"]])
    for name in "ab":
        for workload in workloads:
            for study in range(3):
                for rate in (1, 2):
                    where = f"{name}/study_{study}/{workload}_jax/trial_{rate}"
                    time_s = rng.choice([None, rng.uniform(2, 50), rng.uniform(2, 50)])
                    our_trial(
                        tmp_path, where, time_s, target=target_of(workload), point={"rate": rate}
                    )
    by = rng.choice(["seconds", "steps", "examples"])
    options = {"by": by, "method": rng.choice(["published", "rules"]), "reference": "a"}
    before = algoray.score(tmp_path, **options)
    kinds = set()
    for number in range(3, rng.randint(4, 7)):
        workload = rng.choice(workloads)
        where = f"{rng.choice('abc')}/study_{rng.randrange(5)}/{workload}_jax/trial_{number}"
        kinds.add(add_other(rng, tmp_path, where, workload))
    if kinds & {"clock", "hardware"}:
        # A clock is a condition only where seconds are compared.
        with pytest.raises(UsageError, match="different clocks"):
            algoray.score(tmp_path, **options | {"by": "seconds"})
        return
    after = algoray.score(tmp_path, **options)

    def figures(scored, name):
        found = {key: scored[key].get(name) for key in FIGURES}
        for key in FIGURES[:7]:
            found[key] = {workload: found[key].get(workload) for workload in workloads}
        return found

    for name in "ab":
        gained = [m for m in after["marks"].get(name, ()) if m not in before["marks"].get(name, ())]
        if kinds <= other_conditions(target_of("digits")).keys():
            assert figures(after, name) == figures(before, name)
            assert after["intervals"][name] == before["intervals"][name]
            assert after["ranks"][by][name] == before["ranks"][by][name]
        elif figures(after, name) != figures(before, name):
            assert {mark["workload"] for mark in gained} & {*workloads}
            assert all(mark["mark"] in after.table("latex") for mark in gained)


@pytest.mark.parametrize("kind", other_conditions(target_of("ogbg")))
def test_only_the_benchmarks_own_conditions_count_against_the_leaderboard(tmp_path, kind):
    target = target_of("ogbg")
    options = {"target": target} | other_conditions(target)[kind]
    our_trial(tmp_path, "mine/study_0/ogbg_jax/trial_1", 0.5, **options)
    scored = algoray.score(tmp_path, against="leaderboard", workloads="ogbg", by="steps")
    assert "ogbg" not in scored["steps"]["mine"] and scored["not_ranked"] == ["mine"]
    assert "| mine | none | none | none | none | not run |" in scored.table("markdown")


def test_a_missing_test_split_changes_nothing_and_a_doubtful_split_is_marked(tmp_path):
    departures = {"a": "data: no test split", "b": "split: the order of its rows is unknown"}
    for name, departure in departures.items():
        where = f"{name}/study_0/criteo1tb_jax/trial_1"
        our_trial(tmp_path, where, 2.0, target=target_of("criteo1tb"), departures=[departure])
    scored = algoray.score(tmp_path, workloads="criteo1tb", studies=1)
    assert scored["times"] == {"a": {"criteo1tb": 2}, "b": {"criteo1tb": 2}}
    assert [mark["mark"] for mark in scored["marks"]["a"]] == ["marked rival", "departures"]
    for form in ("latex", "markdown", "csv"):
        assert "the order of its rows is unknown" in scored.table(form)
    dispatch(["export", str(tmp_path), str(tmp_path.parent / "doubtful")])
    assert "order of its rows" in (tmp_path.parent / "doubtful/NOTES.md").read_text()


def test_a_target_that_the_untrained_model_meets_is_no_result(tmp_path):
    untrained(tmp_path, "a/study_0/digits_jax/trial_1")
    our_trial(tmp_path, "b/study_0/digits_jax/trial_1", 2.0)
    scored = algoray.score(tmp_path)
    assert scored["times"] == {"b": {"digits": 2}, "a": {"digits": None}}
    assert "before it was trained" in scored.table("latex") and "a" not in scored["best_metrics"]
    trials = algoray.load_results(tmp_path).trials.to_pydict()
    assert (trials["standing"], trials["time_to_target_s"]) == (["void", "complete"], [None, 2])


def test_trials_cut_short_give_a_bound_and_no_miss(tmp_path):
    for study, time_s in enumerate([2.0, None, None]):
        options = limited(50) if time_s is None else {"config": {"max_steps": 50}}
        our_trial(tmp_path, f"a/study_{study}/digits_jax/trial_1", time_s, **options)
    our_trial(tmp_path, "b/study_0/digits_jax/trial_1", 3.0, config={"max_steps": 50})
    scored = algoray.score(tmp_path, by="steps")
    assert scored["cost_bounds"] == {"a": {"digits": [50, None]}}
    assert r"| \> 50 ? |" in scored.table("markdown") and "higher --max-steps" in scored.table()
    rows = list(csv.DictReader(io.StringIO(scored.table("csv"))))
    assert [row["digits steps"] for row in rows] == ["30.0", "> 50.0"]


def test_a_fixed_schedule_that_the_budget_ended_is_no_seed(tmp_path):
    for study, ended_by in enumerate(["max_steps", "max_steps", "budget"]):
        options = {"config": {"step_hint": 600}, "record": {"ended_by": ended_by}}
        our_trial(tmp_path, f"a/study_{study}/digits_jax/trial_1", None, **options)
    scored = algoray.score(tmp_path, by="steps")
    assert len(scored["best_metrics"]["a"]["digits"]["trials"]) == 2
    assert "out of time" in scored.table("latex")


def test_an_official_trial_with_a_limit_on_its_steps_is_cut_short(tmp_path):
    official_trial(tmp_path, "a/study_0/ogbg_jax/trial_1", 10.0)
    smoke = official_trial(tmp_path, "a/study_1/ogbg_jax/trial_1", None, end_s=0.5)
    (smoke / "flags_0.json").write_text('{"max_global_steps": 5}')
    assert algoray.score(tmp_path)["times"]["a"] == {"ogbg": 10, "ogbg (5 steps at most)": None}
    assert algoray.load_results(tmp_path).trials["standing"].to_pylist()[1] == "cut_short"


def test_repeats_are_seeds_and_are_exported_as_studies(tmp_path):
    root, out = tmp_path / "results", tmp_path / "out"
    for number, (seed, time_s) in enumerate([(0, 9.0), (1, 2.0), (2, 5.0), (1, 1.0)], 1):
        config = {"seed": seed, "ruleset": "self"}
        where = f"a/study_0/ogbg_jax/trial_{number}"
        our_trial(root, where, time_s, config=config, target=target_of("ogbg"))
    assert algoray.score(root)["times"] == {"a": {"ogbg": 5}}
    dispatch(["export", str(root), str(out)])
    assert algoray.score(out / "logs/self_tuning")["times"] == {"a": {"ogbg": 5}}


def test_a_repeated_point_stands_at_its_median_beside_other_points(tmp_path):
    for number, (rate, time_s) in enumerate([(1, 1.0), (1, 8.0), (1, 9.0), (2, 6.0)], 1):
        our_trial(tmp_path, f"a/study_0/digits_jax/trial_{number}", time_s, point={"rate": rate})
    assert algoray.score(tmp_path)["times"] == {"a": {"digits": 6}}


def test_examples_are_those_really_drawn(tmp_path):
    folder = our_trial(tmp_path, "a/study_0/digits_jax/trial_1", 2.0)
    rows = "global_step,batches_drawn,score,validation/accuracy\n10,30,1,0.5\n20,110,2,0.99\n"
    (folder / "eval_measurements.csv").write_text(rows)
    uncounted = {"submission_digests": {"": "f"}}
    our_trial(tmp_path, "b/study_0/digits_jax/trial_1", 2.0, record=uncounted)
    scored = algoray.score(tmp_path, by="examples")
    assert scored["examples"]["a"] == {"digits": 110 * 64}
    assert scored["lower_bounds"]["a"] == {"digits": 30 * 64}
    assert [mark["mark"] for mark in scored["marks"]["b"]] == ["examples assumed"]


def test_a_speedup_over_a_miss_is_a_bound_in_every_format(tmp_path):
    for name, time_s in (("good", 2.0), ("bad", None), ("worse", None)):
        our_trial(tmp_path, f"{name}/study_0/digits_jax/trial_1", time_s)
    scored = algoray.score(tmp_path, reference="bad")
    assert scored["speedups"] == {"bad": 1}
    assert scored["speedup_bounds"]["good"] == {
        "low": pytest.approx(30),
        "high": None,
        "workloads": 1,
    }
    assert r"& $\geq$ 30.000 &" in scored.table("latex")
    assert "≥ 30.000" in scored.table("csv") and "| unknown |" in scored.table("markdown")
    assert algoray.score(tmp_path, reference="good")["speedup_bounds"]["bad"]["low"] == 0


def test_a_given_up_study_makes_a_time_an_upper_bound(tmp_path):
    our_trial(tmp_path, "a/study_0/digits_jax/trial_1", 20.0, point={"rate": 1})
    pruned_trial(tmp_path, "a/study_0/digits_jax/trial_2", 8.0, "gave_up")
    assert "| ≤ 20.0 \\* |" in algoray.score(tmp_path).table("markdown")


def test_a_sweeps_objective_ranks_every_table_of_its_folder(tmp_path, capsys):
    objective = {"column": "validation/loss", "mode": "min", "at": "last"}
    for name, time_s, losses in (("quick", 1, (0.1, 0.5)), ("deep", 2, (0.4, 0.3))):
        sweep_record(tmp_path, name, "digits_jax", studies=1, trials=1, objective=objective)
        folder = our_trial(tmp_path, f"{name}/study_0/digits_jax/trial_1", time_s)
        rows = ["global_step,score,validation/accuracy,validation/loss"]
        rows += [f"{10 * s},{s},{0.99 * (s >= time_s)},{losses[s - 1]}" for s in (1, 2)]
        (folder / "eval_measurements.csv").write_text("\n".join([*rows, ""]))
    scored = algoray.score(tmp_path, by="steps")
    assert scored["ranks"]["objective"] == {"deep": 1, "quick": 2}
    assert scored.table("markdown").splitlines()[:3:2] == [
        "| submission | rank | digits: last loss | digits (steps) |",
        "| deep | 1 | 0.3000 (1) | 20 |",
    ]
    assert algoray.load_results(tmp_path).trials["objective_value"].to_pylist() == [0.3, 0.5]
    dispatch(["status", str(tmp_path), "--json"])
    assert [row["value"] for row in json.loads(capsys.readouterr().out)["trials"]] == [0.3, 0.5]
    page = algoray.report(tmp_path).read_text()
    assert "validation loss" in page and "<h2>Ranking" not in page


def test_warnings_reach_the_table_and_shared_departures_are_said_once(tmp_path):
    shared = "precision: bf16, not tf32"
    for name, warnings in (("a", ["The submission never read: lr."]), ("b", [])):
        where = f"{name}/study_0/digits_jax/trial_1"
        our_trial(tmp_path, where, 2.0, departures=[shared], record={"warnings": warnings})
    scored = algoray.score(tmp_path)
    assert list(scored["marks"]) == ["a"] and " ".join(scored["notes"]).count(shared) == 1
    printed = [line for line in scored.table("latex").splitlines() if line[0] != "%"]
    assert any("never read: lr" in line for line in printed)


def test_all_that_was_logged_loads(tmp_path):
    record = {"hyperparameters": {"learning_rate": 0.5, "beta": 0.9}}
    where = "a/study_0/digits_jax/trial_1"
    folder = our_trial(tmp_path, where, 2.0, point={"learning_rate": 0.5}, record=record)
    rows = "global_step,learning_rate,score,Grad Norm\n1,0.1,,\n2,0.2,,7\n2,,1.5,\n"
    (folder / "measurements.csv").write_text(rows)
    results = algoray.load_results(tmp_path)
    assert results.trials["learning_rate"].to_pylist() == [0.5]
    wanted = {"trial": [where] * 3, "learning_rate": [0.1, 0.2, None], "Grad Norm": [None, 7, None]}
    wanted["hparams/learning_rate"] = [0.5] * 3
    assert results.logged.select(list(wanted)).to_pydict() == wanted
