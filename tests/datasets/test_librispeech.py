import io
import shutil

import numpy as np
import pytest
import soundfile

from algoray.datasets import subwords
from algoray.datasets.librispeech import preparing
from algoray.datasets.librispeech.batches import Recordings
from algoray.datasets.preparation import prepare
from algoray.datasets.ragged import Ragged
from algoray.runner.data import BatchShard
from algoray.runner.errors import UsageError
from tests.datasets.imagenet_files import tar, write
from tests.shared_files import shared

SUBSETS = {
    "train-clean-100": range(1, 7),
    "train-other-500": range(7, 12),
    "dev-clean": range(12, 15),
    "dev-other": range(15, 17),
    "test-clean": range(17, 20),
    "test-other": range(20, 22),
}
CHAPTER = "LibriSpeech/train-clean-100/19/198"


def text(number):
    return "IT'S " + " ".join(["A WORD"] * number)


def samples(number):
    return np.array([number, -32768, 32767, *range(100 * number)], np.int16)


def flac(values, rate=16_000):
    soundfile.write(file := io.BytesIO(), values, rate, format="FLAC")
    return file.getvalue()


def published(subset):
    folder, listed = f"LibriSpeech/{subset}/19/198", SUBSETS[subset]
    files = {f"{folder}/19-198-{n:04}.flac": flac(samples(n)) for n in listed}
    lines = "".join(f"19-198-{n:04} {text(n)}\n" for n in listed)
    return files | {f"{folder}/19-198.trans.txt": lines.encode(), "LibriSpeech/README.TXT": b"Hi"}


@pytest.fixture
def unpacked(tmp_path):
    for subset in SUBSETS:
        write(tmp_path / "raw", published(subset))
    return tmp_path / "raw"


@pytest.fixture
def archives(tmp_path):
    write(tmp_path / "tars", {f"{name}.tar.gz": tar(published(name), "w:gz") for name in SUBSETS})
    return tmp_path / "tars"


@pytest.fixture
def official(tmp_path):
    (root := tmp_path / "librispeech").mkdir()
    subwords.train([text(n) for n in range(9)], 20, root / "spm_model.vocab")
    tokenizer = subwords.Tokenizer(root / "spm_model.vocab")
    for subset, listed in SUBSETS.items():
        (root / subset).mkdir()
        rows = "".join(f"{row},19-198-{n:04}\n" for row, n in enumerate(listed))
        (root / f"{subset}.csv").write_text(f",id\n{rows}")
        for n in listed:
            np.save(root / subset / f"19-198-{n:04}_audio.npy", samples(n).astype(np.int64))
            ids = np.array(tokenizer.encode([text(n)])[0], np.int32)
            np.save(root / subset / f"19-198-{n:04}_targets.npy", ids)
    return root


def opened(tmp_path, source, **options):
    prepare(preparing.CORPUS, tmp_path / "data", source, options, overwrite=True)
    return Recordings().open(tmp_path / "data")


def numbers(source, split, batch_size=4, workers=1):
    """Return the numbers of the split's utterances, checking their samples and their text."""
    found = []
    ranks = [
        source.eval_batches(split, 0, BatchShard(batch_size, r, workers)) for r in range(workers)
    ]
    for batch in (part for parts in zip(*ranks, strict=True) for part in parts):
        for row in np.flatnonzero(batch["weights"]):
            audio, ids = (batch[k][row, : batch[f"{k}_length"][row]] for k in ("audio", "tokens"))
            found.append(int(audio[0]))
            np.testing.assert_array_equal(audio, samples(found[-1]))
            assert ids[-1] == subwords.EOS
            assert source.tokenizer.decode(ids.tolist()) == text(found[-1])
    return found


def assert_is_the_corpus(source):
    assert numbers(source, "eval_train") == list(range(1, 12))
    assert numbers(source, "validation") == numbers(source, "validation", 6, 2) == [*range(12, 17)]
    assert numbers(source, "test") == [17, 18, 19]
    assert "data: 11 train utterances, not 263,840" in source.departures


@pytest.mark.parametrize("form", ["unpacked", "archives", "official"])
def test_every_form_gives_the_same_utterances(tmp_path, request, monkeypatch, form):
    monkeypatch.setattr(preparing, "JOB_UTTERANCES", 4)
    assert_is_the_corpus(opened(tmp_path, request.getfixturevalue(form)))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", ["unpacked", "official"])
def test_files_are_read_as_people_save_them(tmp_path, request, form, encoding):
    folder = request.getfixturevalue(form)
    for path in [*folder.rglob("*.trans.txt"), *folder.glob("*.csv")]:
        path.write_text(path.read_text().replace(",", ";") + "\n", encoding, newline="\r\n")
        path.with_name(f"._{path.name}").write_bytes(b"\0\xff")
    for path in list(folder.rglob("*.flac")):
        path.rename(path.with_suffix(".FLAC"))
    assert_is_the_corpus(opened(tmp_path, folder))


def test_long_recordings_and_long_texts_are_dropped(tmp_path, unpacked):
    cases = [(320_000, 5), (320_001, 5), (900, 256), (901, 257)]
    lines = "".join(f"1-2-{n} {('WORD ' * 60)[: size - 1]}A\n" for n, (_, size) in enumerate(cases))
    files = {f"1-2-{n}.flac": flac(np.ones(size, np.int16)) for n, (size, _) in enumerate(cases)}
    shutil.rmtree(subset := unpacked / "LibriSpeech/test-clean")
    write(subset / "1/2", files | {"1-2.trans.txt": lines.encode()})
    source = opened(tmp_path, unpacked)
    assert source.read("test", np.arange(source.examples("test")))["audio_length"].tolist() == [
        320_000,
        900,
    ]


def test_each_epoch_is_shuffled_anew_and_drops_its_partial_batch(tmp_path, unpacked):
    source = opened(tmp_path, unpacked)

    def epoch(seed, number, workers=1):
        shares = [BatchShard(4, rank, workers) for rank in range(workers)]
        parts = [source.train_batch(seed, 2 * number + i, s) for i in (0, 1) for s in shares]
        return [int(audio[0]) for part in parts for audio in part["audio"]]

    assert all(len(set(epoch(0, number))) == 8 for number in range(5))
    assert epoch(0, 1) == epoch(0, 1, workers=2)
    assert epoch(0, 1) not in (epoch(0, 0), epoch(1, 1))
    assert len(source.train_batch(0, 3, BatchShard(16))["audio"]) == 16


@pytest.mark.parametrize("subset", ["train-clean-100", "dev-clean"])
def test_a_subset_needs_a_holdout(tmp_path, archives, subset):
    with pytest.raises(UsageError, match=r"--holdout 0\.1"):
        opened(tmp_path, archives / f"{subset}.tar.gz")
    source = opened(tmp_path, archives / f"{subset}.tar.gz", holdout=0.34)
    held = numbers(source, "validation")
    assert sorted(numbers(source, "eval_train") + held) == list(SUBSETS[subset])
    assert len(held) == len(SUBSETS[subset]) // 3
    assert "data: 0.34 of the utterances held out for validation" in source.departures


def test_an_official_folder_needs_its_own_tokenizer(tmp_path, official):
    subwords.train(["OTHER LETTERS"], 20, other := tmp_path / "other.model")
    with pytest.raises(UsageError, match="which made this folder's token ids"):
        opened(tmp_path, official, tokenizer=other)
    moved = (official / "spm_model.vocab").rename(tmp_path / "moved")
    with pytest.raises(UsageError, match=r"has no spm_model\.vocab"):
        opened(tmp_path, official)
    assert_is_the_corpus(opened(tmp_path, official, tokenizer=moved))


def test_ids_beyond_a_small_tokenizer_read_as_unknown(official):
    assert subwords.Tokenizer(official / "spm_model.vocab").decode([1023]).strip() == "⁇"


def saved(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("19-198.trans.txt", b"19-198-0001 A\n19-198-0002\n", r"txt, line 2: it is not an utter"),
        ("19-198.trans.txt", b"\n19-198-0044 A\n", r"line 2: 19-198-0044.flac is missing"),
        ("19-198.trans.txt", b"19-198-0001 A\n19-198-0002 \x81\n", r"line 2: it is not UTF-8"),
        ("19-198-0002.flac", b"<html>", r"0002.flac is cut off or no FLAC"),
        ("19-198-0002.flac", flac(samples(200))[:-40], r"0002.flac is cut off or no FLAC"),
        ("19-198-0002.flac", flac(samples(2), 8_000), r"0002.flac has 1 channel\(s\) at 8,000 Hz"),
        (
            "../dev-clean.csv",
            b",id\n0,19-198-0012\n1,7\n",
            r"csv, line 3: .*7_audio.npy is missing",
        ),
        ("../dev-clean.csv", b"0,19-198-0012\n", r"csv, line 1: it has no column 'id'"),
        ("19-198-0002_audio.npy", saved(samples(2))[:-9], r"0002_audio.npy is missing or damaged"),
        ("19-198-0002_audio.npy", saved(samples(2) / 9), r"is not a list of 16-bit samples"),
        ("19-198-0002_targets.npy", saved([900, 2]), r"is not a list of token ids"),
    ],
    ids=range(11),
)
def test_a_bad_file_is_named(tmp_path, request, name, content, complaint):
    raw = name.endswith((".txt", ".flac"))
    folder = request.getfixturevalue("unpacked" if raw else "official")
    (folder / (CHAPTER if raw else "train-clean-100") / name).write_bytes(content)
    with pytest.raises(UsageError, match=complaint):
        opened(tmp_path, folder)


def test_the_real_sample_prepares(tmp_path):
    source = opened(tmp_path, shared("samples/librispeech"), holdout=0.1)
    assert 65 <= source.examples("train") + source.examples("validation") <= 72
    batch = source.train_batch(0, 0, BatchShard(8))
    assert batch["audio"].shape == (8, 320_000)
    assert batch["audio"].std() > 100


def test_the_next_batchs_recordings_are_announced_with_this_one(monkeypatch):
    announced, announce = [], Ragged.read_ahead
    monkeypatch.setattr(
        Ragged, "read_ahead", lambda column, rows: announced.append(rows) or announce(column, rows)
    )
    source = Recordings(generated_samples=20_480).synthetic()
    source.train_batch(0, 3, BatchShard(8, 1, 2))
    ahead, _ = announced[-1], announced.clear()
    source.train_batch(0, 4, BatchShard(8, 1, 2))
    assert ahead.tolist() == announced[0].tolist()
