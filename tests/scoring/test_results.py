"""Reading results in Python, as tables for a paper, and for handing in."""

import csv
import io
import json
import os

import pytest

import algoray
from algoray.cli.app import dispatch
from algoray.runner.errors import UsageError
from algoray.scoring.versions import Target, target_of
from tests.scoring.logs import (
    begun_trial,
    official_studies,
    official_trial,
    our_trial,
    pruned_trial,
    public,
    sweep_record,
)
from tests.shared_files import ROOT

AWKWARD = "=a_b & 5% | <i>{x}"


def test_results_load_as_tables_with_a_column_for_each_hyperparameter(tmp_path):
    point = {"rate": 1, "kind": "x", "steps": 3}
    our_trial(tmp_path, "a/study_0/digits_jax/trial_1", 3.0, point=point, config={"seed": 7})
    pruned_trial(tmp_path, "a/study_0/digits_jax/trial_2", 0)
    official_trial(tmp_path, "b/s/ogbg_jax/trial_1", None, point={"rate": 0.5, "kind": 2})
    trials, evaluations = algoray.load_results(tmp_path)
    wanted = {
        "status": ["reached", "pruned", "missed"],
        "seed": [7, None, None],
        "examples_to_target": [30 * 64, None, None],
        "rate": [1.0, None, 0.5],
        "kind": ['"x"', None, "2"],
        "hparams/steps": [3, None, None],
    }
    assert trials.select(list(wanted)).to_pydict() == wanted
    assert evaluations["trial"].unique().to_pylist() == trials["trial"].to_pylist()[::2]
    assert evaluations["global_step"].to_pylist()[:3] == [10, 20, 30]
    assert evaluations["validation/accuracy"].to_pylist()[2:4] == [0.96, None]
    assert evaluations["rate"].to_pylist() == [1.0] * 3 + [0.5] * 3
    assert algoray.load_results(tmp_path, workloads="ogbg").trials.num_rows == 1
    name = "a/study_0/digits_jax/trial_1"
    assert algoray.load_results(tmp_path / name).trials["trial"].to_pylist() == [name]


@pytest.mark.parametrize(
    "saved",
    [
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\n\n"),
        lambda text: text.replace("\n", "\n,,,\n"),
    ],
)
def test_a_file_saved_again_loads_the_same(tmp_path, saved):
    official_studies(tmp_path, "a", "ogbg", [10, 20])
    before = algoray.load_results(tmp_path)
    path = tmp_path / "a/study_0/ogbg_jax/trial_1/eval_measurements.csv"
    path.write_bytes(saved(path.read_text()).encode())
    assert algoray.load_results(tmp_path) == before
    path.write_text("score,validation/wer\n1,1\n")
    with pytest.warns(UserWarning, match="has no column validation/mean_average_precision"):
        assert algoray.load_results(tmp_path).trials.num_rows == 1


def test_the_public_logs_load_whole():
    trials, evaluations = algoray.load_results(public("a100_self_tuning")[0])
    assert (trials.num_rows, evaluations.num_rows) == (451, 12_591)
    assert trials["status"].to_pylist().count("reached") == 195


def test_short_runs_make_a_table_of_the_best_point_over_seeds(tmp_path, capsys):
    losses = {AWKWARD: {1: (0.30, 0.50), 2: (0.20, 0.90)}, "b": {1: (0.10, 0.30)}}
    for name, points in losses.items():
        for trial, values in points.items():
            for seed, loss in enumerate(values):
                where, target = f"{name}/study_{seed}/own_jax/trial_{trial}", Target("F", 0, False)
                folder = our_trial(tmp_path, where, None, target=target, point={"rate": trial})
                rows = f"global_step,score,validation/F\n1,1,{loss}\n2,2,1\n"
                (folder / "eval_measurements.csv").write_text(rows)
    dispatch(["score", str(tmp_path), "--format", "latex"])
    assert capsys.readouterr().out.splitlines()[3:7] == [
        r"submission & own: best F \\",
        r"\hline",
        r"b & 0.2000 $\pm$ 0.1414 (2) \\",
        r"=a\_b \& 5\% \textbar{} \textless{}i\textgreater{}\{x\} & 0.4000 $\pm$ 0.1414 (2) \\",
    ]
    result = algoray.score(tmp_path)
    assert r"| =a_b \& 5% \| \<i\>{x} | 0.4000 ± 0.1414 (2) |" in result.table("markdown")
    row = list(csv.DictReader(io.StringIO(result.table("csv"))))[1]
    assert (row["submission"], row["own best F"], row["own seconds"]) == (
        f"'{AWKWARD}",
        "0.4",
        "inf",
    )


def test_runs_at_other_batch_sizes_are_not_taken_for_seeds(tmp_path):
    for trial, size in enumerate((32, 32, 128), 1):
        where = f"a/study_0/digits_jax/trial_{trial}"
        our_trial(tmp_path, where, None, config={"batch_size": size})
    names = algoray.score(tmp_path)["best_metrics"]["a"]["digits"]["trials"]
    assert [name[-1] for name in names] == ["1", "2"]


def test_chosen_workloads_make_the_whole_score(tmp_path):
    for workload, time_s in (("ogbg", 10), ("wmt", None)):
        official_studies(tmp_path, "a", workload, [time_s] * 3)
    assert algoray.score(tmp_path, workloads="ogbg")["scores"] == {"a": 1}
    assert algoray.score(tmp_path, workloads=["ogbg", "fastmri"])["scores"] == {"a": 0.5}


def test_names_that_are_not_utf8_are_spelled_out(tmp_path, capsys):
    name, root = os.fsdecode(b"caf\xe9"), tmp_path / "logs"
    try:
        official_trial(root, f"{name}/{name}/ogbg_jax/trial_1", 10.0, point={name: name})
    except OSError:
        pytest.skip("this file system takes only UTF-8")
    (root / f"{name}.txt").touch()
    dispatch(["score", str(root), "--out", str(tmp_path / "csv")])
    dispatch(["status", str(root)])
    dispatch(["export", str(root), str(tmp_path / "export")])
    assert r"caf\xe9.txt" in capsys.readouterr().out
    assert r"caf\xe9" in algoray.report(root).read_text()
    assert algoray.load_results(root).trials["study"].to_pylist() == [r"caf\xe9"]


def test_an_export_holds_only_what_the_official_scorer_reads(tmp_path, capsys):
    root, out, real = tmp_path / "results", tmp_path / "out", {"target": target_of("ogbg")}
    hit = our_trial(root, "a/study_0/ogbg_jax/trial_1", 3.0, point={"rate": 1}, **real)
    our_trial(root, "a/study_0/ogbg_jax/trial_2", None, status="pruned", table=False, **real)
    begun_trial(root, "a/study_0/ogbg_jax/trial_3", **real)
    our_trial(root, "a/study_0/digits_jax/trial_1", 1.0)
    for unscored in ("mnist", "ogbg_model_size"):
        our_trial(root, f"a/study_0/{unscored}_jax/trial_1", 1.0, target=target_of(unscored))
    sweep_record(root, "a", "ogbg_jax", studies=1, trials=3)
    (root / "report.html").touch()
    table = hit / "eval_measurements.csv"
    table.write_text(table.read_text().replace(",", ";").replace(".", ","))
    dispatch(["export", str(root), "--out", str(out)])
    there = out / "logs/external_tuning/a/study_0/ogbg_jax/trial_1"
    files = [path for path in out.rglob("*") if path.is_file()]
    assert sorted(files) == [out / "NOTES.md", there / table.name, there / "hparams.json"]
    assert (there / table.name).read_text().endswith(",30,3,0.28098\n")
    said = capsys.readouterr().err
    assert "--resume --no-prune: a/study_0/ogbg_jax/trial_2" in said
    assert "--resume: a/study_0/ogbg_jax/trial_3" in said
    assert "does not know: digits" in said and "3 studies of 5 trials" in said
    for bad, cause in ((out, "not an empty folder"), (root / "x", "outside")):
        with pytest.raises(UsageError, match=cause):
            dispatch(["export", str(root), "--out", str(bad)])


def test_an_optimizers_file_is_not_exported_as_a_submission(tmp_path, capsys):
    config = {"submission": "my.py:MyAdam"}
    our_trial(tmp_path / "results", "my.MyAdam/study_0/digits_jax/trial_1", 1.0, config=config)
    dispatch(["export", str(tmp_path / "results"), str(tmp_path / "out")])
    assert not (tmp_path / "out/submissions").exists()
    assert "--from-optimizer my.py:MyAdam" in capsys.readouterr().err


@pytest.mark.slow
def test_a_real_sweep_is_scored_by_steps_loaded_and_exported_with_its_code(tmp_path, capsys):
    code, root, out = tmp_path / "mine" / "idle.py", tmp_path / "results", tmp_path / "out"
    code.parent.mkdir()
    code.write_text("import helper\n" + (ROOT / "tests/submissions/idle.py").read_text())
    code.with_name("helper.py").write_text("RATE = 1\n")
    space = {"rate": {"min": 0.01, "max": 1.0, "scaling": "log"}}
    options = {"in_process": True, "quiet": True, "studies": 1, "trials": 1, "max_steps": 2}
    algoray.sweep(
        "digits",
        "pytorch",
        code,
        search_space=space,
        target=0.99,
        out=root,
        set={"decay": 0.1},
        **options,
    )
    bounds = algoray.score(root, by="examples")["cost_bounds"]
    assert bounds == {"idle": {"digits": [2 * 64, None]}}
    assert algoray.load_results(root).evaluations["global_step"].to_pylist() == [1, 2]
    dispatch(["export", str(root), str(out)])
    there = out / "submissions/external_tuning/idle"
    assert (there / "submission.py").read_text() == code.read_text()
    assert (there / "helper.py").read_text() == "RATE = 1\n"
    space["decay"] = {"feasible_points": [0.1]}
    assert json.loads((there / "tuning_search_space.json").read_text()) == space
    assert "does not hold" not in capsys.readouterr().err
    next(root.rglob("hparams.json")).write_text('{"rate": 2, "decay": 0.1}')
    dispatch(["export", str(root), str(tmp_path / "again")])
    assert "does not hold the hyperparameters of idle/study_0" in capsys.readouterr().err


@pytest.mark.parametrize(
    "other", [{"seed": 0}, {"seed": 2, "max_steps": 9}, {"seed": 2, "budget": 9}]
)
def test_a_repeated_seed_or_a_longer_run_is_no_further_sample(tmp_path, other):
    for trial, config in enumerate(({"seed": 0}, {"seed": 1}, other), 1):
        our_trial(tmp_path, f"a/study_0/digits_jax/trial_{trial}", None, config=config)
    names = algoray.score(tmp_path)["best_metrics"]["a"]["digits"]["trials"]
    assert [name[-1] for name in names] == ["1", "2"]


def test_a_seed_that_ended_early_stays_with_its_point_when_the_others_get_more_steps(tmp_path):
    for seed, (most, ending) in enumerate([(100, "target"), *[(200, "max_steps")] * 2]):
        options = {"config": {"seed": seed, "max_steps": most}, "record": {"ended_by": ending}}
        our_trial(tmp_path, f"a/study_0/digits_jax/trial_{seed + 1}", None, **options)
    assert len(algoray.score(tmp_path)["best_metrics"]["a"]["digits"]["trials"]) == 3
