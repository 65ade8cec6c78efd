"""What released versions stored must open whole. Never change the samples; add a folder."""

import json
import pickletools
import shutil
from pathlib import Path

import pytest

import algoray
from algoray.datasets.mnist import Mnist
from algoray.runner.data import BatchShard
from algoray.runner.errors import UsageError
from algoray.scoring.rank.scoring import score_folder
from algoray.scoring.show.scores_json import as_dict
from tests.launch import interrupted, steps, train

SAMPLES = Path(__file__).parent


@pytest.fixture
def v1(tmp_path):
    return shutil.copytree(SAMPLES / "v1", tmp_path / "v1")


@pytest.fixture(params=["v1", "v2"])
def release(request, tmp_path):
    return shutil.copytree(SAMPLES / request.param, tmp_path / request.param)


@pytest.mark.parametrize("framework", ["jax", "pytorch"])
@pytest.mark.parametrize("shard", ["none", "full"])
def test_results_open_and_checkpoints_resume(framework, shard, release):
    trial = release / f"results/{shard}/study_0/digits_{framework}/trial_1"
    stored = algoray.Result.read(trial)
    assert json.loads((trial / "result.json").read_text()).items() <= stored.model_dump().items()
    interrupted(stored.model_copy(update={"folder": str(trial)}), after_step=4)
    places = {"out": release / "results", "data_dir": None, "workers": 1, "resume": True}
    faults = "fix" if release.name == "v1" else "keep"
    resumed = train(**stored.config | places)
    assert (resumed.preemption_count, resumed.config["official_faults"]) == (1, faults)
    assert resumed.raw_submission_time_s == resumed.submission_time_s > 0
    assert resumed.metrics["test/loss"] == pytest.approx(stored.metrics["test/loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("version", "trial"),
    [
        ("v1", "mine/study_0/digits_pytorch"),
        ("v2", "mine/study_0/digits_pytorch"),
        ("v2", "mine/study_0/blobs_pytorch"),
        ("v2", "signum.Signum/study_0/digits_pytorch"),
        ("v2", "heavy.heavy/study_0/digits_jax"),
    ],
)
def test_a_trial_of_the_users_own_code_resumes(version, trial, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES / version / "own", tmp_path / "own"))
    stored = algoray.Result.read(f"results/{trial}/trial_1")
    interrupted(stored, after_step=4)
    options = stored.config | {"in_process": False, "workers": 1, "resume": True}
    if stored.workload == "blobs":
        options["workload"] = "blobs/workload.py"
    resumed = train(**options)
    assert (resumed.preemption_count, resumed.steps) == (1, 6)
    assert resumed.metrics["train/loss"] == pytest.approx(stored.metrics["train/loss"], abs=1e-5)


def test_a_trial_of_release_0_1_is_refused_after_an_edit(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES / "v1/own", tmp_path / "own"))
    stored = algoray.Result.read("results/mine/study_0/digits_pytorch/trial_1")
    Path("mine/settings.json").write_text('{"batch_size":  32}')
    with pytest.raises(UsageError, match="the submission has changed"):
        train(**stored.config | {"workers": 1, "resume": True})


@pytest.mark.parametrize(
    ("framework", "submission"),
    [
        ("jax", "nadamw"),
        ("jax", "optax.lion"),
        ("pytorch", "muon"),
        ("pytorch", "schedule_free_adamw"),
        ("pytorch", "torch.optim.AdamW"),
    ],
)
def test_a_new_checkpoint_names_no_module_of_ours(framework, submission, tmp_path):
    result = train("digits", framework, tmp_path, submission=submission, size="tiny", **steps(2))
    checkpoint = Path(result.folder, "checkpoint_2")
    contents = json.loads((checkpoint / "contents.json").read_text())
    for part in ("shared", "own"):
        file, start, length = contents["index"][contents["ranks"][0][part]]
        pickled = (checkpoint / file).read_bytes()[start : start + length]
        texts = [text for _, text, _ in pickletools.genops(pickled) if isinstance(text, str)]
        assert texts and not [text for text in texts if text.split(".")[0] == "algoray"]


def test_a_sweep_is_found_finished_and_scores(release):
    options = {"studies": 1, "trials": 1, "ruleset": "external", "keep_checkpoints": 0}
    options["time_scale"] = None if release.name == "v1" else "auto"
    found = algoray.sweep(
        "digits", "pytorch", out=release / "swept", resume=True, in_process=True, **options
    )
    (trial,) = found.trials
    assert trial.folder.startswith("swept/") and trial.status == "reached"
    assert as_dict(score_folder(release / "swept"))["times"] == {
        "nadamw": {"digits": trial.time_to_target_s}
    }


def test_a_data_cache_opens(v1):
    source = Mnist().open(v1 / "data")
    (batch,) = source.eval_batches("test", 0, BatchShard(6))
    assert batch["targets"].tolist() == [8, 1, 9, 3, 0, 0] and batch["inputs"].shape == (
        6,
        28,
        28,
        1,
    )


@pytest.mark.parametrize("file", ["result.json", "config.json", "checkpoint_4/manifest.json"])
def test_a_newer_format_is_refused_and_left_alone(file, v1):
    trial = v1 / "results/none/study_0/digits_pytorch/trial_1"
    config = algoray.Result.read(trial).config | {"out": v1 / "results", "resume": True}
    if file != "result.json":
        (trial / "result.json").unlink()
    (trial / file).write_text(
        json.dumps(json.loads((trial / file).read_text()) | {"format_version": 99})
    )
    with pytest.raises(UsageError, match="Upgrade algoray"):
        train(**config)
    assert (trial / file).exists()
