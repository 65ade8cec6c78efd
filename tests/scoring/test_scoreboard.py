import csv
import json
import subprocess
import sys

import numpy as np
import pytest

from algoray.cli.score import score
from algoray.runner.errors import UsageError
from algoray.scoring.rank import profiles
from algoray.scoring.rank.scoring import score_folder
from algoray.scoring.show.scores_json import as_dict
from algoray.scoring.versions import Target, target_of
from tests.scoring.logs import official_studies, official_trial, our_trial
from tests.shared_files import ROOT


def scored(root, **options):
    return as_dict(score_folder(root, **options))


def said(result):
    return " ".join(result["warnings"] + result["notes"])


def test_a_score_is_the_area_under_the_profile():
    rng = np.random.default_rng(0)
    ratios_SW = rng.choice([*profiles.TAUS_T, *rng.uniform(1, 5, 100), np.inf], (200, 9))
    areas_S = np.trapezoid(profiles.profiles(ratios_SW), profiles.TAUS_T) / 3
    assert profiles.scores(ratios_SW, "published") == pytest.approx(areas_S, abs=1e-12)
    exact = profiles.scores(np.array([[1.0], [2.0], [4.0], [np.inf]]), "rules")
    assert exact == pytest.approx([1, 2 / 3, 0, 0])


def test_the_methods_pick_different_trials_and_the_difference_is_told(tmp_path):
    official_trial(tmp_path, "a/study_0/ogbg_jax/trial_1", 50.0, evaluations=2)
    official_trial(tmp_path, "a/study_0/ogbg_jax/trial_2", 45.0, evaluations=2)
    official_trial(tmp_path, "a/study_0/ogbg_jax/trial_3", 20.0, evaluations=3)
    published = scored(tmp_path, studies=1)
    assert (published["times"], published["steps"]) == ({"a": {"ogbg": 45}}, {"a": {"ogbg": 450}})
    assert "ogbg 20.0 s instead of 45.0 s" in said(published)
    assert scored(tmp_path, method="rules", studies=1)["times"] == {"a": {"ogbg": 20}}


@pytest.mark.parametrize(
    ("times_s", "ruleset", "published", "rules"),
    [
        ([10, None, 30], "self", 30, 30),
        ([10, 30], "self", 20, 30),
        ([10], "self", 10, None),
        ([10, 20, None, None], "self", None, None),
        ([12_000] * 3, "self", 12_000, 12_000),
        ([12_000] * 3, "external", 12_000, None),
    ],
)
def test_only_the_rules_count_missing_studies_and_budgets(
    tmp_path, times_s, ruleset, published, rules
):
    official_studies(tmp_path, "a", "ogbg", times_s)
    for method, want in (("published", published), ("rules", rules)):
        assert scored(tmp_path, ruleset=ruleset, method=method)["times"]["a"]["ogbg"] == want


def test_a_variant_bars_its_base_only_in_the_version_that_holds_it_out(tmp_path):
    for name, base_s, variant_s in (("a", 10, None), ("b", 20, 100), ("c", None, 1)):
        official_studies(tmp_path, name, "ogbg", [base_s] * 5)
        official_studies(tmp_path, name, "ogbg_model_size", [variant_s] * 5)
    for benchmark, want in (("0.5", [None, 1, None]), ("0.6", [1, 2, None])):
        ratios = scored(tmp_path, benchmark=benchmark)["ratios"]
        assert [ratios[name]["ogbg"] for name in "abc"] == want


def test_what_is_skipped_is_listed_and_changes_nothing(tmp_path):
    official_studies(tmp_path, "a", "ogbg", [10, 20, 30])
    strays = {
        "notes.txt": "x",
        "a/notes.txt": "x",
        "a/study_0/notes.txt": "x",
        "a/study_0/trial_1/eval_measurements.csv": "x",
        "a/study_0/ogbg_jax/trial_2/eval_measurements.csv": "",
        "a/study_0/ogbg_jax/trial_3/flags_0.json": "{}",
        "a/study_0/ogbg_jax/traces/x": "x",
        "a/study_0/ogbgg_jax/trial_1/eval_measurements.csv": "x",
    }
    for name, text in (strays | {".DS_Store": "", "a/.sweep/state.json": "{}"}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    result = scored(tmp_path)
    assert result["times"] == {"a": {"ogbg": 20}}
    assert len(result["skipped"]) == len(strays)
    assert "'ogbgg' is not a known workload" in said(result)
    assert "it is empty" in said(result)


def test_a_lone_partial_submission_is_told_what_is_missing(tmp_path):
    official_studies(tmp_path, "a", "wmt", [10, 20, 30])
    for root in (tmp_path, tmp_path / "a"):
        result = scored(root)
        assert result["scores"] == {"a": pytest.approx(1 / 9)}
        assert "missing 8 of 9 workloads" in said(result)
        assert "lone submission" in said(result)


def test_other_layouts_of_the_official_runner(tmp_path):
    official_trial(tmp_path, "flat/ogbg_jax/trial_1", 5.0)
    official_trial(tmp_path, "a/one/ogbg/trial_1", 10.0)
    official_trial(tmp_path, "a-2025-01-02-03-04-05/two/ogbg_jax/trial_1", 30.0)
    official_trial(tmp_path, "both/one/ogbg_jax/trial_1", 6.0)
    official_trial(tmp_path, "both/one/ogbg_pytorch/trial_1", 7.0)
    assert {name: times["ogbg"] for name, times in scored(tmp_path)["times"].items()} == {
        "flat": 5,
        "a": 20,
        "a-2025-01-02-03-04-05": 30,
        "both (jax)": 6,
        "both (pytorch)": 7,
    }


def test_development_workloads_are_scored_on_their_own_records(tmp_path):
    for name, times_s in (("a", [2.0, 4.0]), ("b", [6.0, 6.0])):
        for study, time_s in enumerate(times_s):
            our_trial(tmp_path, f"{name}/study_{study}/digits_jax/trial_1", time_s)
    result = scored(tmp_path, method="rules", reference="b")
    assert result["ruleset"] == "external"
    assert result["scores"] == pytest.approx({"a": 1, "b": 2 / 3})
    assert result["speedups"] == pytest.approx({"a": 2, "b": 1})
    assert result["intervals"] == {"a": [1, 1], "b": pytest.approx([1 / 3, 2.5 / 3])}
    assert "not an AlgoPerf score" in said(result)


@pytest.mark.parametrize("status", ["pruned", "failed", "unfinished"])
def test_a_record_without_measurements_leaves_its_study_open(tmp_path, status):
    for study, time_s in enumerate([2.0, 4.0]):
        our_trial(tmp_path, f"a/study_{study}/digits_jax/trial_1", time_s)
    last = our_trial(tmp_path, "a/study_2/digits_jax/trial_1", None, status=status, table=False)
    if status == "unfinished":
        (last / "result.json").unlink()
        (last / "config.json").write_text('{"ruleset": "external"}')
    result = scored(tmp_path)
    assert result["times"] == {"a": {"digits": 4}}
    assert status in said(result).lower()
    assert result["intervals"]["a"] is None
    assert result["not_final"] == {"a": ["digits"]}
    assert result["pruned"] == ({"a": ["digits"]} if status == "pruned" else {})


def test_a_tiny_run_never_competes_with_a_real_one(tmp_path):
    easy = Target("mean_average_precision", 0.1, True)
    tiny = {"target": easy, "config": {"size": "tiny"}, "departures": ["size: tiny"]}
    our_trial(tmp_path, "a/study_0/ogbg_jax/trial_1", 1.0, **tiny)
    bare = tmp_path / "a/study_0/ogbg_jax/trial_2"
    bare.mkdir()
    (bare / "result.json").write_text('{"format_version": 1, "status": "pruned"}')
    assert scored(tmp_path)["times"] == {"a": {"ogbg": 1}}
    our_trial(tmp_path, "b/study_0/ogbg_jax/trial_1", 50.0, target=target_of("ogbg"))
    result = scored(tmp_path)
    assert result["scores"] == {"b": pytest.approx(1 / 9), "a": 0}
    assert result["times"]["a"] == {"ogbg (tiny)": 1}
    assert result["departures"] == {"a": ["size: tiny"]}


def test_a_record_that_disagrees_with_its_measurements_is_told(tmp_path):
    our_trial(tmp_path, "a/study_0/digits_jax/trial_1", 2.0)
    our_trial(tmp_path, "a/study_0/digits_jax/trial_1", 1.0, table=False)
    assert "result.json gives a time of 1 s and the measurements 2 s" in said(scored(tmp_path))


def test_the_rulesets_are_scored_apart(tmp_path):
    our_trial(tmp_path, "a/study_0/digits_jax/trial_1", 2.0)
    our_trial(tmp_path, "b/study_0/digits_jax/trial_1", 1.0, config={"ruleset": "self"})
    with pytest.raises(UsageError, match="both rulesets"):
        scored(tmp_path)
    assert scored(tmp_path, ruleset="external")["scores"] == {"a": 1}


def test_a_run_is_ranked_among_the_published_times(tmp_path):
    official_studies(tmp_path, "muon", "ogbg", [1000, 1000, 1000])
    result = scored(tmp_path, against="leaderboard")
    assert len(result["published"]) == 17
    assert "muon (published)" in result["published"]
    assert result["scores"]["muon"] == pytest.approx(1 / 9)
    assert result["ratios"]["muon_torch"]["ogbg"] == pytest.approx(1.833, abs=1e-3)
    assert "not strictly comparable" in said(result)
    assert "MLCommons" in said(result)
    external = scored(tmp_path, against="leaderboard", ruleset="external", reference="lion")
    same = scored(tmp_path, against="leaderboard", reference="lion")
    assert external["relative_times"]["ademamix"] == same["relative_times"]["ademamix"]
    assert "only a guide" in said(external)


@pytest.mark.parametrize(
    ("folder", "options", "cause"),
    [
        ("nowhere", {}, "does not exist"),
        ("", {}, "Did you mean .*logs"),
        ("logs", {"reference": "nadam"}, "Did you mean 'nadamw'"),
        ("logs", {"against": "leaderboard", "benchmark": "0.6"}, "is of version 1.0"),
        ("logs", {"benchmark": "2.0"}, "--benchmark cannot be '2.0'"),
        ("logs", {"studies": 0}, "--studies cannot be 0"),
        ("logs", {"submissions": "nadam"}, "Did you mean 'nadamw'"),
        ("logs", {"workloads": "ogbgg"}, "Did you mean 'ogbg'"),
        ("logs", {"workload": "ogbg"}, "Did you mean 'workloads'"),
        ("logs", {"by": "examples", "ruleset": "external"}, "want of a batch size.*: nadamw"),
    ],
)
def test_bad_input_is_explained(tmp_path, folder, options, cause):
    official_studies(tmp_path / "logs", "nadamw", "ogbg", [10])
    with pytest.raises(UsageError, match=cause):
        scored(tmp_path / folder, **options)


def test_the_command_prints_tables_or_json_and_writes_the_official_files(tmp_path, capsys):
    root, out = tmp_path / "logs", tmp_path / "out"
    official_studies(root, "=[bold]a", "ogbg", [30, 30, 30])
    official_studies(root, "b", "ogbg", [60, 60, 60])
    official_studies(root, "b", "wmt", [None] * 3)
    score(str(root), reference="b", out=out)
    text = capsys.readouterr().out
    assert all(part in text for part in ("=[bold]a", "30.0 s (300)", "0.1111", "miss", "not run"))
    score(str(root), json=True)
    assert json.loads(capsys.readouterr().out)["times"]["b"] == {"ogbg": 60, "wmt": None}

    def table(name):
        return list(csv.reader((out / f"{name}.csv").read_text().splitlines()))

    assert table("time_to_targets") == [
        ["submission", "ogbg", "wmt"],
        ["'=[bold]a", "30.0", ""],
        ["b", "60.0", "inf"],
    ]
    assert float(table("scores")[2][1]) == pytest.approx(0.67172 / 9, abs=1e-6)
    assert table("speedups")[1][1] == "on 1 of 9 workloads: 2.000"
    assert float(table("speedups")[1][2]) == pytest.approx(2 ** (-1 / 9))
    assert table("performance_profile_score")[2][33:35] == ["0.0", str(1 / 9)]
    assert table("b_summary")[1][4:10] == ["True", "0.28098", "60.0", "60.0", "0.1", "52000"]


def test_scoring_needs_no_ray_framework_or_plotting(tmp_path):
    official_studies(tmp_path, "a", "ogbg", [10])
    script = (
        "import sys; "
        "sys.modules.update(dict.fromkeys(['ray', 'jax', 'torch', 'matplotlib'])); "
        "from algoray.cli.score import score; score(sys.argv[1])"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=ROOT, text=True)
    assert "10.0 s (100)" in output
