"""Whole trials on real images: what feeds them must never change them."""

import json
import math

import numpy as np
import pytest

from algoray.datasets.corpus import find_corpus
from algoray.datasets.preparation import prepare
from algoray.trials.worker.loader_counts import MARGIN, fewest
from tests.datasets import imagenet_files
from tests.launch import interrupted, steps, train
from tests.shared_files import shared
from tests.workloads.parity import FRAMEWORKS

# Dropout draws its masks by rank.
NO_DROPOUT = {"warmup_factor": 0.0, "dropout_rate": 0.0}
TINY = {"size": "tiny", "eval_period": 3600, "hparams": NO_DROPOUT, **steps(5)}


@pytest.fixture(scope="module")
def caches(tmp_path_factory):
    return {
        cache: imagenet_files.prepared(tmp_path_factory.mktemp(cache), cache=cache)
        for cache in ("jpeg", "decoded")
    }


def outcome(result):
    metrics = {name: value for name, value in result.metrics.items() if "/" in name}
    assert {"train/loss", "validation/loss"} <= metrics.keys()
    return result.weights_digest, metrics


@pytest.mark.parametrize(
    "framework",
    [
        pytest.param("pytorch", marks=pytest.mark.slow),
        pytest.param("jax", marks=pytest.mark.release),
    ],
)
def test_loaders_cache_local_copy_and_resume_change_nothing(framework, caches, tmp_path):
    def run(name, cache, **options):
        data = {"data_dir": caches[cache], **TINY, **options}
        return train("imagenet_vit", framework, tmp_path / name, **data)

    one = run("one", "jpeg", loader_workers=1)
    three = run("three", "decoded", loader_workers=3, local_cache=tmp_path / "local")
    assert outcome(three) == outcome(one)
    assert list(tmp_path.glob("local/*/imagenet.cache/manifest.json"))
    interrupted(one, after_step=1)
    resumed = run("one", "decoded", loader_workers=2, resume=True)
    assert resumed.preemption_count == 1
    assert outcome(resumed) == outcome(one)


@pytest.mark.release
@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_two_trainers_learn_what_one_does(framework, caches, tmp_path):
    options = {"data_dir": caches["jpeg"], "loader_workers": 1, **TINY}
    one, two = (
        train("imagenet_vit", framework, tmp_path / str(workers), workers, **options)
        for workers in (1, 2)
    )
    assert outcome(one)[1]["train/loss"] < math.log(1000) - 0.01
    assert outcome(two)[1] == pytest.approx(outcome(one)[1], rel=1e-4)


@pytest.mark.release
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("workload", ["imagenet_resnet", "imagenet_vit"])
def test_the_sample_trains_the_full_size_on_two_workers(workload, framework, tmp_path, monkeypatch):
    monkeypatch.setenv("XLA_FLAGS", "")  # At this size, optimising is worth its time.
    sample = shared("samples/imagenet/imagenet-sample.tar")
    prepare(find_corpus("imagenet"), tmp_path / "data", sample, {"holdout": 0.05})
    options = {"batch_size": 4, "eval_batch_size": 8, "eval_period": 3600, "keep_checkpoints": 0}
    options |= {"data_dir": tmp_path / "data", "loader_workers": 1, **steps(3)}
    result = train(workload, framework, tmp_path / "out", 2, time_scale="off", **options)
    assert result.steps == 3
    assert result.metrics["validation/loss"] == pytest.approx(math.log(1000), abs=0.5)


@pytest.fixture(scope="module")
def photographs(tmp_path_factory):
    """Data whose batches cost far more than a tiny step, on any machine."""
    folder = tmp_path_factory.mktemp("photographs")
    pixels = np.random.default_rng(0).integers(0, 256, (1200, 1600, 3), "uint8")
    large = {"train/n01440764/a.JPEG": imagenet_files.encoded(pixels, quality=98)}
    imagenet_files.write(folder, large | imagenet_files.flat(imagenet_files.validation_files()))
    prepare(find_corpus("imagenet"), folder / "data", folder)
    return folder / "data"


@pytest.mark.slow
def test_auto_measures_once_leaves_no_trace_and_waiting_is_reported(
    photographs, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(name, **options):
        options |= {"data_dir": photographs, **TINY}
        result = train("imagenet_resnet", "pytorch", tmp_path / name, **options)
        return result, next((tmp_path / name).rglob("worker_0.log")).read_text()

    measured, said = run("first")
    assert "Measuring" in said
    (memory,) = [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]
    stored = json.loads(memory.read_text())
    assert measured.hardware["loader_workers"] == stored["loaders"] >= 1

    memory.write_text(json.dumps(stored | {"loaders": 0}))
    recalled, said = run("second")
    assert "Measuring" not in said
    assert recalled.hardware["loader_workers"] == 0
    assert outcome(recalled) == outcome(measured)
    (advice,) = [text for text in recalled.warnings if "waited for data" in text]
    assert "Raise --loader-workers from 0" in advice


@pytest.mark.parametrize(
    ("cpu_s", "efficiency", "most", "expected"),
    [
        (0.01, 1, 9, 0),
        (0.024, 1, 9, 0),
        (0.1, 1, 9, 1),
        (1, 1, 9, 5),
        (1, 0.5, 16, 10),
        (1, 1, 3, 3),
    ],
)
def test_auto_takes_the_fewest_loaders_that_keep_ahead(cpu_s, efficiency, most, expected):
    choice = fewest(cpu_s, 0.25, most, rate=lambda count: efficiency * count / cpu_s)
    assert choice.loaders == expected
    assert (choice.batch_s * MARGIN <= 0.25) == (expected < most)
