"""`algoray compare` as a user runs it, on real trials."""

import json
import math
import re
import shutil
import statistics
import subprocess
from pathlib import Path

import pytest

import algoray as api
from algoray.runner.errors import UsageError
from tests.launch import algoray

SHORT = ("digits", "--framework", "pytorch", "--step-hint", 40, "--objective", "validation/loss")
SHORT += ("--seeds", 3, "--seed", 7, "--in-process")
OWN = """
import torch

def Low(params, lr=2e-5, betas=(0.9, 0.999), weight_decay=0.0):
    return torch.optim.AdamW(params, lr=lr, betas=betas, weight_decay=weight_decay)

def Timid(params, lr=1e-3):
    return torch.optim.SGD(params, lr=min(lr, 1e-2))
"""
ALIKE = ("one_minus_beta1=0.1", "beta2=0.99", "weight_decay=0.01", "warmup_factor=0.1")
ALIKE += ("warmup_start=0", "dropout_rate=0", "label_smoothing=0")


def compare(folder, *arguments):
    return json.loads(algoray("compare", *arguments, "--json", cwd=folder).stdout)


def trials_in(root):
    """Return what each trial was given and what it ended with, read without algoray."""
    found = []
    for path in sorted(Path(root).glob("*/study_*/*/trial_*/result.json")):
        result = json.loads(path.read_text())
        config = result["config"]
        found.append(
            {
                "name": path.parts[-5],
                "is_tuning": config["study"] == 0,
                "seed": config["seed"],
                "steps": result["steps"],
                "batch_size": result["batch_size"],
                "point": config["hparams"],
                "loss": result["metrics"].get("validation/loss"),
            }
        )
    return found


@pytest.fixture(scope="module")
def beaten(tmp_path_factory):
    """`adamw` against a baseline that cannot go fast."""
    folder = tmp_path_factory.mktemp("beaten")
    (folder / "own.py").write_text(OWN)
    arguments = (*SHORT, "--submission", "adamw", "--baseline", "own.py:Timid", "--trials", 6)
    return folder, arguments, compare(folder, *arguments)


@pytest.mark.release
def test_a_default_that_is_far_too_low_is_tuned_away(tmp_path):
    (tmp_path / "own.py").write_text(OWN)
    fixed = [word for each in ALIKE for word in ("--set", each)]
    found = compare(tmp_path, *SHORT, "--optimizer", "own.py:Low", *fixed)
    (name,) = found["differences"]
    assert (tmp_path / "results" / name).is_dir()
    rates = [found["best_hparams"][each]["learning_rate"] for each in (name, "adamw")]
    assert abs(math.log10(rates[0] / rates[1])) < 0.34
    assert found["differences"][name]["low"] <= 0 <= found["differences"][name]["high"]
    assert "could have been missed" in found["verdicts"][name] and not found["caveats"]


@pytest.mark.slow
def test_tuning_is_equal_and_only_fresh_paired_seeds_give_the_figures(beaten):
    folder, _, found = beaten
    trials, baseline = trials_in(folder / "results"), found["baseline"]
    tuning = [trial for trial in trials if trial["is_tuning"]]
    assert [sum(t["name"] == name for t in tuning) for name in ("adamw", baseline)] == [6, 6]
    finals = {
        name: {
            t["seed"]: t["loss"]
            for t in trials
            if t["name"] == name and not t["is_tuning"] and t["steps"] == 40
        }
        for name in ("adamw", baseline)
    }
    assert finals["adamw"].keys() == finals[baseline].keys() and len(finals["adamw"]) == 3
    assert not finals["adamw"].keys() & {trial["seed"] for trial in tuning}
    mean = statistics.fmean(finals["adamw"][s] - finals[baseline][s] for s in finals["adamw"])
    assert found["differences"]["adamw"]["mean"] == pytest.approx(mean)
    assert found["differences"]["adamw"]["high"] < 0
    assert found["at_an_edge"][baseline] == ["learning_rate"]
    # The baseline never catches up, so its longest schedule is a bound.
    assert {t["steps"] for t in trials if t["name"] == baseline} == {40, 80, 160}
    assert found["speedups"]["adamw"]["steps"] == {"value": None, "at_least": 4, "at_most": None}


@pytest.mark.slow
def test_the_folder_the_score_and_the_report_name_the_same_winner(beaten):
    folder, arguments, found = beaten
    before = trials_in(folder / "results")
    assert compare(folder, *arguments, "--resume") == found
    assert trials_in(folder / "results") == before
    again = api.compare(folder / "results", pdf=folder / "figures")
    assert again["comparisons"] == found["comparisons"]
    assert "adamw is better than" in again.table("latex")
    assert "adamw is better than" in api.report(folder / "results").read_text()
    assert api.score(folder / "results").table().splitlines()[2].split("|")[1].strip() == "adamw"
    figures = list((folder / "figures").glob("*.pdf"))
    widths = [float(re.search(rb"MediaBox \[ 0 0 ([\d.]+)", f.read_bytes())[1]) for f in figures]
    assert len(figures) == 2 and all(225 <= points <= 255 for points in widths)


@pytest.mark.release
def test_a_comparison_that_its_cap_stops_gives_no_verdict_and_resumes_to_the_same(beaten, tmp_path):
    _, arguments, whole = beaten
    (tmp_path / "own.py").write_text(OWN)
    stopped = compare(tmp_path, *arguments, "--max-gpu-hours", 1e-4)
    assert stopped["stopped_by"] == "--max-gpu-hours"
    assert all(gap["mean"] is None for gap in stopped.get("differences", {}).values())
    resumed = compare(tmp_path, *arguments, "--resume")
    assert all(resumed[name] == whole[name] for name in ("differences", "best_hparams"))


@pytest.mark.slow
def test_each_batch_size_is_compared_apart_and_each_value_of_an_ablation_has_a_row(tmp_path):
    space = {"batch_size": [32, 128], "beta2": [0.9, 0.999], "width": [8]}
    space = {name: {"feasible_points": values} for name, values in space.items()}
    (tmp_path / "space.json").write_text(json.dumps(space))
    options = ("--search-space", "space.json", "--group-by", "beta2", "--trials", 2)
    found = compare(tmp_path, *SHORT, *options)
    assert len(found["comparisons"]) == 2 and "differences" not in found
    for comparison in found["comparisons"].values():
        assert sorted(comparison["values"]) == ["adamw beta2=0.9", "adamw beta2=0.999"]
    short = [t for t in trials_in(tmp_path / "results") if t["is_tuning"]]
    assert {(t["batch_size"], t["steps"]) for t in short} == {(32, 80), (128, 20)}
    # Another baseline keeps the rows.
    other = api.compare(tmp_path / "results", baseline="adamw beta2=0.999")["comparisons"]
    assert [c["values"] for c in other.values()] == [
        c["values"] for c in found["comparisons"].values()
    ]
    trial = next((tmp_path / "results").glob("*/study_0/*/trial_1"))
    assert {p.shape[0] for p in api.load_checkpoint(trial).params.values()} == {8, 10}
    assert "validation/loss" in algoray("eval", trial, "--json").stdout


@pytest.mark.release
def test_a_new_set_is_tuned_anew_and_a_name_that_was_never_searched_is_marked(tmp_path):
    space = {"weight_decay": {"min": 1e-3, "max": 1, "scaling": "log"}}
    options = {"framework": "pytorch", "step_hint": 5, "seeds": 2, "trials": 2, "in_process": True}
    options |= {"search_space": space, "out": tmp_path, "quiet": True, "objective": "loss"}
    api.compare("digits", submission="nadamw", **options)
    again = api.compare("digits", submission="nadamw", set={"beta2": 0.9}, resume=True, **options)
    tuning = [trial["point"] for trial in trials_in(tmp_path) if trial["is_tuning"]]
    assert sum("beta2" in point for point in tuning) == 4 == sum(again["tuning_trials"].values())
    assert "weight_decay" in again["at_an_edge"]["adamw"]
    api.compare("digits", submission="nesterov", overwrite=True, **options)
    assert "different values for --set" in " ".join(api.compare(tmp_path)["caveats"])


@pytest.mark.release
def test_a_resumed_grid_gains_values_and_its_folder_is_analysed_as_less_fair(tmp_path):
    def sweep(rates, *more):
        space = {"learning_rate": {"feasible_points": rates}}
        (tmp_path / "rates.json").write_text(json.dumps(space))
        entrants = ("--submission", "adamw", "--submission", "nesterov")
        options = ("--search-space", "rates.json", "--grid", *entrants, *more)
        return algoray("sweep", *SHORT, *options, cwd=tmp_path, check=False)

    assert sweep([0.01]).returncode == 0
    before = trials_in(tmp_path / "results")
    assert sweep([0.001, 0.01], "--resume").returncode == 0
    after = trials_in(tmp_path / "results")
    assert len(after) == 2 * len(before) and all(trial in after for trial in before)
    assert "only a --grid may gain values" in sweep([0.001], "--resume").stderr
    caveats = " ".join(compare(tmp_path, "results")["caveats"])
    assert "also judge it" in caveats and "at the edge" in caveats


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "nothing to compare with adamw"),
        ({"submission": "muon", "max_steps": 5}, "does not take --max-steps"),
        ({"submission": "muon", "baseline": "adanw"}, "Did you mean.*adamw"),
        ({"submission": "muon", "group_by": "beta2"}, "would make no rows"),
        ({"submission": "muon", "search_space": ["moun=a.json"]}, "Did you mean.*muon"),
        ({"submission": "muon", "search_space": [{"width": 20}]}, "width cannot be 20"),
        ({"submission": "muon", "search_space": [{"batch_size": 0.5}]}, "positive whole number"),
        ({"submission": "muon", "search_space": [{"momentum": 0.9}]}, "adamw: .*momentum"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(options, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        api.compare("chars", out=tmp_path / "results", in_process=True, **options)
    assert not list(tmp_path.iterdir())


def test_a_dry_run_counts_the_trials_and_writes_nothing(tmp_path):
    plan = api.compare("ogbg", submission="muon", seeds=4, dry_run=True, out=tmp_path / "results")
    assert plan["trials"] == [2 * (5 + 4), 2 * (30 + 4) + 3 * 4]
    assert 0 < plan["gpu_hours"][0] < plan["gpu_hours"][1] and not list(tmp_path.iterdir())


@pytest.mark.release
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("framework", ["jax", "pytorch"])
def test_chars_tells_muon_adamw_and_sgd_apart(framework, tmp_path):
    entrants = ("--submission", "muon", "--submission", "nesterov", "--framework", framework)
    found = compare(tmp_path, "chars", *entrants, "--seed", 1, "--in-process")["differences"]
    assert found["muon"]["high"] < 0 < found["nesterov"]["low"]


@pytest.mark.release
def test_the_latex_compiles_with_any_name(beaten, tmp_path):
    if not shutil.which("pdflatex"):
        pytest.skip("pdflatex is not installed")
    folder, _, _ = beaten
    shutil.copytree(folder / "results", tmp_path / "results")
    (tmp_path / "results/adamw").rename(tmp_path / r"results/a_b & 100% #1 {$x^2$} \end")
    tables = [api.compare(tmp_path / "results").table("latex")]
    tables.append(api.score(tmp_path / "results").table("latex"))
    body = "\n\n".join(tables)
    page = rf"\documentclass{{article}}\begin{{document}}{chr(10)}{body}\end{{document}}"
    (tmp_path / "page.tex").write_text(page)
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "page.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stdout
