"""Each framework's official ImageNet pipeline, against figures from the official code."""

import dataclasses

import numpy as np
import pytest
from PIL import Image

from algoray.datasets.cache import Cache
from algoray.datasets.imagenet import geometry, resizing, tensorflow_augment
from algoray.datasets.imagenet.decoding import decode
from algoray.datasets.imagenet.source import ImageNet
from algoray.datasets.imagenet.store import WHOLE_VALIDATION
from algoray.runner.data import BatchShard
from algoray.workloads.registry import build_workload, find_facts
from tests.datasets import imagenet_files as files
from tests.workloads.parity import fill

FIGURE = fill("image", [224, 224, 3], 110, 30).clip(0, 255).astype(np.uint8)


def boxes_in(heights, widths):
    draws = np.random.default_rng(0).random((len(heights), geometry.BOX_DRAWS))
    return np.array(geometry.tensorflow_boxes(heights, widths, draws))


def test_jax_crops_have_the_official_areas():
    boxes = boxes_in(np.full(20_000, 375), np.full(20_000, 500))
    areas = boxes[:, 2] * boxes[:, 3] / (375 * 500)
    figures = areas.min(), np.median(areas), areas.mean()
    assert figures == pytest.approx((0.100, 0.352, 0.386), abs=0.005)


def test_a_jax_crop_lies_inside_any_image():
    sizes = np.random.default_rng(1).choice([1, 2, 3, 7, 30, 224, 900, 4_000], (2_000, 2))
    boxes = boxes_in(*sizes.T)
    assert (boxes[:, :2] >= 0).all() and (boxes[:, 2:] > 0).all()
    assert (boxes[:, :2] + boxes[:, 2:] <= sizes).all()
    assert tuple(boxes_in(np.array([30]), np.array([900]))[0]) == geometry.central_box(30, 900)


def test_the_bicubic_resize_treats_both_axes_alike():
    oblong = FIGURE[:100, :170]
    turned = resizing.tensorflow_bicubic(oblong.swapaxes(0, 1)).swapaxes(0, 1)
    np.testing.assert_allclose(resizing.tensorflow_bicubic(oblong), turned, atol=1e-3)


@pytest.mark.parametrize(
    ("name", "mean", "std"),
    [
        ("AutoContrast", 117.180, 32.242),
        ("Equalize", 126.792, 73.906),
        ("Posterize", 101.988, 30.307),
        ("Solarize", 145.497, 29.957),
        ("SolarizeAdd", 189.418, 33.275),
        ("Color", 109.643, 49.454),
        ("Contrast", 41.639, 43.133),
        ("Brightness", 201.134, 47.258),
        ("Sharpness", 109.607, 46.232),
        ("Rotate", 112.388, 28.353),
        ("ShearX", 112.235, 28.421),
        ("TranslateX", 117.730, 24.171),
    ],
)
def test_jax_randaugment_gives_the_official_figures(name, mean, std):
    ours = np.asarray(tensorflow_augment.OPERATIONS[name](Image.fromarray(FIGURE), 0, 0))
    assert (ours.mean(), ours.std()) == pytest.approx((mean, std), abs=6e-4)


def test_jax_shears_either_axis_alike_and_clips_its_cutout():
    operations = tensorflow_augment.OPERATIONS
    across = operations["ShearX"](Image.fromarray(FIGURE.swapaxes(0, 1)), 0.7, 0)
    down = operations["ShearY"](Image.fromarray(FIGURE), 0.7, 0)
    assert np.array_equal(np.swapaxes(across, 0, 1), down)
    for draw, side in {0.0: 40, 0.5: 80, 0.999: 41}.items():
        cut = np.asarray(operations["Cutout"](Image.new("RGB", (224, 224)), draw, draw))
        assert (cut == 128).sum() == 3 * side**2


def test_the_framework_and_the_faults_choose_the_pipeline():
    for faults, framework, pipeline in [
        ("keep", "jax", "jax"),
        ("keep", "pytorch", "pytorch"),
        ("fix", "jax", "shared"),
    ]:
        assert (
            find_facts("imagenet_vit_glu", "tiny", faults, framework).dataset.pipeline == pipeline
        )


def test_jax_validates_on_unrounded_bicubic_crops_or_says_that_an_old_cache_cannot(tmp_path):
    data_dir, recipe = files.prepared(tmp_path), ImageNet(4, pipeline="jax")
    (batch,) = recipe.open(data_dir).eval_batches("validation", 0, BatchShard(3))
    for name, data in files.validation_files().items():
        label = dict(files.VALIDATION.values())[name.partition("/")[0]]
        square = geometry.central_box(*decode(data).shape[:2]).of(decode(data))
        (ours,) = batch["inputs"][batch["targets"] == label]
        np.testing.assert_allclose(ours, resizing.tensorflow_bicubic(square), atol=0.13)
    cache = Cache.read(data_dir / "imagenet.cache")
    older = tuple(entry for entry in cache.entries if entry.split != WHOLE_VALIDATION)
    dataclasses.replace(cache, entries=older).write_manifest()
    source = recipe.open(data_dir)
    assert any(text.startswith("validation: ") for text in source.departures)
    assert next(source.eval_batches("validation", 0, BatchShard(3)))["inputs"].shape == (
        3,
        224,
        224,
        3,
    )


@pytest.mark.parametrize("pipeline", ["jax", "pytorch"])
def test_batches_depend_on_neither_the_workers_nor_the_kind_of_cache(tmp_path, pipeline):
    recipe = ImageNet(4, side=32, pipeline=pipeline)
    jpeg, decoded = (
        recipe.open(files.prepared(tmp_path / k, cache=k)) for k in ("jpeg", "decoded")
    )
    for index in range(3):
        halves = [
            decoded.train_batch(5, index, BatchShard(8, rank, 2))["inputs"] for rank in range(2)
        ]
        assert np.array_equal(
            np.concatenate(halves), jpeg.train_batch(5, index, BatchShard(8))["inputs"]
        )


@pytest.mark.parametrize("workers", [1, 2, 3, 4])
def test_pytorch_mixes_within_the_four_official_shares_on_any_workers(workers):
    import jax
    import torch

    workload = build_workload(find_facts("imagenet_vit", "tiny"), "pytorch")
    source = workload.facts.dataset.synthetic()

    def finished(batch):
        return workload.finish_batch(jax.tree.map(torch.from_numpy, batch))["inputs"]

    whole = source.train_batch(1, 0, BatchShard(12))
    plain = finished({key: whole[key] for key in ("inputs", "targets")}).unflatten(0, (4, 3))
    expected = torch.lerp(plain.roll(1, 1), plain, float(whole["mix"][0])).flatten(0, 1)
    parts = [finished(source.train_batch(1, 0, BatchShard(12, r, workers))) for r in range(workers)]
    torch.testing.assert_close(torch.cat(parts), expected)
