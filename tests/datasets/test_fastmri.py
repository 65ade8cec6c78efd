import shutil
import tarfile

import h5py
import numpy as np
import pytest

from algoray.datasets.fastmri import kspace, preparing
from algoray.datasets.fastmri.batches import KneeScans
from algoray.datasets.preparation import prepare
from algoray.runner.data import BatchShard
from algoray.runner.errors import UsageError
from tests.shared_files import shared
from tests.workloads.parity import fill

OUTSIDE_THE_BAND = [
    10, 11, 19, 20, 25, 28, 30, 32, 38, 49, 53, 55, 63, 66, 69, 76, 82, 86, 91, 105, 113, 118, 122,
    125, 135, 140, 153, 156, 162, 164, 202, 203, 208, 219, 226, 228, 232, 233, 237, 242, 245, 249,
    250, 253, 266, 274, 283, 286, 294, 296, 301, 302, 305, 309, 312, 320, 321, 322, 326, 330, 333,
    346, 351, 352, 358, 361, 363, 366,
]  # fmt: skip


def spectrum(shape, name="kspace"):
    return fill(f"{name}/re", shape, 0, 1e-4) + 1j * fill(f"{name}/im", shape, 0, 1e-4)


def write_volume(path, slices=1, width=324, peak=1.0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as volume:
        volume["kspace"] = spectrum((slices, 322, width), path.name)
        volume["reconstruction_esc"] = fill(path.name, (slices, 320, 320), 6e-5, 6e-5)
        volume.attrs["max"] = peak


def opened(data_dir, source, **options):
    prepare(preparing.CORPUS, data_dir, source, options)
    return KneeScans().open(data_dir)


def peaks(source, split):
    batches = source.eval_batches(split, 0, BatchShard(2))
    return [peak for batch in batches for peak in batch["volume_max"][batch["weights"] > 0]]


@pytest.mark.parametrize(("width", "band"), [(368, range(170, 199)), (372, range(172, 201))])
def test_the_evaluation_mask_is_tensorflows(width, band):
    draws = kspace.eval_draws(width)
    assert draws[:3].tolist() == np.float32([0.21101546, 0.70600998, 0.80006337]).tolist()
    assert kspace.kept_columns(draws).tolist() == sorted([*band, *OUTSIDE_THE_BAND])


@pytest.mark.parametrize(
    ("width", "moments", "inputs", "targets"),
    [
        (368, (6.43823e-5, 3.36967e-5), (-0.469034, -0.487262, -0.017277, 0.219307),
         (0.178476, -0.519433, -2.511696)),
        (372, (6.41835e-5, 3.34331e-5), (0.185129, -0.126768, -1.333018, -1.197328),
         (0.185828, -0.517584, -2.525557)),
    ],
)  # fmt: skip
def test_a_slice_gives_the_official_example(width, moments, inputs, targets):
    columns = kspace.half_transform(spectrum((640, width)))
    made = kspace.example(columns, fill("target", (320, 320), 6e-5, 6e-5), kspace.eval_draws(width))
    assert (made["mean"], made["std"]) == pytest.approx(moments, rel=3e-6)
    assert (*made["inputs"][0, :3], made["inputs"][100, 200]) == pytest.approx(inputs, abs=3e-6)
    assert tuple(made["targets"][0, :3]) == pytest.approx(targets, abs=3e-6)


@pytest.mark.parametrize("shape", [(320, 320), (321, 333), (640, 401), (335, 640)])
def test_two_half_transforms_equal_the_centred_whole(shape):
    raw, draws = spectrum(shape), np.random.default_rng(0).random(shape[1], np.float32)
    mask = np.isin(np.arange(shape[1]), kspace.kept_columns(draws))
    top, left = ((length - 320) // 2 for length in shape)
    whole = np.fft.fftshift(np.fft.ifft2(np.fft.ifftshift(raw * mask), norm="ortho"))
    image = np.abs(whole)[top : top + 320, left : left + 320]
    made = kspace.example(kspace.half_transform(raw), image, draws)
    np.testing.assert_allclose(made["inputs"], made["targets"], atol=1e-4)


@pytest.fixture(scope="module")
def official(tmp_path_factory):
    """The official folder; a volume's maximum is its number."""
    folder = tmp_path_factory.mktemp("scans") / "fastmri"
    for number, part in enumerate(["train", "train", "val", "val", "val"]):
        path = folder / f"knee_singlecoil_{part}" / f"file100000{number}.h5"
        write_volume(path, slices=2 - number % 2, width=324 + 4 * number, peak=number)
    (folder / "knee_singlecoil_test").mkdir()
    (folder / "knee_singlecoil_test" / "file1000009.h5").write_text("never read")
    (folder / "knee_singlecoil_train" / "._file1000000.h5").write_text("left by macOS")
    return folder


def test_archives_and_the_official_folder_give_one_cache(tmp_path, official, monkeypatch):
    monkeypatch.setattr(preparing, "VALIDATION_VOLUMES", 2)
    (raw := tmp_path / "raw").mkdir()
    for part in ("train", "val"):
        with tarfile.open(raw / f"knee_singlecoil_{part}.tar", "w") as archive:
            archive.add(official / f"knee_singlecoil_{part}", f"singlecoil_{part}")
    source = opened(tmp_path / "a", official)
    assert source.fingerprint == opened(tmp_path / "b", raw).fingerprint
    splits = [peaks(source, split) for split in ("eval_train", "validation", "test")]
    assert splits == [[0, 0, 1], [2, 2, 3], [4, 4]]
    assert "data: 3 train slices, not 34,742" in source.departures


def test_a_slices_mask_depends_on_the_seed_but_not_on_epoch_or_worker(tmp_path, official):
    source = opened(tmp_path, official)
    batch = source.train_batch(5, 0, BatchShard(6))
    assert {key: (value.shape, value.dtype) for key, value in batch.items()} == {
        **dict.fromkeys(["inputs", "targets"], ((6, 320, 320), np.float32)),
        **dict.fromkeys(["mean", "std", "volume_max"], ((6,), np.float32)),
    }
    assert len(set(batch["mean"][:3])) == 3
    assert set(batch["mean"][:3]) == set(batch["mean"][3:])
    assert not set(batch["mean"]) & set(source.train_batch(6, 0, BatchShard(3))["mean"])
    assert np.array_equal(
        source.train_batch(5, 0, BatchShard(6, 1, 2))["inputs"], batch["inputs"][3:]
    )


def test_a_holdout_takes_whole_volumes(tmp_path, official):
    with pytest.raises(UsageError, match=r"no knee_singlecoil_train.*--holdout"):
        opened(tmp_path, official / "knee_singlecoil_val")
    source = opened(tmp_path, official / "knee_singlecoil_val", holdout=0.3)
    trained, held = set(peaks(source, "eval_train")), set(peaks(source, "validation"))
    assert (len(trained), len(held), trained | held) == (2, 1, {2, 3, 4})


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [("cut", "is cut off"), ("target", "has no 'reconstruction_esc'"), ("nan", ", slice 2: ")],
)
def test_a_bad_volume_is_named(tmp_path, official, damage, complaint):
    raw = shutil.copytree(official, tmp_path / "raw")
    path = raw / "knee_singlecoil_train" / "file1000000.h5"
    with h5py.File(path, "r+") as volume:
        if damage == "target":
            del volume["reconstruction_esc"]
        elif damage == "nan":
            volume["kspace"][1, 0, 0] = np.nan
    if damage == "cut":
        path.write_bytes(path.read_bytes()[:100_000])
    with pytest.raises(UsageError, match=rf"file1000000\.h5 ?{complaint}"):
        opened(tmp_path / "data", raw)


def test_the_sample_prepares(tmp_path):
    source = opened(tmp_path, shared("samples/fastmri"))
    assert source.examples("train") + source.examples("validation") == 4
    batch = source.train_batch(0, 0, BatchShard(2))
    assert np.corrcoef(batch["inputs"].ravel(), batch["targets"].ravel())[0, 1] > 0.9
