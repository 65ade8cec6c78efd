import functools

import numpy as np
import pyarrow as pa
import pytest

from algoray.datasets import order, subwords
from algoray.datasets.wmt import packing
from algoray.datasets.wmt.batches import PairSource, Translations
from algoray.datasets.wmt.preparing import side_columns
from algoray.runner.data import BatchShard
from algoray.runner.errors import UsageError

KEYS = [side + end for side in ("inputs", "targets") for end in ("", "_position", "_segmentation")]


def source_of(pairs, **shape):
    inputs, targets = zip(*pairs, strict=True)
    columns = side_columns("inputs", inputs) | side_columns("targets", targets)
    table = pa.table({"place": np.arange(len(pairs)), **columns})
    tables = {"train": table, "validation": table}
    return PairSource(tables, subwords.NumberedWords(), Translations(**shape))


def random_pairs(count, longest):
    rng = np.random.default_rng(count)
    return [
        tuple([*rng.choice([0, *range(3, 30)], size).tolist(), 2] for size in sizes)
        for sizes in rng.integers(0, longest, (count, 2))
    ]


def packed_one_by_one(pairs, width):
    rows = []
    for number, pair in enumerate(pairs):
        pair = [ids[: np.count_nonzero(ids)] for ids in pair]
        if number % 256 == 0 or any(len(rows[-1][3 * n]) + len(pair[n]) > width for n in (0, 1)):
            rows.append([[] for _ in KEYS])
        for n, ids in enumerate(pair):
            row_ids, positions, segments = rows[-1][3 * n : 3 * n + 3]
            row_ids += ids
            positions += range(len(ids))
            segments += [positions.count(0) * (piece != 0) for piece in ids]
    return np.array([[part + [0] * (width - len(part)) for part in row] for row in rows])


def test_pairs_are_packed_as_officially(monkeypatch):
    monkeypatch.setattr(packing, "BUFFER", 1)
    pairs = [
        ([11, 12, 2], [21, 22, 23, 2]),
        ([13, 14, 15, 2], [24, 2]),
        ([16, 2], [25, 26, 2]),
        ([17, 0, 18, 2], [27, 2]),
    ]
    batch = source_of([*pairs, ([9] * 8, [9] * 8)], length=8).train_batch(0, 0, BatchShard(2))
    assert [["".join(f"{n} " for n in row).strip() for row in batch[key]] for key in KEYS] == [
        ["11 12 2 13 14 15 2 0", "16 2 17 0 18 0 0 0"],
        ["0 1 2 0 1 2 3 0", "0 1 0 1 2 0 0 0"],
        ["1 1 1 2 2 2 2 0", "1 1 2 0 2 0 0 0"],
        ["21 22 23 2 24 2 0 0", "25 26 2 27 2 0 0 0"],
        ["0 1 2 3 0 1 0 0", "0 1 2 0 1 0 0 0"],
        ["1 1 1 1 2 2 0 0", "1 1 1 2 2 0 0 0"],
    ]


@pytest.mark.parametrize("count", [3, 300, 1500])
def test_any_batch_is_the_plain_packers_in_any_order_of_asking(count):
    pairs = random_pairs(count, longest=18)
    fitting = [pair for pair in pairs if max(map(len, pair)) <= 16]
    shuffle = functools.partial(order.buffered, buffer=1024)
    stream = order.stream(7, 0, 4096, len(fitting), shuffle)
    expected = packed_one_by_one([fitting[n] for n in stream], 16)
    source = source_of(pairs, length=16)
    for index in np.random.default_rng(0).permutation(len(expected) // 200):
        parts = [source.train_batch(7, int(index), BatchShard(200, rank, 2)) for rank in range(2)]
        found = np.concatenate([np.stack([part[key] for key in KEYS], 1) for part in parts])
        np.testing.assert_array_equal(found, expected[200 * index :][:200])


@pytest.mark.parametrize(("batch_size", "workers"), [(8, 1), (30, 2)])
def test_evaluation_sees_each_pair_once(batch_size, workers):
    pairs = random_pairs(37, longest=8)
    source = source_of(pairs, length=8)
    seen = [
        (ids[: ids.index(2) + 1], int(weights.sum()))
        for rank in range(workers)
        for batch in source.eval_batches("validation", 0, BatchShard(batch_size, rank, workers))
        for ids, weights in zip(batch["inputs"].tolist(), batch["weights"], strict=True)
        if weights.any()
    ]
    assert sorted(seen) == sorted((de, np.count_nonzero(en)) for de, en in pairs)


def test_eval_train_is_drawn_from_the_first_pairs():
    source = source_of([([3, 2], [3, 2])] * 6000)
    first, second = (set(source.eval_positions("eval_train", seed).tolist()) for seed in (0, 1))
    assert len(first) == len(second) == 3072
    assert first != second
    assert max(first) < 4096


def test_a_small_vocabulary_keeps_special_ids_special():
    source = source_of([([0, *range(3, 250), 2], [31_999, 2])], vocabulary=16)
    batch = next(source.eval_batches("validation", 0, BatchShard(1)))
    assert batch["inputs"][0, :14].tolist() == [0, *range(3, 16)]
    assert set(batch["inputs"][0, 1:248].tolist()) == set(range(3, 16))
    assert batch["inputs"][0, 248] == 2


def test_rows_too_short_for_every_pair_are_refused():
    with pytest.raises(UsageError, match="No train pair has at most 2 tokens"):
        source_of([([3, 4, 2], [3, 2])], length=2)
