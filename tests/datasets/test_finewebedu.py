import os
import struct

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet
from tokenizers import Tokenizer, models

from algoray.datasets.finewebedu import preparing, snapshots
from algoray.datasets.finewebedu.batches import WebText
from algoray.datasets.preparation import prepare
from algoray.runner.data import BatchShard
from algoray.runner.errors import UsageError
from algoray.runner.records.events import masked_crc
from tests.shared_files import shared

OFFICIAL_FILE = bytes.fromhex(
    "2200000000000000 78113dfd 0809 120412020803 2218 883c000000000000 e303000000000000"
    "50c4000000000000 9fdc8d38"
)
LETTERS = "abcdefghijklmnopqrstuvwxyz"


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, value):
    if isinstance(value, int):
        return varint(number << 3) + varint(value)
    return varint(number << 3 | 2) + varint(len(value)) + value


def record(tokens):
    content = field(4, np.array(tokens, "<i8").tobytes()) if len(tokens) else b""
    payload = field(1, 9) + field(2, field(2, field(1, len(tokens)))) + content
    length = struct.pack("<Q", len(payload))
    return length + masked_crc(length) + payload + masked_crc(payload)


def save(folder, documents, finished=1):
    for run, content in [("11", OFFICIAL_FILE), ("22", b"".join(map(record, documents)))]:
        (path := folder / run / "00000000.shard" / "00000000.snapshot").parent.mkdir(parents=True)
        path.write_bytes(content)
    fields = {2: b"22", 4: 2, 5: b"\x09", 6: len(documents), 1000: finished}
    (folder / "snapshot.metadata").write_bytes(b"".join(map(field, fields, fields.values())))
    return path


def made_up(count):
    rng = np.random.default_rng(count)
    return [rng.integers(0, 50257, size) for size in [0, 3000, *rng.integers(0, 400, count)]]


def opened(data_dir, source, data=None, **options):
    prepare(preparing.CORPUS, data_dir, source, options)
    return (data or WebText()).open(data_dir)


def rows_of(batch):
    assert np.array_equal(batch["inputs"][:, 1:], batch["targets"][:, :-1])
    rows = np.column_stack([batch["inputs"], batch["targets"][:, -1]])
    return rows if batch["weights"] is None else rows[batch["weights"].all(1)]


def evaluated(source, split, batch_size=4, workers=1):
    ranks = [
        source.eval_batches(split, 0, BatchShard(batch_size, r, workers)) for r in range(workers)
    ]
    return np.concatenate([rows_of(part) for parts in zip(*ranks, strict=True) for part in parts])


@pytest.fixture
def small_jobs(monkeypatch):
    monkeypatch.setattr(preparing, "JOB_BYTES", 9_973)
    monkeypatch.setattr(preparing, "BLOCK_TOKENS", 500)


@pytest.fixture
def letters(tmp_path):
    """A folder with a tokenizer whose tokens are the letters, and then the end of a text."""
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(LETTERS)}, []))
    tokenizer.add_special_tokens(["<|endoftext|>"])
    (folder := tmp_path / "letters").mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def test_tensorflows_own_file_is_read(tmp_path):
    (path := tmp_path / "00000000.snapshot").write_bytes(OFFICIAL_FILE)
    assert [ids.tolist() for ids in snapshots.documents(path, 0, 99)] == [[15496, 995, 50256]]
    assert record([15496, 995, 50256]) == OFFICIAL_FILE


def test_a_file_cut_at_any_byte_gives_each_document_once(tmp_path):
    documents = [[2312, 1], [], [2312, 18, 5], [7]]
    size = (path := save(tmp_path, documents)).stat().st_size
    for cut in range(1, size):
        found = [*snapshots.documents(path, 0, cut), *snapshots.documents(path, cut, size)]
        assert [ids.tolist() for ids in found] == documents


def test_an_official_folder_is_used_as_it_is(tmp_path, small_jobs, monkeypatch):
    monkeypatch.setitem(preparing.EVALUATED, "validation", 5)
    documents = {"train": made_up(90), "val": made_up(30)}
    for name in documents:
        save(tmp_path / "fineweb_edu_10B" / name, documents[name])
    source = opened(tmp_path / "data", tmp_path / "fineweb_edu_10B")
    train, val = (np.concatenate(documents[name]) for name in documents)
    train = train[: len(train) // 1025 * 1025].reshape(-1, 1025)
    assert np.array_equal(evaluated(source, "eval_train"), train)
    for batch_size, workers in [(2, 1), (4, 2), (16, 4)]:
        rows = evaluated(source, "validation", batch_size, workers)
        assert np.array_equal(rows, val[: 5 * 1025].reshape(5, 1025))
    assert source.departures == (f"data: {len(train)} train sequences, not 8,749,870",)
    assert source.examples("test") == 0

    epoch = source.train_batch(1, 0, BatchShard(len(train)))
    assert (epoch["inputs"].dtype, epoch["targets"].dtype) == (np.int32, np.int32)
    assert rows_of(epoch).tolist() != sorted(rows_of(epoch).tolist()) == sorted(train.tolist())
    assert np.array_equal(
        rows_of(source.train_batch(1, 1, BatchShard(4, 1, 2))), rows_of(epoch)[6:8]
    )


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        ("flip", r"00000000\.snapshot is cut off or damaged at byte \d"),
        ("short", "has 31 documents, and its metadata promises 32"),
        ("id", r"holds no GPT-2 token ids at byte 0 \(record 1\)"),
        ("unfinished", "no finished snapshot"),
        ("alone", r"has no val/snapshot\.metadata.*--holdout"),
    ],
)
def test_a_damaged_official_folder_is_refused(tmp_path, small_jobs, damage, complaint):
    documents = [[50257]] if damage == "id" else made_up(30)
    path = save(tmp_path / "raw" / "train", documents, finished=int(damage != "unfinished"))
    if damage != "alone":
        save(tmp_path / "raw" / "val", made_up(3))
    content = bytearray(path.read_bytes())
    if damage == "flip":  # In the first record that begins in the third job's bytes.
        content[len(b"".join(map(record, documents[:2]))) + 3] ^= 1
    path.write_bytes(content[: -len(record(documents[-1]))] if damage == "short" else content)
    with pytest.raises(UsageError, match=complaint):
        opened(tmp_path / "data", tmp_path / "raw")


def test_raw_text_gets_a_clean_shuffled_split(tmp_path, small_jobs, letters):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list(LETTERS), 99)) for _ in range(200)]
    (raw := tmp_path / "raw").mkdir()
    for name, column in [("000.parquet", ["", *texts, None]), ("001.PARQUET", texts)]:
        parquet.write_table(pa.table({"text": column}), raw / name, row_group_size=30)
    source = opened(
        tmp_path / "data", raw, WebText(length=99), tokenizer=letters, validation_split="clean"
    )
    train, val = (evaluated(source, split) for split in ("eval_train", "validation"))
    assert {*train[:, -1], *val[:, -1]} == {26}
    train, val = (["".join(LETTERS[i] for i in row[:-1]) for row in rows] for rows in (train, val))
    assert sorted(train + val) == sorted(texts * 2)
    assert not set(train) & set(val)
    assert 20 <= len(val) <= 60
    assert train != [text for text in texts * 2 if text in train]
    assert any("overlaps" in departure for departure in source.departures)
    assert "data: a tokenizer that is not GPT-2's" in source.departures


def test_the_official_recipe_draws_validation_regardless_of_training(tmp_path, letters):
    rng = np.random.default_rng(0)
    texts = ["".join(rng.choice(list(LETTERS), 99)) for _ in range(2_000)]
    parquet.write_table(pa.table({"text": texts}), raw := tmp_path / "000.parquet")
    source = opened(tmp_path / "data", raw, WebText(length=99), tokenizer=letters)
    train, val = ({*map(bytes, evaluated(source, s, 256))} for s in ("eval_train", "validation"))
    shares = len(train) / len(texts), len(val) / len(texts), len(train & val) / len(val)
    assert shares == pytest.approx((0.9, 0.1, 0.9), abs=0.04)
    assert not any("held out" in departure for departure in source.departures)
    with pytest.raises(UsageError, match="--holdout makes a clean split"):
        opened(tmp_path / "both", raw, tokenizer=letters, validation_split="official", holdout=0.2)


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        ({"content": ["a"]}, "no column of strings called 'text', only content"),
        ({"text": pa.array([b"a", b"\xff"]).view(pa.string())}, "row 2: its text is not UTF-8"),
        ({"text": ["a"]}, "one sequence takes 1,025"),
        (None, "is cut off or no Parquet file"),
    ],
)
def test_bad_text_is_refused(tmp_path, letters, table, complaint):
    (path := tmp_path / "000.parquet").write_text("<html>")
    if table:
        parquet.write_table(pa.table(table), path)
    with pytest.raises(UsageError, match=complaint):
        opened(tmp_path / "data", path, tokenizer=letters)


def test_a_bad_tokenizer_is_refused(tmp_path):
    parquet.write_table(pa.table({"text": ["a"]}), path := tmp_path / "000.parquet")
    for content, complaint in [
        (None, "holds no tokenizer"),
        ("{}", "is no tokenizer"),
        (Tokenizer(models.BPE({"a": 0}, [])).to_str(), "does not fit the model"),
    ]:
        if content:
            (tmp_path / "tokenizer.json").write_text(content)
        with pytest.raises(UsageError, match=complaint):
            opened(tmp_path / "data", path, tokenizer=tmp_path)


@pytest.mark.slow
@pytest.mark.skipif("HF_HUB_OFFLINE" in os.environ, reason="fetches GPT-2's tokenizer")
def test_the_real_sample_prepares_with_gpt2s_tokenizer(tmp_path):
    sample = shared("samples/fineweb_edu/000_00000.parquet")
    source = opened(tmp_path, sample)
    assert not any("tokenizer" in departure for departure in source.departures)
    gpt2 = Tokenizer.from_pretrained("openai-community/gpt2").compile()
    texts = set(parquet.read_table(sample)["text"].to_pylist())
    for split in ("eval_train", "validation"):
        stream = gpt2.decode(evaluated(source, split).ravel().tolist(), skip_special_tokens=False)
        *whole, _cut_off = stream.split("<|endoftext|>")
        assert len(whole) > 5
        assert set(whole) <= texts


def test_shards_are_reviewed_from_the_bucket(tmp_path, letters):
    texts = [LETTERS * 50 + LETTERS[k % 26] * k for k in range(60)]
    parquet.write_table(pa.table({"text": texts}), raw := tmp_path / "000.parquet")
    (bucket := tmp_path / "bucket/finewebedu.cache").mkdir(parents=True)
    request = raw, {"tokenizer": letters}
    sent = prepare(preparing.CORPUS, tmp_path / "staging", *request, bucket=bucket.parent.as_uri())
    assert sent.departures == prepare(preparing.CORPUS, tmp_path / "plain", *request).departures
    assert not list((tmp_path / "staging").rglob("*.arrow"))
