import gzip
import json
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from tensorflow_datasets.proto import tf_example_pb2

from algoray.datasets import tfds
from algoray.datasets.ogbg import preparing
from algoray.datasets.ogbg.batches import MoleculeGraphs
from algoray.datasets.ogbg.molecules import Molecules
from algoray.datasets.ogbg.packs import PackedStream, Room, lay_out
from algoray.datasets.ogbg.tables import Table
from algoray.datasets.preparation import prepare
from algoray.runner.data import BatchShard
from algoray.runner.errors import UsageError
from algoray.runner.records.events import masked_crc
from tests.shared_files import shared

SPLITS = {"validation": range(10), "test": range(20, 30), "train": [*range(10, 20), *range(30, 60)]}


def graph(number):
    """Return a molecule whose atoms' first code is its number."""
    rng = np.random.default_rng(number)
    atoms, bonds = rng.integers(1, 50), rng.integers(0, 50)
    return {
        "node_feat": np.column_stack([np.full(atoms, number), rng.integers(0, 9, (atoms, 8))]),
        "edge_feat": rng.integers(0, 4, (bonds, 3)),
        "edge_index": rng.integers(0, atoms, (bonds, 2)),
        "labels": rng.choice([0, 1, np.nan], (1, 128)),
    }


def write_tables(folder):
    graphs = [graph(number) for number in range(60)]
    names = {"node_feat": "node-feat", "edge_feat": "edge-feat", "edge_index": "edge"}
    tables = {
        **{f"raw/{name}": np.concatenate([g[key] for g in graphs]) for key, name in names.items()},
        "raw/graph-label": [g["labels"][0] for g in graphs],
        "raw/num-node-list": [[len(g["node_feat"])] for g in graphs],
        "raw/num-edge-list": [[len(g["edge_feat"])] for g in graphs],
        **{f"split/scaffold/{split[:5]}": [[n] for n in SPLITS[split]] for split in SPLITS},
    }
    for name, rows in tables.items():
        text = "".join(",".join(map(str, row)).replace("nan", "") + "\n" for row in rows)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / f"{name}.csv.gz").write_bytes(gzip.compress(text.encode()))
    return folder


def record(arrays):
    example = tf_example_pb2.Example()
    counts = {"num_nodes": [len(arrays["node_feat"])], "num_edges": [len(arrays["edge_feat"])]}
    for name, values in (arrays | counts).items():
        kind = "float_list" if name.endswith(("feat", "labels")) else "int64_list"
        getattr(example.features.feature[name], kind).value.extend(np.ravel(values).tolist())
    payload = example.SerializeToString()
    length = struct.pack("<Q", len(payload))
    return length + masked_crc(length) + payload + masked_crc(payload)


def write_tfds(root, make=graph):
    (folder := root / "ogbg_molpcba" / "0.1.3").mkdir(parents=True)
    listed = []
    for split, numbers in SPLITS.items():
        shards = np.array_split(tfds.stored_order(split, numbers), 8 if split == "train" else 1)
        listed.append({"name": split, "shardLengths": [str(len(shard)) for shard in shards]})
        for i, shard in enumerate(shards):
            path = folder / f"ogbg_molpcba-{split}.tfrecord-{i:05}-of-{len(shards):05}"
            path.write_bytes(b"".join(record(make(number)) for number in shard))
    info = {"name": "ogbg_molpcba", "splits": listed}
    (folder / "dataset_info.json").write_text(json.dumps(info))
    return root


def opened(data_dir, source, **options):
    prepare(preparing.CORPUS, data_dir, source, options)
    return MoleculeGraphs(official_eval_batch=8).open(data_dir)


def numbers_of(batch):
    graphs = batch["inputs"]
    firsts = np.cumsum(graphs.n_node) - graphs.n_node
    return graphs.nodes[firsts[batch["weights"].any(1)], 0].astype(int).tolist()


def evaluated(source, split, batch_size=4, workers=1):
    ranks = [
        source.eval_batches(split, 0, BatchShard(batch_size, r, workers)) for r in range(workers)
    ]
    return [part for parts in zip(*ranks, strict=True) for part in parts]


def greedy(numbers, graphs):
    """Return the packs that the official rule makes, one molecule at a time."""
    packs = [[]]
    for number in numbers:
        grown = [graph(n) for n in [*packs[-1], number]]
        nodes, bonds = (sum(len(g[key]) for g in grown) for key in ("node_feat", "edge_feat"))
        if len(grown) > graphs or nodes > 26 * graphs or 2 * bonds > 56 * graphs:
            packs.append([])
        packs[-1].append(number)
    return packs


def blank(atom_counts, bond_counts):
    atoms, bonds = np.array(atom_counts), np.array(bond_counts)
    shapes = (atoms.sum(), 9), (bonds.sum(), 3), (bonds.sum(), 2), (len(atoms), 128)
    return Molecules(atoms, bonds, *(np.zeros(shape, np.int8) for shape in shapes))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("molecules")
    return opened(folder / "data", write_tables(folder / "pcba"))


def test_a_pack_is_padded_as_officially():
    graphs = lay_out([blank([23, 1, 31, 12, 27], [24, 0, 33, 12, 28])], Room.official(6))["inputs"]
    assert graphs.n_node.tolist() == [23, 1, 31, 12, 27, 63, 0]
    assert graphs.n_edge.tolist() == [48, 0, 66, 24, 56, 142, 0]
    assert set(graphs.senders[-142:]) == set(graphs.receivers[-142:]) == {94}
    batch = lay_out([blank([1], [0])], Room.official(128))
    sizes = batch["targets"], batch["inputs"].nodes, batch["inputs"].edges
    assert list(map(len, sizes)) == [129, 3329, 7168]


@pytest.mark.parametrize("form", ["folder", "zip", "tfds", "windows"])
def test_every_form_gives_the_official_graphs_in_the_official_order(
    tmp_path, monkeypatch, source, form
):
    monkeypatch.setattr(preparing, "BLOCK_GRAPHS", 4)
    monkeypatch.setattr(preparing, "JOB_GRAPHS", 13)
    raw = (write_tfds if form == "tfds" else write_tables)(tmp_path / "pcba")
    if form == "zip":
        raw = Path(shutil.make_archive(tmp_path / "pcba", "zip", tmp_path, "pcba"))
    for path in list(raw.rglob("*.gz")) if form == "windows" else ():
        text = gzip.decompress(path.read_bytes()).replace(b"\n", b"\r\n")
        path.with_name(path.stem.upper()).write_bytes(b"\xef\xbb\xbf" + text + b"\r\n")
        path.unlink()
    other = opened(tmp_path / "data", raw)
    assert numbers_of(*evaluated(other, "test", 20)) == [27, 22, 21, 25, 29, 20, 23, 24, 26, 28]
    assert numbers_of(other.train_batch(3, 5, BatchShard(16))) == numbers_of(
        source.train_batch(3, 5, BatchShard(16))
    )
    (batch,) = evaluated(other, "validation", 20)
    graphs, node, edge = batch["inputs"], 0, 0
    for slot, number in enumerate([3, 9, 0, 8, 7, 4, 2, 5, 1, 6]):
        want = graph(number)
        ends = np.concatenate([want["edge_index"], want["edge_index"][:, ::-1]]) + node
        nodes = slice(node, node := node + graphs.n_node[slot])
        edges = slice(edge, edge := edge + graphs.n_edge[slot])
        assert np.array_equal(graphs.nodes[nodes], want["node_feat"])
        assert np.array_equal(graphs.edges[edges], np.tile(want["edge_feat"], (2, 1)))
        assert np.array_equal([graphs.senders[edges], graphs.receivers[edges]], ends.T)
        assert np.array_equal(batch["targets"][slot], want["labels"][0] == 1)
        assert np.array_equal(batch["weights"][slot], want["labels"][0] >= 0)
    assert not batch["weights"][10:].any()


@pytest.mark.parametrize(("batch_size", "workers"), [(1, 1), (6, 2), (9, 3), (64, 4)])
def test_evaluation_sees_each_graph_once_and_marks_four_packs(source, batch_size, workers):
    batches, stored = evaluated(source, "test", batch_size, workers), [27, 22, 21, 25, 29, 20, 23]
    stored += [24, 26, 28]
    assert [number for batch in batches for number in numbers_of(batch)] == stored
    marked = [{**batch, "weights": batch["_official"][:, None]} for batch in batches]
    official = [number for pack in greedy(stored, 2)[:4] for number in pack]
    assert [number for batch in marked for number in numbers_of(batch)] == official


@pytest.mark.parametrize("devices", [3, 4])
def test_training_packs_greedily_across_epochs(source, devices):
    shares = [BatchShard(3 * devices, rank, devices) for rank in range(devices)]
    packs = [numbers_of(source.train_batch(1, i, shard)) for i in range(14) for shard in shares]
    stream = [number for pack in packs for number in pack]
    assert packs == greedy(stream, 3)
    assert sorted(stream[:40]) == sorted(stream[40:80]) == SPLITS["train"]
    assert stream[:40] != stream[40:80]


def test_one_two_and_four_devices_train_on_the_same_graphs(source):
    whole = source.train_batch(2, 7, BatchShard(16, devices_per_worker=4))
    for workers, local in [(1, 1), (2, 1), (2, 2), (4, 1)]:
        parts = [
            source.train_batch(2, 7, BatchShard(16, r, workers, local)) for r in range(workers)
        ]
        assert [number for part in parts for number in numbers_of(part)] == numbers_of(whole)
        if workers * local == 4:
            senders = np.concatenate([part["inputs"].senders for part in parts])
            assert np.array_equal(senders, whole["inputs"].senders)


def test_a_pack_is_the_same_whatever_was_asked_before():
    rng = np.random.default_rng(0)
    molecules, room = blank(*rng.integers(1, 50, (2, 3000))), Room.official(3)
    cuts = room.cut(molecules, np.arange(3000))
    stream = PackedStream(molecules, room, lambda start, count: np.arange(start, start + count))
    for number in rng.permutation(800):
        assert stream.pack(number).tolist() == list(range(cuts[number], cuts[number + 1]))


@pytest.mark.parametrize(
    ("name", "line", "text", "complaint"),
    [
        ("raw/node-feat", 500, "1,2", "line 500: it has 2 comma-separated fields, not 9"),
        ("raw/edge-feat", 400, "0,x,0", "line 400: 'x' is no number"),
        ("raw/edge-feat", 400, "0,,0", "line 400: a bond's code"),
        ("raw/edge", 300, "0,50", "line 300: a bond ends at no atom"),
        ("raw/graph-label", 31, "2" + "," * 127, "line 31: a label is not"),
        ("raw/graph-label", 61, "1" + "," * 127, "line 61: the counts leave no graph"),
        ("raw/num-node-list", 2, "-1", "line 2: it is no whole number"),
        ("split/scaffold/test", 3, "60", "line 3: it is no whole number from 0 to 59"),
        ("split/scaffold/test", 3, "12", "line 3: graph 12 is listed twice"),
        ("raw/graph-label", 9, None, "is cut off"),
    ],
)
def test_a_bad_line_is_named(tmp_path, monkeypatch, name, line, text, complaint):
    monkeypatch.setattr(preparing, "BLOCK_GRAPHS", 4)
    monkeypatch.setattr(preparing, "JOB_GRAPHS", 13)
    path = write_tables(tmp_path / "pcba") / f"{name}.csv.gz"
    lines = gzip.decompress(path.read_bytes()).decode().splitlines()
    lines[line - 1 : line] = [text] if text else []
    path.write_bytes(gzip.compress("\n".join(lines).encode()))
    with pytest.raises(UsageError, match=f"{name}.csv.gz,? {complaint}"):
        opened(tmp_path / "data", tmp_path / "pcba")


def test_skipping_lines_is_exact_across_buffers(tmp_path):
    (path := tmp_path / "long.csv.gz").write_bytes(
        gzip.compress(b"%099d\n" * 30_000 % (*range(30_000),))
    )
    for skip in (0, 1, 10_484, 10_485, 10_486, 20_971, 29_999):
        assert int(next(Table(path).lines(skip))) == skip
    assert not list(Table(path).lines(30_000))


def test_a_bad_record_is_named(tmp_path):
    def make(number):
        return graph(number) | ({"labels": np.full(128, 7.0)} if number == 21 else {})

    with pytest.raises(UsageError, match=r"test.tfrecord-00000-of-00001, record 3: a label"):
        opened(tmp_path / "data", write_tfds(tmp_path / "ogbg", make))


def test_graphs_without_splits_need_a_holdout(tmp_path):
    shutil.rmtree(write_tables(tmp_path / "pcba") / "split")
    with pytest.raises(UsageError, match=r"no split/scaffold/train.*--holdout"):
        opened(tmp_path / "data", tmp_path / "pcba")
    source = opened(tmp_path / "data", tmp_path / "pcba", holdout=0.25)
    trained, held = (numbers_of(*evaluated(source, s, 99)) for s in ("eval_train", "validation"))
    assert (len(held), sorted(trained + held)) == (15, list(range(60)))
    assert "data: 0.25 of the graphs held out for validation" in source.departures


@pytest.mark.parametrize(
    ("name", "sizes"), [("ogbg_molbbbp", [1631, 204, 204]), ("ogbg_molbace", [1210, 151, 152])]
)
def test_the_real_samples_prepare(tmp_path, name, sizes):
    with pytest.raises(UsageError, match="several data sets"):
        opened(tmp_path, shared("samples/ogbg"))
    source = opened(tmp_path, shared(f"samples/ogbg/{name}"))
    splits = [evaluated(source, split, 256) for split in ("eval_train", "validation", "test")]
    assert [sum(batch["weights"].sum() for batch in split) for split in splits] == sizes
    assert "data: 1 of 128 tasks" in source.departures
