import datetime
import gzip
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from algoray.datasets.criteo import lines, parquet, preparing
from algoray.datasets.criteo.batches import ClickLogs
from algoray.datasets.preparation import prepare
from algoray.runner.data import BatchShard
from algoray.runner.errors import UsageError
from tests.shared_files import shared


def line(label=0, counts=("",) * 13, tokens=("",) * 26):
    return "\t".join(map(str, [label, *counts, *tokens])) + "\n"


def parsed(text):
    rows = lines.parse(text.encode(), "log")
    return lines.unpack([rows], len(rows))


def numbered(numbers):
    """Return lines that carry their number in the first count."""
    return "".join(line(n % 2, [n, *[""] * 12], [f"{n:08x}"] * 26) for n in numbers)


def numbers_of(batch):
    real = batch.get("weights", np.ones(len(batch["inputs"]))) > 0
    return np.rint(np.expm1(batch["inputs"][real, 0])).astype(int).tolist()


def evaluated(source, split, batch_size=4, workers=1):
    ranks = [
        source.eval_batches(split, 0, BatchShard(batch_size, r, workers)) for r in range(workers)
    ]
    return [n for parts in zip(*ranks, strict=True) for part in parts for n in numbers_of(part)]


def opened(tmp_path, source, **options):
    prepare(preparing.CORPUS, tmp_path / "data", source, options)
    return ClickLogs(eval_train_rows=12).open(tmp_path / "data")


@pytest.mark.parametrize(
    ("token", "column", "fingerprint", "in_batch", "table_row"),
    [
        ("", 0, 2271946735276985195, 16124033, 3541121),
        ("-1", 0, 2271946735276985195, 16124033, 3541121),
        ("68fd1e64", 0, 9066014191666271819, 6734129, 2539825),
        ("68fd1e64", 1, 11108424103043811441, 35569, 35569),
        ("68fd1e64", 5, 10008925577467805357, 2, 2),
        ("0000000a", 10, 10661948140295285065, 67247, 67247),
        ("ffffffff", 19, 3498913155523293381, 25892324, 726500),
        ("deadbeef", 0, 8989235739587772311, 25370224, 204400),
        ("68fd1e64", 21, 9867014795233394510, 35152136, 1597704),
    ],
)
def test_tokens_hash_and_round_as_officially(token, column, fingerprint, in_batch, table_row):
    key = np.frombuffer((token if len(token) == 8 else "00000000").encode(), "<u8")
    assert lines.fingerprint(key, column).tolist() == [fingerprint]
    bucket = parsed(line(tokens=[token] * 26))["inputs"][0, 13 + column]
    assert (int(bucket), int(bucket) % 4_194_304) == (in_batch, table_row)


def test_a_whole_line_gives_the_official_floats():
    batch = parsed(line(1, [5, "", -1, -3, 0, 1, 110, 2, 65535, 1000000, 7, "", 16]))
    dense = [1.7917595, 0, 0, 0, 0, 0.69314718, 4.7095304, 1.0986123, 11.090355, 13.815512,
             2.0794415, 0, 2.8332133]  # fmt: skip
    assert batch["targets"].tolist() == [1]
    assert batch["inputs"].dtype == batch["targets"].dtype == np.float32
    np.testing.assert_allclose(batch["inputs"][0, :13], dense, rtol=2e-7)
    assert batch["inputs"][0, 13:].tolist() == [
        16124033, 10351, 4188, 7307, 19695, 0, 6670, 378, 5, 27691836, 1866611, 184436, 4, 202,
        10577, 64, 3, 387, 9, 13392961, 5775802, 11306799, 361450, 6860, 42, 8,
    ]  # fmt: skip


def test_files_saved_on_windows_read_the_same():
    text = numbered(range(5))
    saved = "\ufeff" + text.replace("\n", "\r\n") + "\r\n"
    assert np.array_equal(parsed(saved)["inputs"], parsed(text)["inputs"])


@pytest.mark.parametrize(
    ("bad", "complaint"),
    [
        ("0\t1\n", "2 tab-separated fields"),
        (line(2), "field 1 is '2'"),
        (line(counts=["x", *[""] * 12]), "field 2 is 'x'"),
        (line(counts=["1.382", *[""] * 12]), "field 2 is '1.382'"),
        (line(counts=["nan", *[""] * 12]), "field 2 is 'nan'"),
        (line(tokens=["abc", *[""] * 25]), "field 15 is 'abc'"),
        (line(tokens=[*[""] * 25, "1.23E+07"]), "field 40 is '1.23E"),
    ],
)
def test_a_bad_line_is_named(tmp_path, monkeypatch, bad, complaint):
    monkeypatch.setattr(preparing, "BLOCK_BYTES", 1000)
    (tmp_path / "day_0").write_text(numbered(range(20)) + bad + numbered(range(3)))
    with pytest.raises(UsageError, match=f"day_0, line 21: .*{complaint}"):
        opened(tmp_path, tmp_path / "day_0", holdout=0.5)


@pytest.fixture
def days(monkeypatch):
    """Three days, with the official cuts scaled down to pieces of 5 lines."""
    monkeypatch.setattr(preparing, "PIECE_ROWS", 5)
    monkeypatch.setattr(parquet, "BLOCK_ROWS", 3)
    monkeypatch.setitem(preparing.OFFICIAL_ROWS, "test", 10)
    return {2: range(13), 10: range(13, 30), 23: range(100, 119)}


def as_table(text):
    """Return lines as the publisher's Parquet holds them."""
    fields = zip(*(row.split("\t") for row in text.splitlines()), strict=True)
    columns = [pa.array([value or None for value in field], pa.string()) for field in fields]
    counts = [column.cast(pa.int32()) for column in columns[:14]]
    return pa.table([*counts, *columns[14:]], names=parquet.COLUMNS)


def write_parts(folder, day, table, rows=7):
    date = datetime.date(2015, 2, 15) + datetime.timedelta(day)
    (home := folder / f"data/day={date}").mkdir(parents=True)
    for number, start in enumerate(range(0, len(table), rows)):
        pq.write_table(table.slice(start, rows), home / f"part-{number:05}-0a.c000.snappy.parquet")
    return home


def lay_out(folder, days, form):
    folder.mkdir()
    (folder / "notes.txt").write_text("stray")
    for day, numbers in days.items():
        packed = gzip.compress(numbered(numbers).encode())
        if form == "parquet":
            write_parts(folder, day, as_table(numbered(numbers)))
        elif form == "parquet and text":
            write_parts(folder, day, as_table(numbered(numbers[:: -1 if day == 23 else 1])))
            if day == 23:
                (folder / "day_23.gz").write_bytes(packed)
        elif form == "zip":
            with zipfile.ZipFile(folder / "all.zip", "a") as archive:
                archive.writestr(f"logs/day_{day}.gz", packed)
        elif form == "gzip":
            (folder / f"day_{day}.gz").write_bytes(packed)
        else:
            for piece, start in enumerate(range(0, len(numbers), 5)):
                (folder / f"day_{day}_{piece:02}").write_text(numbered(numbers[start : start + 5]))
    return folder


@pytest.mark.parametrize("form", ["zip", "gzip", "official", "parquet", "parquet and text"])
def test_every_form_gives_the_official_splits_and_order(tmp_path, days, form):
    source = opened(tmp_path, lay_out(tmp_path / "raw", days, form))
    assert evaluated(source, "test") == list(range(100, 110))
    for batch_size, workers in [(4, 1), (6, 2), (32, 4)]:
        assert evaluated(source, "validation", batch_size, workers) == list(range(110, 119))
    assert len(set(evaluated(source, "eval_train")) & set(range(30))) == 12
    assert "data: 30 train rows, not 4,195,197,692" in source.departures
    assert (preparing.UNKNOWN_SPLIT in source.departures) == (form == "parquet")

    epochs = [numbers_of(source.train_batch(1, index, BatchShard(30))) for index in range(2)]
    assert epochs[0] != epochs[1]
    piece_starts = {0, 5, 10, 13, 18, 23, 28}
    for epoch in epochs:
        assert sorted(epoch) == list(range(30))
        assert all(n in piece_starts or epoch[i - 1] == n - 1 for i, n in enumerate(epoch))


def test_workers_split_one_batch_and_an_epochs_rest_is_dropped(tmp_path, days):
    source = opened(tmp_path, lay_out(tmp_path / "raw", days, "gzip"))
    epochs = [numbers_of(source.train_batch(7, index, BatchShard(30))) for index in range(2)]
    drawn = [
        number
        for index in range(6)
        for rank in range(2)
        for number in numbers_of(source.train_batch(7, index, BatchShard(8, rank, 2)))
    ]
    assert drawn == epochs[0][:24] + epochs[1][:24]


def test_parquet_gives_the_rows_of_the_same_text(tmp_path):
    rng = np.random.default_rng(0)
    counts, tokens = ["", -1, -3, 0, 7, 2**24 + 1, 2**31 - 1], ["", "-1", "68fd1e64", "00000000"]
    text = "".join(
        line(rng.integers(2), rng.choice(counts, 13), rng.choice(tokens, 26)) for _ in range(50)
    )
    # Other writers order the columns otherwise, and have other types for text.
    table = as_table(text).select(parquet.COLUMNS[::-1])
    table = table.set_column(0, table.column_names[0], table[0].fill_null("").dictionary_encode())
    (piece,) = parquet.pieces(0, sorted(write_parts(tmp_path, 0, table).iterdir()), 100)
    assert (
        np.concatenate(list(piece.blocks())).tobytes() == lines.parse(text.encode(), "").tobytes()
    )


@pytest.mark.parametrize(
    ("table", "complaint"),
    [
        (None, "cannot be read as click logs"),
        (as_table(line()).drop_columns("integer_feature_2"), "no column 'integer_feature_2'"),
        (as_table(line(2)), "a number is out of range"),
        (as_table(line(tokens=["abc"] * 26)), "cannot be read as click logs"),
    ],
)
def test_a_bad_part_is_named(tmp_path, table, complaint):
    bad = write_parts(tmp_path / "raw", 0, as_table(numbered(range(9)))) / "part-00002.parquet"
    if table is None:
        bad.write_text("version https://git-lfs.github.com/spec/v1")
    else:
        pq.write_table(table, bad)
    with pytest.raises(UsageError, match=f"part-00002.parquet .*{complaint}"):
        opened(tmp_path, tmp_path / "raw", holdout=0.5)


def test_a_subset_needs_a_holdout(tmp_path):
    (tmp_path / "day_0").write_text(numbered(range(20)))
    with pytest.raises(UsageError, match=r"no day 23.*--holdout"):
        opened(tmp_path, tmp_path / "day_0")
    source = opened(tmp_path, tmp_path / "day_0", holdout=0.25)
    held, trained = evaluated(source, "validation"), source.train_batch(0, 0, BatchShard(15))
    assert len(held) == 5
    assert sorted(held + numbers_of(trained)) == list(range(20))
    assert source.examples("test") == 0


def test_a_cut_off_day_and_an_empty_folder_are_refused(tmp_path):
    (raw := tmp_path / "raw").mkdir()
    with pytest.raises(UsageError, match="holds no click logs"):
        opened(tmp_path, raw)
    (raw / "day_0.gz").write_bytes(gzip.compress(numbered(range(99)).encode())[:-20])
    with pytest.raises(UsageError, match=r"day_0\.gz is cut off"):
        opened(tmp_path, raw, holdout=0.1)


def test_the_real_sample_prepares(tmp_path):
    source = opened(tmp_path, shared("samples/criteo"), holdout=0.1)
    batches = (
        source.train_batch(0, 0, BatchShard(900)),
        *source.eval_batches("validation", 0, BatchShard(64)),
    )
    assert sum(batch["targets"].sum() for batch in batches) == 205


def test_parts_of_one_name_in_folders_that_are_no_days_are_all_kept(tmp_path):
    parts = [tmp_path / folder / "part-0.parquet" for folder in ("a", "b")]
    assert parquet.by_day(parts) == {None: parts}
