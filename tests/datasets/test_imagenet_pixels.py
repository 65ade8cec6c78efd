"""Our pixels against those of torchvision, Pillow and the official pipelines' figures."""

import io
import tarfile

import numpy as np
import pytest
from PIL import Image

from algoray.datasets.imagenet import decoding, resizing
from algoray.datasets.imagenet.decoding import decode, decode_box
from algoray.datasets.imagenet.geometry import BOX_DRAWS, Box, central_box, random_boxes
from algoray.datasets.imagenet.randaugment import OPERATIONS, randaugment
from algoray.datasets.imagenet.source import ImageNet
from algoray.runner.data import BatchShard
from tests.datasets import imagenet_files as files
from tests.shared_files import shared
from tests.workloads.parity import fill


def generated():
    kinds = [{"subsampling": s, "progressive": p} for s in range(3) for p in (False, True)]
    kinds += [{"mode": "L"}, {"mode": "CMYK"}, {"format": "PNG"}, {"restart_marker_blocks": 3}]
    return [files.picture(number, **kind) for number, kind in enumerate(kinds * 3)]


def sample():
    with tarfile.open(shared("samples/imagenet/imagenet-sample.tar")) as archive:
        real = [archive.extractfile(member).read() for member in archive if member.isfile()]
    return [*real, shared("samples/imagenet/converted_cmyk.JPEG").read_bytes()]


def boxes_in(height, width, count, rng):
    return random_boxes(
        np.full(count, height), np.full(count, width), rng.random((count, BOX_DRAWS))
    )


@pytest.mark.parametrize(("images", "count"), [(generated, 40), (sample, 2)])
def test_decoding_a_box_gives_exactly_the_pixels_of_the_whole(images, count):
    rng = np.random.default_rng(0)
    for data in images():
        whole = decode(data)
        for _ in range(count):
            (top, bottom), (left, right) = (
                sorted(rng.choice(size + 1, 2, replace=False).tolist()) for size in whole.shape[:2]
            )
            box = Box(top, left, bottom - top, right - left)
            assert np.array_equal(decode_box(data, box), box.of(whole)), box


@pytest.mark.skipif(not decoding.turbojpeg(), reason="needs TurboJPEG 3")
def test_plain_jpegs_never_fall_back_on_pillow(monkeypatch):
    box = Box(9, 21, 20, 13)
    decode_box(files.picture(0, mode="CMYK"), box)
    monkeypatch.delattr(decoding, "decode")
    for how in ({"subsampling": 0}, {"subsampling": 1}, {"subsampling": 2}, {"mode": "L"}):
        assert decode_box(files.picture(0, **how), box).shape == (20, 13, 3)


@pytest.mark.parametrize("images", [generated, sample])
def test_crops_are_torchvisions(images):
    from torchvision.transforms import functional as official

    rng, errors = np.random.default_rng(0), []
    for data in images():
        image = Image.open(io.BytesIO(data)).convert("RGB")
        (box,) = boxes_in(image.height, image.width, 1, rng)
        expected = np.asarray(official.resized_crop(image, *box, (224, 224)), int)
        difference = np.abs(resizing.resize(decode_box(data, box), 224) - expected)
        assert difference.max() <= 2
        errors.append(difference.mean())
        centre = official.center_crop(official.resize(image, 256), 224)
        assert np.array_equal(resizing.validation_crop(np.asarray(image)), centre)
    assert np.mean(errors) < 0.1


def test_without_the_fast_libraries_pillow_does_the_same(monkeypatch):
    monkeypatch.setattr(decoding, "turbojpeg", lambda: None)
    monkeypatch.setattr(resizing, "HAS_SIMD", False)
    data = files.picture(3)
    expected = Image.open(io.BytesIO(data)).crop((5, 3, 35, 28)).resize((224, 224), 2)
    assert np.array_equal(resizing.resize(decode_box(data, Box(3, 5, 25, 30)), 224), expected)


@pytest.mark.parametrize("size", [(375, 500), (600, 200), (30, 900), (900, 30), (1, 1)])
def test_boxes_are_drawn_as_torchvision_draws_them(size):
    import torch
    from scipy.stats import ks_2samp
    from torchvision.transforms import RandomResizedCrop

    torch.manual_seed(0)
    blank, limits = torch.empty(1, *size), ((0.08, 1), (3 / 4, 4 / 3))
    theirs = np.array([RandomResizedCrop.get_params(blank, *limits) for _ in range(2_000)])
    ours = np.array(boxes_in(*size, 20_000, np.random.default_rng(0)))
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= size).all()
    for column in range(4):
        assert ks_2samp(ours[:, column], theirs[:, column], method="asymp").pvalue > 1e-3
    if size == (375, 500):
        assert (ours[:, 2] * ours[:, 3]).mean() / 187_500 == pytest.approx(0.434, abs=0.005)


def figure(side):
    return fill("image", [side, side, 3], 110, 30).clip(0, 255).astype(np.uint8)


def test_the_test_split_is_resized_as_tensorflow_does():
    assert central_box(375, 500) == (24, 86, 328, 328)
    ours = resizing.tensorflow_bicubic(figure(328))
    assert (ours.mean(), ours.std()) == pytest.approx((109.468, 24.349), abs=5e-3)
    # TensorFlow looks its weights up in a table, which moves a pixel by up to 0.11.
    official = [(91.85, 109.05, 90.48), (87.08, 124.36, 125.45)]
    np.testing.assert_allclose([ours[0, 0], ours[100, 57]], official, atol=0.11)


@pytest.mark.parametrize(
    ("name", "mean", "std"),
    [
        ("AutoContrast", 117.176, 32.242),
        ("Equalize", 126.792, 73.906),
        ("Invert", 145.497, 29.957),
        ("Posterize", 101.988, 30.307),
        ("Solarize", 109.503, 29.957),
        ("SolarizeAdd", 189.418, 33.275),
        ("Color", 109.378, 49.452),
        ("Contrast", 109.995, 55.294),
        ("Brightness", 201.134, 47.258),
        ("Sharpness", 109.199, 46.223),
        ("Rotate", 112.388, 28.353),
        ("ShearX", 112.244, 28.414),
        ("TranslateX", 117.730, 24.171),
    ],
)
def test_randaugment_gives_the_official_figures(name, mean, std):
    choices = [(list(OPERATIONS).index(op) + 0.5) / 16 for op in (name, "Solarize")]
    ours = randaugment(figure(224), [choices[0], 0, 0, choices[1], 0, 0])
    assert (ours.mean(), ours.std()) == pytest.approx((mean, std), abs=6e-4)


@pytest.mark.parametrize("name", ["Shear", "Translate"])
@pytest.mark.parametrize("draw", [0.2, 0.7])
def test_the_vertical_operations_are_the_horizontal_ones_transposed(name, draw):
    across = OPERATIONS[f"{name}X"](Image.fromarray(figure(224).swapaxes(0, 1)), draw, 0)
    down = OPERATIONS[f"{name}Y"](Image.fromarray(figure(224)), draw, 0)
    assert np.array_equal(np.swapaxes(across, 0, 1), down)


def test_cutout_is_shifted_at_the_top_left_and_clipped_at_the_bottom_right():
    for draw, span in {0.99: slice(0, 81), 0.5: slice(72, 153), 0.0: slice(184, 224)}.items():
        expected = np.zeros((224, 224, 3), np.uint8)
        expected[span, span] = 128
        assert np.array_equal(
            OPERATIONS["Cutout"](Image.new("RGB", (224, 224)), draw, draw), expected
        )


@pytest.fixture(scope="module")
def data_dir(tmp_path_factory):
    return files.prepared(tmp_path_factory.mktemp("imagenet"))


@pytest.mark.parametrize("randaugment_and_mixup", [False, True])
def test_trainers_share_the_batch_that_one_would_get(data_dir, randaugment_and_mixup):
    source = ImageNet(6, randaugment_and_mixup, side=32).open(data_dir)
    for index in range(4):
        whole = source.train_batch(-3, index, BatchShard(8))
        parts = [source.train_batch(-3, index, BatchShard(8, rank, 2)) for rank in range(2)]
        for key in whole.keys() - {"before"}:
            assert np.array_equal(np.concatenate([part[key] for part in parts]), whole[key])
    assert not np.array_equal(source.train_batch(3, 3, BatchShard(8))["inputs"], whole["inputs"])


def test_half_of_the_crops_are_mirrored_and_each_is_new(tmp_path):
    ramp = np.broadcast_to(np.arange(250, dtype=np.uint8)[:, None], (200, 250, 3))
    images = {"train/n01440764/a.png": files.encoded(ramp, format="PNG")}
    files.write(tmp_path, images | files.flat(files.validation_files()))
    files.prepare(files.IMAGENET, tmp_path / "data", tmp_path)
    source = ImageNet(1, side=32).open(tmp_path / "data")
    rows = np.concatenate([source.train_batch(0, i, BatchShard(100))["inputs"] for i in range(4)])
    left, right = rows[:, 0, 0, 0], rows[:, 0, -1, 0]
    assert 160 < (left > right).sum() < 240
    assert len(set(zip(left, right, strict=True))) > 350


def test_evaluation_crops_of_training_images_are_computed_once(data_dir, monkeypatch):
    source = ImageNet(eval_train=15).open(data_dir)
    (first,) = source.eval_batches("eval_train", 0, BatchShard(15))
    expected = [resizing.validation_crop(decode(data)) for data in files.training_files().values()]
    assert {crop.tobytes() for crop in first["inputs"]} == {crop.tobytes() for crop in expected}
    monkeypatch.delattr("algoray.datasets.imagenet.store.decode_box")
    (again,) = source.eval_batches("eval_train", 0, BatchShard(15))
    assert np.array_equal(again["inputs"], first["inputs"])
    assert len(list(source.eval_batches("validation", 0, BatchShard(2)))) == 2
