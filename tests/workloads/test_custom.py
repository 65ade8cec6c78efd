"""Workloads of the user's own, and reading any workload's batches."""

import json
import pickle
import subprocess
import sys

import numpy as np
import pytest

import algoray
from algoray.algorithms.starter import write_workload
from algoray.runner.spec import ForwardPassMode
from algoray.workloads.custom import loading
from tests import launch
from tests.launch import steps

both = pytest.mark.parametrize("framework", ["jax", "pytorch"])
REGRESSION = """
import algoray, numpy as np
from flax import linen
from torch import nn

class Jax(linen.Module):
    @linen.compact
    def __call__(self, x, train, dropout_rate):
        x = linen.BatchNorm(use_running_average=not train)(linen.Dense(4, name="z")(x))
        return linen.Dense(1, name="a")(linen.Dropout(dropout_rate, deterministic=not train)(x))

class Torch(nn.Module):
    def __init__(self):
        super().__init__()
        self.z, self.bn, self.a = nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)

    def forward(self, x, dropout_rate):
        return self.a(nn.functional.dropout(self.bn(self.z(x)), dropout_rate))

x = np.random.default_rng(0).normal(size=(70, 3))
WORKLOAD = algoray.CustomWorkload(
    name="line", data=lambda _: dict.fromkeys(["train", "validation"], (x, x[:, :1])),
    torch_model=Torch, jax_model=Jax, loss="squared_error",
    metrics={"error": lambda outputs, targets: abs(outputs - targets)},
    target_metric="error", higher_is_better=False, target=0.1,
    budget_s=9, eval_period_s=9, step_hint=60, batch_size=16,
)
"""


@pytest.fixture(autouse=True)
def no_workload_is_remembered(monkeypatch):
    monkeypatch.setattr(loading, "_known", {})


def run(workload, framework, out, **options):
    return algoray.run(
        str(workload), framework, in_process=True, out=out, seed=0, quiet=True, **options
    )


@pytest.mark.slow
@both
def test_a_model_with_statistics_dropout_and_a_metric_of_its_own_trains(framework, tmp_path):
    (file := tmp_path / "mine.py").write_text(REGRESSION)
    point = {"learning_rate": 0.05, "dropout_rate": 0.0}
    result = run(file, framework, tmp_path, hparams=point, **steps(60))
    assert (result.workload, result.metrics["validation/num_examples"]) == ("line", 70)
    assert result.metrics["validation/error"] < 0.5
    assert any(text.startswith("workload: your own") for text in result.departures)
    workload = algoray.load_workload(str(file), framework)
    outputs = {
        name.partition(".")[0] for name in workload.param_shapes if workload.is_output_params(name)
    }
    assert outputs == {"a"}


@both
def test_batches_feed_the_model_and_cover_a_split_once(framework):
    workload, key = algoray.load_workload("digits", framework), np.zeros(2, np.uint32)
    batches = list(workload.batches("validation", 100))
    assert [float(batch["weights"].sum()) for batch in batches] == [100, 100, 70]
    params, state = workload.init_model_fn(key)
    batch = next(workload.batches("train"))
    logits, _ = workload.model_fn(params, batch, state, ForwardPassMode.EVAL, key, False)
    assert workload.loss_fn(batch["targets"], logits)["n_valid_examples"] == 64
    with pytest.raises(algoray.UsageError, match="Did you mean 'validation'"):
        workload.batches("valid")


def test_a_process_that_is_sent_the_origin_needs_no_file(tmp_path):
    (file,) = write_workload(tmp_path / "spirals.py")
    sent = pickle.dumps(loading.find_origin(str(file)))
    file.unlink()
    code = "import pickle, sys; pickle.load(sys.stdin.buffer); "
    code += "from algoray.workloads.registry import find_facts; "
    code += "print(find_facts('spirals').dataset.open(None).examples('train'))"
    assert subprocess.check_output([sys.executable, "-c", code], input=sent).split() == [b"2000"]


def test_an_installed_packages_workload_is_found_by_its_name(tmp_path, monkeypatch):
    write_workload(tmp_path / "spirals.py")
    (info := tmp_path / "spirals-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: spirals\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[algoray.workloads]\nspirals = spirals:WORKLOAD\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(loading, "installed", loading.installed.__wrapped__)
    try:
        assert run("spirals", "pytorch", tmp_path / "out", **steps(2)).steps == 2
    finally:
        sys.modules.pop("spirals", None)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("WORKLOAD =", "OTHER =", "defines no WORKLOAD"),
        ("import numpy", "import nompy", r"(?s)spirals.py.*No module named 'nompy'"),
        ('name="spirals"', 'name="My Spirals"', "name cannot be 'My Spirals'"),
        ('name="spirals"', 'name="mnist_two"', "would be taken for mnist"),
        ('metric="accuracy"', 'metric="f1"', "one of loss, accuracy"),
        ("step_hint=4_000", "step_hint=0", "step_hint cannot be 0"),
        ("torch_model=torch_model,", "", "has no torch_model.*--framework jax"),
        ('"validation":', '"val":', "returned the keys"),
        ("classes[:2_000]", "classes[:1_999]", "2,000 inputs and 1,999 targets"),
        ("classes[:2_000]", "classes[:2_000] - 1", "integer classes counted from 0"),
        ("points[:2_000]", "points[:2_000] * np.nan", "NaN or infinite"),
        ("points[:2_000]", "points[:2_000] * 1e50", "float32 cannot hold"),
        ("points[:2_000]", "(points[:2_000] * 2**40).astype(int)", "int32 cannot hold"),
        ("classes[:2_000]", "classes[:2_000] + 1", "up to class 2, and its model has 2 outputs"),
    ],
)
def test_a_bad_definition_is_explained(tmp_path, old, new, complaint):
    (file,) = write_workload(tmp_path / "spirals.py")
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(algoray.UsageError, match=complaint):
        run(file, "pytorch", tmp_path, max_steps=1)


@pytest.mark.release
@both
def test_a_workload_in_a_temporary_folder_sweeps_on_two_ray_workers_and_scores(
    framework, tmp_path, cluster
):
    launch.algoray("new", "spirals", "--workload", cwd=tmp_path)
    where = "--framework", framework, "--workers", 2, "--device", "cpu", "--address", cluster
    launch.algoray("sweep", "spirals.py", "--studies", 1, *where, cwd=tmp_path)
    (stored,) = tmp_path.glob(f"results/nadamw/study_0/spirals_{framework}/trial_1")
    assert algoray.Result.read(stored).status == "reached"
    (tmp_path / "spirals.py").unlink()
    scores = json.loads(launch.algoray("score", "results", "--json", cwd=tmp_path).stdout)
    assert "spirals" in json.dumps(scores)


def test_a_function_of_the_workload_imports_what_lies_beside_its_file(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", sys.path[:])
    (file,) = write_workload(tmp_path / "late_import.py")
    (tmp_path / "beside_the_workload.py").write_text("ANSWER = 3")
    file.write_text(
        f"{file.read_text()}\ndef late():\n    import beside_the_workload as b\n    return b.ANSWER"
    )
    assert loading.find_origin(str(file)).definition.data.__globals__["late"]() == 3


@both
@pytest.mark.parametrize(("outputs", "refused"), [((4, 1), True), ((4, 4), False)])
def test_a_function_that_pairs_all_examples_is_refused(framework, outputs, refused, tmp_path):
    own_loss = REGRESSION.replace('"squared_error"', "lambda outputs, targets: outputs - targets")
    (file := tmp_path / "mine.py").write_text(own_loss)
    workload = algoray.load_workload(str(file), framework)
    targets = (4,) if refused else outputs
    arrays = [workload._on_device(np.ones(shape, np.float32)) for shape in (targets, outputs)]
    if refused:
        with pytest.raises(algoray.UsageError, match="compares each example with every other"):
            workload.loss_fn(*arrays)
    else:
        assert workload.loss_fn(*arrays)["per_example"].shape == (4,)


DROPPING = """
import algoray, numpy as np
from flax import linen
from torch import nn

class Jax(linen.Module):
    @linen.compact
    def __call__(self, x, train{argument}):
        return linen.Dropout({rate}, deterministic=not train)(x + 0 * linen.Dense(1)(x))

class Torch(nn.Module):
    def __init__(self):
        super().__init__()
        self.unused, self.layer = nn.Linear(1, 1), nn.Dropout(0.5)

    def forward(self, x{argument}):
        return {dropped}

x = np.ones((8, 500))
WORKLOAD = algoray.CustomWorkload(
    name="ones", data=lambda _: dict.fromkeys(["train", "validation"], (x, x)), target=0.1,
    torch_model=Torch, jax_model=Jax, loss="squared_error",
    budget_s=9, eval_period_s=9, step_hint=60, batch_size=8,
)
"""
BY_ARGUMENT = {
    "argument": ", dropout_rate=0.5",
    "rate": "dropout_rate",
    "dropped": "nn.functional.dropout(x, dropout_rate)",
}
BY_LAYER = {"argument": "", "rate": 0.5, "dropped": "self.layer(x)"}


@both
@pytest.mark.parametrize("form", [BY_ARGUMENT, BY_LAYER])
@pytest.mark.parametrize("rate", [None, 0.0, 0.8])
def test_dropout_is_the_models_own_unless_the_user_gives_a_rate(framework, form, rate, tmp_path):
    (file := tmp_path / "mine.py").write_text(DROPPING.format(**form))
    workload, key = algoray.load_workload(str(file), framework), np.zeros(2, np.uint32)
    if rate is not None:
        workload.ask_dropout_rate(rate)
    params, state = workload.init_model_fn(key)
    batch = next(workload.batches("train"))
    outputs, _ = workload.model_fn(params, batch, state, ForwardPassMode.TRAIN, key, False, rate)
    dropped = (np.array(outputs.tolist()) == 0).mean()
    assert dropped == pytest.approx(0.5 if rate is None else rate, abs=0.03)


def test_a_rate_that_would_do_nothing_is_refused_but_a_built_in_space_leaves_it_out(tmp_path):
    (file,) = write_workload(tmp_path / "spirals.py")
    with pytest.raises(algoray.UsageError, match=r"dropout_rate=0\.8 would do nothing"):
        run(file, "pytorch", tmp_path, set={"dropout_rate": 0.8})
    plan = algoray.sweep(str(file), ruleset="external", dry_run=True, quiet=True).plan
    assert len(plan) == 15 and not any("dropout_rate" in trial["hparams"] for trial in plan)


def test_two_workloads_of_one_name_are_refused(tmp_path):
    (file,) = write_workload(tmp_path / "spirals.py")
    (copy := tmp_path / "easy.py").write_text(file.read_text().replace("2_000", "2_100"))
    with pytest.raises(algoray.UsageError, match="both define a workload named 'spirals'"):
        algoray.sweep([str(file), str(copy)], dry_run=True)


def test_trials_of_an_edited_workload_are_ranked_apart(tmp_path):
    (file,) = write_workload(tmp_path / "spirals.py")
    for study in range(3):
        if study == 2:
            file.write_text(file.read_text().replace("nn.ReLU()", "nn.Tanh()"))
        run(file, "pytorch", tmp_path / "out", study=study, step_hint=3)
    first, second, edited = algoray.load_results(tmp_path / "out").trials["comparison"].to_pylist()
    assert first == second == "spirals" and edited.startswith("spirals (3 steps, code ")


def test_a_rate_reaches_the_dropout_of_attention_and_is_refused_where_it_cannot(tmp_path):
    def outputs(dropped):
        source = DROPPING.format(**BY_LAYER | {"dropped": dropped})
        attention = "self.attention = nn.MultiheadAttention(500, 1, 0.5)\n        self.unused,"
        (file := tmp_path / f"mine{len(dropped)}.py").write_text(
            source.replace("self.unused,", attention)
        )
        loading._known.clear()
        workload, key = algoray.load_workload(str(file), "pytorch"), np.zeros(2, np.uint32)
        workload.ask_dropout_rate(0.0)
        params, _ = workload.init_model_fn(key)
        batch, mode = next(workload.batches("train")), ForwardPassMode.TRAIN
        return [workload.model_fn(params, batch, None, mode, key, False, 0.0)[0] for _ in range(2)]

    first, second = outputs("self.attention(x, x, x)[0]")
    assert (first == second).all()
    with pytest.raises(algoray.UsageError, match="calls as a function"):
        outputs("nn.functional.dropout(x, 0.5)")
