import json
import math

import pytest

from algoray.scoring.rank.scoring import score_folder
from algoray.scoring.show.scores_json import as_dict
from algoray.scoring.versions import VERSIONS, Target, target_of
from benchmarks.published_figures import figures
from tests.scoring.logs import official_studies, public
from tests.shared_files import shared

SETS = ["v0.5_external_tuning", "a100_self_tuning"]


@pytest.mark.parametrize("name", SETS)
@pytest.mark.slow
def test_the_published_method_reproduces_the_leaderboard(name):
    root, expected = public(name)
    got = as_dict(score_folder(root, reference=expected["reference"]))
    assert (got["benchmark"], got["ruleset"]) == (
        expected["benchmark_version"],
        expected["ruleset"],
    )
    assert got["scores"].keys() == expected["submissions"].keys()
    for submission, want in expected["submissions"].items():
        assert got["scores"][submission] == pytest.approx(want["official_code_score"], abs=1e-9)
        assert got["times"][submission] == pytest.approx(want["time_s"], abs=1e-6)
        assert got["ratios"][submission] == pytest.approx(want["ratio"], abs=1e-9)
        relative = got["relative_times"][submission]
        assert relative == pytest.approx(want["time_relative_to_reference"], abs=1e-9)
        for workload, studies in want["study_time_s"].items():
            assert got["study_times"][submission][workload] == pytest.approx(studies, abs=1e-6)
    changed = "lawa_ema scores 0.3431" if name == SETS[0] else "cautious_nadamw scores 0.2398"
    assert any(changed in warning for warning in got["warnings"])
    bare = sum(entry["reason"] == "no eval_measurements.csv" for entry in got["skipped"])
    assert bare == (181 if name == SETS[0] else 5)


@pytest.mark.parametrize("name", SETS)
def test_the_rules_method_follows_the_written_rules(name):
    root, expected = public(name)
    want = {key: value["score_written_rules"] for key, value in expected["submissions"].items()}
    assert score_folder(root, method="rules").scores == pytest.approx(want, abs=1e-9)


@pytest.mark.parametrize(
    ("method", "field"), [("published", "official_code_score"), ("rules", "score_written_rules")]
)
def test_the_shipped_times_give_the_published_scores(tmp_path, method, field):
    expected = json.loads(shared("leaderboard/expected.json").read_text())["a100_self_tuning"]
    want = {name: entry[field] for name, entry in expected["submissions"].items()}
    official_studies(tmp_path, "mine", "ogbg", [None] * 3)
    got = score_folder(tmp_path, against="leaderboard", method=method, studies=1).scores
    assert got == pytest.approx(want | {"mine": 0.0}, abs=1e-9)


def test_the_shipped_figures_are_those_of_the_logs():
    for path, content in figures(public(SETS[1])[0]).items():
        assert json.loads(path.read_text()) == content


def test_the_public_logs_are_scored_by_steps_and_by_examples():
    root = public(SETS[1])[0]
    steps, examples = (as_dict(score_folder(root, by=by)) for by in ("steps", "examples"))
    assert (steps["left_out"], examples["left_out"]) == ([], ["ademamix", "lion"])
    for name, workload, batch_size in (
        ("nadamw", "fastmri", 32),
        ("schedule_free_adamw_v2", "librispeech_conformer", 224),
        ("schedule_free_adamw_jax", "finewebedu_lm", 32),
    ):
        assert examples["examples"][name][workload] == steps["steps"][name][workload] * batch_size


def test_the_version_tables_hold_the_official_figures():
    sheet = json.loads(shared("spec/scoring_targets.json").read_text())["versions"]
    assert sheet.keys() == VERSIONS.keys()
    for name, want in sheet.items():
        version = VERSIONS[name]
        assert list(version.workloads) == want["base_workloads"]
        assert list(version.held_out) == list(want["held_out_workloads"])
        assert version.studies == want["studies"]
        for workload, facts in want["workloads"].items():
            metric = facts["metric"].removeprefix("validation/")
            higher = facts["direction"] == "max"
            assert target_of(workload) == Target(metric, facts["validation_target"], higher)
            assert version.step_hint(workload) == facts["step_hint"]
            assert version.budget_s(workload, "external") == facts["max_runtime_s"]
            longer_s = facts["max_runtime_s"] * want["self_tuning_budget_factor"]
            assert math.isclose(version.budget_s(workload, "self"), longer_s)
