"""What a partial run may claim, and the replay that judges its estimates."""

import csv
import io
import json
import math
import random
import shutil
import subprocess
import sys

import pytest

import algoray
from algoray.cli.app import dispatch
from algoray.runner.errors import UsageError
from algoray.scoring.rank import faults, leaderboard
from algoray.scoring.rank.families import families
from algoray.scoring.rank.scoring import score_folder
from algoray.scoring.rank.times import group_times
from algoray.scoring.versions import VERSIONS, target_of
from benchmarks.estimate_replay import read_logs, replay
from tests.scoring.logs import begun_trial, official_studies, official_trial, our_trial, public
from tests.shared_files import ROOT

VERSION = VERSIONS["1.0"]
CALIBRATED = {"config": {"ruleset": "self", "time_scale": "auto"}, "record": {"time_scale": 0.5}}


def ours(root, workload, times_s, name="mine", write=our_trial):
    """Write self-tuning studies in benchmark seconds."""
    options = {"target": target_of(workload), "budget_s": VERSION.budget_s(workload, "self")}
    for study, time_s in enumerate(times_s):
        where = f"{name}/study_{study}/{workload}_jax/trial_1"
        write(root, where, time_s, **options, **CALIBRATED)


@pytest.fixture
def weekend(tmp_path):
    ours(tmp_path, "fastmri", [1200, 1300, 1500])
    ours(tmp_path, "ogbg", [3000, 3400])
    ours(tmp_path, "criteo1tb", [None, None])
    return tmp_path


@pytest.mark.parametrize("seed", range(12))
def test_the_bounds_always_hold_the_final_score_and_place(seed, tmp_path):
    rng = random.Random(seed)
    ruleset, method = ("self", "external")[seed % 2], ("published", "rules")[seed // 2 % 2]
    workloads = rng.sample(VERSION.workloads, 3)
    trials = [
        (f"{name}/study_{study}/{workload}_jax/trial_{number}", VERSION.budget_s(workload, ruleset))
        for name in ["a", "b"][: rng.randint(1, 2)]
        for workload in workloads
        for study in range(3)
        for number in range(1, 6 if ruleset == "external" else 2)
    ]
    rng.shuffle(trials)
    options = {"against": "leaderboard", "workloads": workloads, "ruleset": ruleset}
    hits, seen = 0.7 if ruleset == "self" else 0.25, []
    # A submission that has run nothing is not in the folder, so each begins at once.
    trials = [*{where[0]: (where, s) for where, s in trials}.values(), *trials]
    trials = list(dict.fromkeys(trials))
    looks = {*rng.sample(range(2, len(trials)), 3), len(trials) - 1}
    for count, (where, budget_s) in enumerate(trials):
        if count in looks:
            seen.append(score_folder(tmp_path, method=method, **options).outlooks)
        time_s = budget_s * rng.uniform(0.05, 1) if rng.random() < hits else None
        official_trial(tmp_path, where, time_s, evaluations=rng.randint(2, 5), end_s=budget_s)
    final = score_folder(tmp_path, method=method, **options)
    assert not final.outlooks and any(seen)
    for name, outlook in (item for outlooks in seen for item in outlooks.items()):
        (row,) = (row for row in final.entrants if row.name == name)
        (low, high), (best, worst) = outlook.possible.score, outlook.possible.place
        assert low - 1e-12 <= row.score <= high + 1e-12 and best <= row.rank <= worst
        assert all(a <= row.results[w].cost <= b for w, (a, b) in outlook.ranges.items())
        lower, upper = outlook.estimate.score_interval
        assert low - 1e-12 <= lower <= outlook.estimate.score <= upper <= high + 1e-12


def test_the_bounds_are_reached(weekend):
    possible = algoray.score(weekend, against="leaderboard")["partial"]["mine"]["possible"]
    untouched = set(VERSION.workloads) - {"fastmri", "ogbg", "criteo1tb"}
    for end, time_s in enumerate((None, 3.0)):
        ours(weekend, "ogbg", [3000, 3400, time_s])
        for workload in untouched:
            ours(weekend, workload, [time_s] * 3)
        final = algoray.score(weekend, against="leaderboard")
        assert final["partial"] == {}
        assert final["scores"]["mine"] == pytest.approx(possible["score"][end])
        assert final["ranks"]["seconds"]["mine"] == possible["place"][1 - end]


@pytest.mark.slow
def test_every_format_keeps_the_three_claims_apart(weekend, tmp_path_factory, capsys):
    ours(weekend, "wmt", [None], write=begun_trial)
    scored = algoray.score(weekend, against="leaderboard")
    claims = scored["partial"]["mine"]
    assert claims["settled"] == {"criteo1tb": None, "fastmri": 1300}
    assert claims["possible"]["costs"]["ogbg"] == [3000, 3400]
    assert scored["scores"]["mine"] < claims["estimate"]["median"] < claims["possible"]["score"][1]
    guess = f"about {claims['estimate']['median']:.2f}"
    out = tmp_path_factory.mktemp("out")
    dispatch(["score", str(weekend), "--against", "leaderboard", "--out", str(out)])
    page = algoray.report(weekend, against="leaderboard", workloads="fastmri,ogbg,wmt").read_text()
    for text in (capsys.readouterr().out, scored.table("markdown"), scored.table("latex"), page):
        places = [text.index(title) for title in ("Settled", "Still possible", "Estimate, not")]
        assert places == sorted(places) and " so far" in text
        assert text is page or (text.count(guess) == 1 and text.index(guess) > places[-1])
    assert 'id="estimate-by-hours"' in page and page.count('-main"') > 17
    (row,) = (r for r in csv.DictReader(io.StringIO(scored.table("csv"))) if r["estimate_median"])
    assert (row["rank"], float(row["score"])) == ("", scored["scores"]["mine"])
    for path in out.iterdir():
        assert "estimate" not in path.read_text()
        assert str(claims["estimate"]["median"]) not in path.read_text()


def test_a_rank_that_another_s_trials_may_change_is_open_in_the_csv_too(tmp_path):
    workloads = ["fastmri", "ogbg"]
    for workload in workloads:
        ours(tmp_path, workload, [3000] * 3, name="whole")
    ours(tmp_path, "fastmri", [1000] * 3, name="begun")
    scored = algoray.score(tmp_path, against="leaderboard", workloads=workloads)
    assert "| whole | open |" in scored.table("markdown")
    rows = {row["submission"]: row for row in csv.DictReader(io.StringIO(scored.table("csv")))}
    assert rows["whole"]["rank"] == rows["whole"]["rank_by_seconds"] == ""
    assert float(rows["whole"]["score"]) == scored["scores"]["whole"]


def test_better_results_raise_the_estimate(tmp_path):
    ours(tmp_path / "good", "ogbg", [2000])
    ours(tmp_path / "poor", "ogbg", [None])
    good, poor = (
        algoray.score(tmp_path / name, against="leaderboard")["partial"]["mine"]["estimate"]
        for name in ("good", "poor")
    )
    assert good["median"] > poor["median"] + 0.05 and good["median_place"] < poor["median_place"]


@pytest.mark.parametrize("write", [ours, lambda root, w, s: official_studies(root, "mine", w, s)])
@pytest.mark.parametrize("workload", ["imagenet_resnet", "librispeech_conformer"])
def test_where_a_machine_made_the_published_trials_miss_the_interval_is_wide(
    workload, write, tmp_path
):
    write(tmp_path, "ogbg", [5000] * 3)
    scored = algoray.score(tmp_path, against="leaderboard", workloads=["ogbg", workload])
    estimate = scored["partial"]["mine"]["estimate"]
    assert estimate["interval"][1] - estimate["interval"][0] > 0.45
    assert estimate["doubtful"] == [workload]


def test_the_step_times_show_the_known_faults():
    times = group_times(leaderboard.published_group(), "published")
    found = faults.on_another_machine(times, VERSION)
    for name, results in times.items():
        slow = "librispeech" if results["ogbg"].trials[0].framework == "jax" else "imagenet"
        large = {w for w in results if w.startswith(("librispeech", "imagenet"))}
        assert {w for w in large if (name, w) in found} >= {w for w in large if slow in w}
        assert not {(name, "ogbg"), (name, "wmt"), (name, "finewebedu_lm")} & found


def test_families_are_found_by_name_or_by_results():
    def sizes(costs):
        found = list(families(costs).values())
        return sorted(map(found.count, set(found)))

    assert sizes(dict.fromkeys(leaderboard.published_names(), ())) == [1, 1, 2, 4, 4, 5]
    costs = {"team_1": [1, 2, 3, math.inf], "team_2": [1, 2, 3.1, math.inf], "team_3": [1, 2, 3, 4]}
    assert sizes(costs) == [1, 2]


def test_the_published_results_need_no_trial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    alone = algoray.score(against="leaderboard")
    assert len(alone["published"]) == len(alone["scores"]) == 17 and not alone["partial"]
    page = algoray.report(against="leaderboard", workloads="ogbg,wmt")
    assert "schedule_free_adamw_v2" in page.read_text() and 'id="curves-steps"' in page.read_text()
    assert algoray.score(tmp_path, against="leaderboard") == alone
    with pytest.raises(UsageError, match="does not exist"):
        algoray.score("typo", against="leaderboard")
    with pytest.raises(UsageError, match="--against leaderboard"):
        algoray.score()


def made_up_logs(root, version):
    rng = random.Random(0)
    for number in range(6):
        speed = rng.uniform(0.3, 0.9)
        for workload in ("fastmri", "ogbg", "wmt", "imagenet_vit"):
            budget_s = VERSIONS[version].budget_s(workload, "self")
            for study in range(3):
                share = speed * rng.uniform(0.8, 1.4)
                where = f"entry{number}/study_{study}/{workload}_jax/trial_1"
                official_trial(root, where, share * budget_s if share < 1 else None, end_s=budget_s)


def test_the_replay_keeps_to_its_share_and_ends_at_the_true_score(tmp_path):
    made_up_logs(tmp_path, "0.6")
    group = read_logs(tmp_path)
    some, whole = replay(group, 0.2), replay(group, 1.0)
    assert (some["benchmark"], some["families"]) == ("0.6", 6) and some["share_used"] > 0.1
    assert all(row["hours"] <= 0.2 * row["logged_hours"] for row in some["submissions"].values())
    assert (whole["place_error"], whole["coverage"], whole["interval_width"]) == (0, 1, 0)


def test_the_replay_sees_no_trial_that_it_has_not_paid_for(tmp_path):
    made_up_logs(tmp_path, "1.0")
    budget_s = VERSION.budget_s("imagenet_vit", "self")

    def judged(time_s):
        for study in range(3):
            where = f"entry0/study_{study}/imagenet_vit_jax/trial_1"
            shutil.rmtree(tmp_path / where)
            official_trial(tmp_path, where, time_s, end_s=budget_s / 2)
        return replay(read_logs(tmp_path, "1.0"), 0.1)["submissions"]["entry0"]

    hit, missed = judged(budget_s / 2), judged(None)
    assert hit["trials"] and "imagenet_vit" not in hit["trials"] and hit["score"] > missed["score"]
    assert all(hit[key] == missed[key] for key in ("trials", "estimated_score", "interval"))


@pytest.mark.parametrize(("share", "most_error"), [(0.05, 2), (0.33, 1)])
@pytest.mark.parametrize(
    "name", ["a100_self_tuning", pytest.param("v0.5_external_tuning", marks=pytest.mark.release)]
)
@pytest.mark.slow
def test_a_share_of_the_hours_tells_the_place(name, share, most_error):
    command = [sys.executable, ROOT / "benchmarks/estimate_replay.py", public(name)[0], "--json"]
    found = json.loads(subprocess.check_output([*command, "--share", str(share)]))
    assert found["place_error"] <= most_error and found["coverage"] >= 0.8
    assert found["share_used"] <= share


def test_what_has_yet_to_run_gives_no_interval_no_peer_and_no_rank_to_another(weekend):
    for workload in VERSION.workloads:
        ours(weekend, workload, [100, 100, 100], name="whole")
    found = algoray.score(weekend, against="leaderboard")
    assert found["intervals"]["mine"] is None and "mine" not in found["cannot_be_told_apart"]
    row = next(line for line in found.table().splitlines() if "| whole" in line)
    assert "open" in row
