import functools
import hashlib
import http.server
import itertools
import shutil
import threading
from dataclasses import replace

import numpy as np
import pytest

from algoray.datasets import subwords
from algoray.datasets.preparation import prepare
from algoray.datasets.wmt import preparing, reading_order, texts
from algoray.datasets.wmt.batches import Translations
from algoray.runner.data import BatchShard
from algoray.runner.errors import UsageError
from tests.datasets.imagenet_files import tar, write, write_tfds
from tests.shared_files import shared

STEMS = list(texts.TRAINING)
TRAIN = {stem: range(100 * n, 100 * n + 80) for n, stem in enumerate(STEMS)}
VALIDATION, TEST = range(500, 511), range(600, 607)


def german(number):
    return f"Größe Nummer {number} ."


def english(number):
    return f"Size & number {number} ."


def parallel(stem, numbers):
    sides = {"de": german, "en": english}
    return {f"{stem}.{k}": "".join(f"{f(n)}\n" for n in numbers).encode() for k, f in sides.items()}


def published():
    """Return the files in each of the publisher's archives, those that must be ignored too."""

    def sgml(sentence):
        segments = (f'<seg id="{n}">{sentence(n)}</seg>\n' for n in TEST)
        return "".join(["<doc>\n", *segments, "</doc>\n"]).encode()

    *names, dev = (download.name for download in preparing.CORPUS.downloads)
    archives = {
        name: parallel(f"training/{stem}", TRAIN[stem]) | {"training/news.fr-en.en": b"Other\n"}
        for name, stem in zip(names, STEMS, strict=True)
    }
    archives[dev] = parallel("dev/newstest2013", VALIDATION) | parallel("dev/newstest2012", [999])
    archives[dev]["dev/newstest2014-deen-src.de.sgm"] = sgml(german)
    archives[dev]["dev/newstest2014-deen-ref.en.sgm"] = sgml(english)
    return archives


def unpacked(folder, change=lambda content: content, rename=str):
    files = {rename(k): change(v) for files in published().values() for k, v in files.items()}
    write(folder, files)
    return folder


def opened(tmp_path, source, **options):
    prepare(preparing.CORPUS, tmp_path / "data", source, options, overwrite=True)
    return Translations().open(tmp_path / "data")


def numbers(source, split):
    """Return the numbers of the split's pairs in reading order, checking both sides' text."""
    batch = source.read(split, np.arange(source.examples(split)))
    inputs, targets = (
        [source.tokenizer.decode(ids[: ids.index(2)]) for ids in batch[key].tolist()]
        for key in ("inputs", "targets")
    )
    found = [int(text.split()[2]) for text in inputs]
    assert (inputs, targets) == ([*map(german, found)], [*map(english, found)])
    return found


def interleaved(shards):
    rounds = range(0, max(map(len, shards)), 16)
    return [item for start in rounds for shard in shards for item in shard[start : start + 16]]


@functools.cache
def tfds_order():
    """Return the training pairs as TFDS's own code shuffles and shards them."""
    from tensorflow_datasets.core.hashing import Hasher
    from tensorflow_datasets.core.utils.shard_utils import get_shard_boundaries

    hashes = {
        number: Hasher("train").hash_key(f"{texts.TRAINING[stem]}/0/{line}")
        for stem, listed in TRAIN.items()
        for line, number in enumerate(listed)
    }
    stored = sorted(hashes, key=hashes.get)
    bounds = [0, *get_shard_boundaries(len(stored), 16)]
    return interleaved([stored[start:stop] for start, stop in itertools.pairwise(bounds)])


def assert_is_the_corpus(source):
    assert numbers(source, "train") == tfds_order()
    assert numbers(source, "validation") == list(VALIDATION)
    assert numbers(source, "test") == list(TEST)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    path = tmp_path_factory.mktemp("tokenizer") / preparing.OFFICIAL_TOKENIZER
    subwords.train([side(n) for n in range(100) for side in (german, english)], 60, path)
    return path


@pytest.fixture
def official(tmp_path, tokenizer):
    def examples(numbers):
        return [{"de": german(n).encode(), "en": english(n).encode()} for n in numbers]

    root, never_read = tmp_path / "wmt", examples([998, 999])
    for name, splits in {
        "wmt17_translate": {"train": examples(range(90)), "validation": never_read},
        "wmt14_translate": {"validation": examples(VALIDATION), "test": examples(TEST)},
    }.items():
        write_tfds(root / name / "de-en" / "1.0.0", name, splits)
    write_tfds(root / "wmt17_translate/cs-en/2.0.0", "wmt17_translate", {"train": never_read})
    shutil.copy(tokenizer, root)
    return root


def test_the_publishers_archives_download_and_are_read_in_the_official_order(tmp_path, monkeypatch):
    archives = {name: tar(files, "w:gz") for name, files in published().items()}
    write(tmp_path / "served", archives)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "served")
    monkeypatch.setattr(preparing, "JOB_LINES", 30)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        downloads = [
            preparing.Download(
                f"http://127.0.0.1:{server.server_port}/{name}",
                f"sha256:{hashlib.sha256(content).hexdigest()}",
            )
            for name, content in archives.items()
        ]
        try:
            prepare(replace(preparing.CORPUS, downloads=downloads), tmp_path)
        finally:
            server.shutdown()
    source = Translations().open(tmp_path)
    assert_is_the_corpus(source)
    assert source.read("test", np.array([1]))["_references"].tolist() == [english(601)]
    assert "data: 320 train pairs, not 5,906,184" in source.departures
    assert "data: a tokenizer trained here, not an officially prepared one" in source.departures


@pytest.mark.parametrize(
    ("change", "rename"),
    [
        (lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n") + b"\r\n", str),
        (bytes.rstrip, str.upper),
        (lambda text: text.replace(b" N", b"\rN").replace(b" n", b"\rn"), str),
    ],
)
def test_files_are_read_as_people_save_them(tmp_path, tokenizer, change, rename):
    folder = unpacked(tmp_path / "text", change, rename)
    write(folder, {"README.txt": b"Notes", "training/._commoncrawl.de-en.de": b"\0\xff"})
    assert_is_the_corpus(opened(tmp_path, folder, tokenizer=tokenizer.parent))


def test_pairs_with_an_empty_or_overlong_side_are_dropped(tmp_path, tokenizer):
    files = parallel("own", range(4)) | parallel("newstest2013", VALIDATION)
    files["own.de"] += b"\nGut\nGut\n" + german(7).encode()
    files["own.en"] += b"Alone\n\n" + b"number " * 256 + b"\n" + english(7).encode()
    write(tmp_path / "text", files)
    source = opened(tmp_path, tmp_path / "text", tokenizer=tokenizer)
    assert sorted(numbers(source, "train")) == [0, 1, 2, 3, 7]
    assert source.examples("test") == 0


def test_an_official_folder_keeps_its_order_and_its_tokenizer(tmp_path, official, tokenizer):
    source = opened(tmp_path, official)
    assert numbers(source, "train") == interleaved([range(1, 90, 2), range(0, 90, 2)])
    assert sorted(numbers(source, "validation")) == list(VALIDATION)
    assert sorted(numbers(source, "test")) == list(TEST)
    assert (tmp_path / "data/wmt.cache" / subwords.ASSET).read_bytes() == tokenizer.read_bytes()
    assert not any("trained here" in departure for departure in source.departures)


def test_an_official_folder_needs_its_tokenizer(tmp_path, official, tokenizer):
    (official / tokenizer.name).write_text("<unk>\t0\n")
    with pytest.raises(UsageError, match="cannot be read as a SentencePiece model"):
        opened(tmp_path, official)
    (official / tokenizer.name).unlink()
    with pytest.raises(UsageError, match="no wmt_sentencepiece_model"):
        opened(tmp_path, official)
    assert opened(tmp_path, official, tokenizer=tokenizer).examples("train") == 90


@pytest.mark.parametrize("form", ["text", "official"])
def test_a_subset_needs_a_holdout(tmp_path, official, form):
    shutil.rmtree(official / "wmt14_translate")
    write(tmp_path / "text", parallel("own", range(90)))
    folder = official if form == "official" else tmp_path / "text"
    with pytest.raises(UsageError, match=r"no newstest2013.*--holdout 0\.1"):
        opened(tmp_path, folder)
    source = opened(tmp_path, folder, holdout=0.2)
    assert sorted(numbers(source, "train") + numbers(source, "validation")) == list(range(90))
    assert 14 <= source.examples("validation") <= 22
    assert "data: 0.2 of the pairs held out for validation" in source.departures


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (b"Eins\n\xfcber\n", r"commoncrawl.de-en.de, line 2: it is not UTF-8"),
        (b"Eins\nZwei\n", r"commoncrawl.de-en.de ends after line 2, but .*en goes on"),
        (b"a" * (1 << 20), r"line 1: it has 1,048,576 bytes or more"),
        (None, r"Add commoncrawl.de-en.de"),
    ],
    ids=["encoding", "short", "long", "missing"],
)
def test_a_bad_file_is_named(tmp_path, content, complaint):
    path = unpacked(tmp_path / "text") / "training/commoncrawl.de-en.de"
    path.write_bytes(content) if content else path.unlink()
    with pytest.raises(UsageError, match=complaint):
        opened(tmp_path, tmp_path / "text")


def test_an_interrupted_preparation_keeps_its_finished_jobs(tmp_path):
    folder, done = unpacked(tmp_path / "text"), []

    def stop_after_two(tasks):
        yield from (task() for task in tasks[:2])
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(preparing.CORPUS, tmp_path, folder, execute=stop_after_two)
    prepare(preparing.CORPUS, tmp_path, folder, execute=lambda ts: [done.append(t()) for t in ts])
    assert len(done) == 5
    assert_is_the_corpus(Translations().open(tmp_path))


def test_the_tokenizers_sample_finishes_its_last_pair(monkeypatch):
    monkeypatch.setattr(subwords, "SAMPLE_BYTES", 7)
    assert list(subwords.sample([("ä", "a"), ("b", "c"), ("d", "e")])) == ["ä", "a", "b", "c"]
    assert list(subwords.sample([("ää", "a"), ("b", "c")])) == ["ää", "a"]


@pytest.mark.parametrize("fraction", [0.001, 0.1, 0.9])
def test_a_holdout_takes_its_fraction(fraction):
    held = reading_order.held_out(np.arange(100_000), fraction)
    assert held.mean() == pytest.approx(fraction, abs=1e-4)


@pytest.mark.slow
def test_the_real_sample_prepares(tmp_path):
    source = opened(tmp_path, shared("samples/wmt"))
    sizes = [source.examples(split) for split in ("train", "validation", "test")]
    assert sizes == pytest.approx([3003, 3000, 3003], abs=3)
    assert source.train_batch(0, 0, BatchShard(32))["weights"].mean() > 0.7
