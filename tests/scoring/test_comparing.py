"""Measures, lower bounds, and what may be ranked together."""

import pytest

import algoray
from algoray.runner.errors import UsageError
from algoray.scoring.versions import Target, target_of
from tests.scoring.logs import official_studies, our_trial

AUTO = {"config": {"time_scale": "auto"}, "record": {"time_scale": 3.0}}
GPU = {"devices": ["NVIDIA H100"] * 4, "nodes": 1, "processor": "Xeon"}


def said(result):
    return " ".join(result["warnings"] + result["notes"])


def pair(root, first, second, workload="digits"):
    target = {"target": target_of(workload)} if workload != "digits" else {}
    our_trial(root, f"a/study_0/{workload}_jax/trial_1", 2.0, **first | target)
    our_trial(root, f"b/study_0/{workload}_jax/trial_1", 4.0, **second | target)


def test_each_measure_has_its_own_winner(tmp_path):
    pair(tmp_path, {"record": {"batch_size": 256}}, {})
    assert algoray.score(tmp_path, by="steps")["ranks"] == {"steps": {"a": 1, "b": 2}}
    result = algoray.score(tmp_path, by="examples", method="rules", reference="a")
    assert result["examples"] == {"b": {"digits": 40 * 64}, "a": {"digits": 20 * 256}}
    assert result["lower_bounds"]["b"] == {"digits": 27 * 64}
    assert result["scores"] == pytest.approx({"b": 1, "a": 2 / 3})
    assert result["speedups"]["b"] == pytest.approx(2)


@pytest.mark.parametrize(("evaluations", "tied"), [(2, False), (1, True), (10, False)])
def test_submissions_within_one_evaluation_cannot_be_told_apart(tmp_path, evaluations, tied):
    pair(tmp_path, {}, {"evaluations": evaluations})
    result = algoray.score(tmp_path)
    assert result["lower_bounds"]["b"]["digits"] == pytest.approx(4 - 4 / evaluations)
    assert result["cannot_be_told_apart"] == ({"a": ["b"], "b": ["a"]} if tied else {})
    assert result["overlaps"] == ({"digits": [["a", "b"]]} if tied else {})
    assert ("a cannot be told apart from b" in said(result)) == tied


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        ({}, AUTO, "different clocks: benchmark seconds for b; raw seconds for a"),
        ({}, {"record": {"hardware": GPU}}, "1 x cpu for a; raw seconds on 4 x NVIDIA H100"),
        ({}, {"record": {"hardware": {"devices": ["cpu"], "processor": "M1"}}}, "M1 for b"),
        (
            {"record": {"hardware": GPU}},
            {"record": {"hardware": GPU | {"earlier_devices": [["A100"]]}}},
            "H100 after 1 x A100 for b",
        ),
        ({}, {"departures": ["shared_gpu: 0.25"]}, "a shared card for b"),
        (AUTO, AUTO | {"record": {"time_scale": 30.0}}, "unchecked calibration of 30 for b"),
        (
            AUTO,
            {"config": {"time_scale": 1}, "record": {"time_scale": 1}},
            "--time-scale of 1 for b",
        ),
    ],
)
def test_unlike_seconds_are_refused_and_their_steps_compared(tmp_path, first, second, cause):
    pair(tmp_path, first, second)
    for command in (algoray.score, algoray.report):
        with pytest.raises(UsageError, match=f"{cause}.*--by steps"):
            command(tmp_path)
    assert list(algoray.score(tmp_path, by="steps")["scores"]) == ["a", "b"]
    assert algoray.score(tmp_path, submissions=["b"])["scores"] == {"b": 1}
    assert "not comparable" in algoray.score(tmp_path, allow_mixed=True).table("latex")


def test_benchmark_seconds_compare_across_hardware(tmp_path):
    pair(tmp_path, AUTO, AUTO | {"record": {"time_scale": 0.2, "hardware": GPU}})
    result = algoray.score(tmp_path)
    assert result["ranks"] == {"seconds": {"a": 1, "b": 2}}
    assert "benchmark seconds" in said(result) and "different hardware" in said(result)


def test_mended_faults_and_other_targets_are_kept_apart(tmp_path):
    pair(tmp_path / "faults", {}, {"config": {"official_faults": "fix"}}, "fastmri")
    times = algoray.score(tmp_path / "faults")["times"]
    assert times == {"a": {"fastmri": 2}, "b": {"fastmri (faults fixed)": 4}}
    mixed = algoray.score(tmp_path / "faults", allow_mixed=True)
    assert mixed["times"]["b"] == {"fastmri": 4} and "not comparable" in mixed.table("markdown")
    pair(tmp_path / "targets", {}, {"target": Target("accuracy", 0.5, True)})
    result = algoray.score(tmp_path / "targets")
    assert result["times"] == {"a": {"digits": 2}, "b": {"digits (target 0.5)": 4}}
    assert "ranked apart" in said(result)


def test_each_version_of_the_code_is_a_submission(tmp_path):
    for study, (time_s, code) in enumerate([(2.0, "a"), (4.0, "a"), (9.0, "b")]):
        record = {"submission_sha256": code * 64}
        our_trial(tmp_path, f"x/study_{study}/digits_jax/trial_1", time_s, record=record)
    result = algoray.score(tmp_path)
    assert result["times"] == {
        "x (code aaaaaaaa)": {"digits": 3},
        "x (code bbbbbbbb)": {"digits": 9},
    }
    assert "2 versions of its code" in said(result)
    our_trial(tmp_path, "x/study_2/digits_jax/trial_1", 9.0, record=record | {"format_version": 1})
    result = algoray.score(tmp_path)
    assert result["times"] == {"x": {"digits": 4}}
    assert "could not be checked that they all ran the same code" in said(result)


def test_raw_seconds_get_no_rank_among_the_published_seconds(tmp_path):
    where, options = "a/study_0/ogbg_jax/trial_1", {"against": "leaderboard", "workloads": "ogbg"}
    our_trial(tmp_path, where, 2.0, target=target_of("ogbg"))
    result = algoray.score(tmp_path, **options)
    assert (result["by"], result["ranks"]["examples"]["a"]) == ("examples", 1)
    assert "a" not in result["ranks"]["seconds"] and "--time-scale auto" in said(result)
    with pytest.raises(UsageError, match="did not run in benchmark seconds"):
        algoray.score(tmp_path, by="seconds", **options)
    our_trial(tmp_path, where, 2.0, target=target_of("ogbg"), **AUTO)
    result = algoray.score(tmp_path, **options, submissions="a,lion")
    assert result["ranks"] == {"seconds": {"a": 1, "lion": 2}, "examples": {"a": 1}}
    assert "for want of a batch size or a count of the batches drawn: lion" in said(result)


def test_unsound_published_results_are_marked(tmp_path):
    official_studies(tmp_path, "mine", "ogbg", [1000] * 3)
    result = algoray.score(tmp_path, against="leaderboard", by="steps")
    assert list(result["unsound"]["muon"]) == ["librispeech_conformer", "librispeech_deepspeech"]
    assert list(result["unsound"]["muon_torch"]) == ["imagenet_resnet", "imagenet_vit"]
    assert "mine" not in result["unsound"]
    assert "| miss ! |" in result.table("markdown")


def test_a_scale_given_by_hand_is_not_passed_off_as_calibrated(tmp_path):
    first, second = (
        {"config": {"time_scale": scale}, "record": {"time_scale": scale}} for scale in (1, 5)
    )
    pair(tmp_path, first, second, "ogbg")
    result = algoray.score(tmp_path, against="leaderboard", workloads="ogbg", by="examples")
    assert "a, b did not run in benchmark seconds" in said(result)
    assert "a" in result["ranks"]["examples"] and "a" not in result["ranks"]["seconds"]
    alone = algoray.score(tmp_path, submissions="a")
    assert "given by hand" in said(alone) and "official pace" not in said(alone)


def test_a_crash_after_the_target_takes_the_batch_size_of_any_sibling(tmp_path):
    our_trial(tmp_path, "a/study_0/digits_jax/trial_1", 2.0)
    lacking = {"status": "failed", "record": {"batch_size": None}}
    our_trial(tmp_path, "a/study_1/digits_jax/trial_1", 2.0, **lacking)
    assert algoray.score(tmp_path, by="examples")["examples"] == {"a": {"digits": 20 * 64}}


@pytest.mark.parametrize(
    ("last", "time_s", "warning"),
    [
        ("0.", None, "cut short and was left out"),
        ("0.1", 20, "may be cut short"),
        ("0.1\n", 20, ""),
    ],
)
def test_a_last_cell_that_may_be_cut_never_meets_the_target_in_silence(
    tmp_path, last, time_s, warning
):
    folder = tmp_path / "a/study_0/librispeech_deepspeech_jax/trial_1"
    folder.mkdir(parents=True)
    rows = f"global_step,score,validation/wer\n1,10,0.9\n2,20,{last}"
    (folder / "eval_measurements.csv").write_text(rows)
    result = algoray.score(tmp_path, workloads="librispeech_deepspeech")
    assert result["times"]["a"]["librispeech_deepspeech"] == time_s
    assert warning in said(result) and ("cut short" in said(result)) == bool(warning)


def test_a_seed_that_ran_again_in_another_study_counts_once(tmp_path):
    for study, (seed, time_s) in enumerate([(0, 25), (0, 25), (0, 25), (1, 30), (2, 40)]):
        our_trial(tmp_path, f"a/study_{study}/digits_jax/trial_1", time_s, config={"seed": seed})
    assert algoray.score(tmp_path)["times"]["a"]["digits"] == 30
