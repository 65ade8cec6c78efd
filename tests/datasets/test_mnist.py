"""Preparing and downloading, shown on MNIST."""

import dataclasses
import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from algoray.cli.app import dispatch
from algoray.datasets import mnist
from algoray.datasets.download import Download, fetch
from algoray.datasets.preparation import prepare
from algoray.runner.data import BatchShard
from algoray.runner.errors import UsageError
from tests.launch import algoray
from tests.shared_files import ROOT, shared


@pytest.fixture
def source(tmp_path, write_idx):
    return write_idx(tmp_path / "raw")


def test_generated_files_prepare_as_a_departure_and_show_in_the_status(source, tmp_path, capsys):
    dispatch(f"data prepare mnist --source {source} --data-dir {tmp_path} --in-process".split())
    opened = mnist.Mnist().open(tmp_path)
    assert opened.examples("train") + opened.examples("validation") == 600 and opened.departures
    whole = opened.train_batch(3, 40, BatchShard(16))["inputs"]
    halves = [opened.train_batch(3, 40, BatchShard(16, rank, 2))["inputs"] for rank in (0, 1)]
    np.testing.assert_array_equal(np.concatenate(halves), whole)
    capsys.readouterr()
    dispatch(f"data status --data-dir {tmp_path} --json".split())
    states = {row["name"]: row["state"] for row in json.loads(capsys.readouterr().out)}
    assert (states["mnist"], states["ogbg"]) == ("ready", "missing")


def test_a_cut_off_source_or_cache_is_named(source, tmp_path):
    shard = next(prepare(mnist.CORPUS, tmp_path, source).folder.glob("train-*"))
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(UsageError, match=f"{shard.name} is cut off.*--overwrite"):
        mnist.Mnist().open(tmp_path)
    images = source / "train-images-idx3-ubyte.gz"
    images.write_bytes(images.read_bytes()[:-1000])
    with pytest.raises(UsageError, match=f"{images.name} is cut off.*remove the .gz"):
        prepare(mnist.CORPUS, tmp_path / "other", source)
    assert not (tmp_path / "other/mnist.cache").exists()


def test_an_interrupted_preparation_leaves_no_cache_and_redoes_no_job(source, tmp_path):
    counts = []

    def execute(tasks):
        counts.append(len(tasks))
        yield tasks[0]()
        if len(counts) == 1:
            raise KeyboardInterrupt
        yield from (task() for task in tasks[1:])

    with pytest.raises(KeyboardInterrupt):
        prepare(mnist.CORPUS, tmp_path, source, execute=execute)
    assert not (tmp_path / "mnist.cache").exists()
    resumed = prepare(mnist.CORPUS, tmp_path, source, execute=execute)
    assert counts[1] == counts[0] - 1
    assert resumed.fingerprint == prepare(mnist.CORPUS, tmp_path / "other", source).fingerprint


@pytest.fixture
def server(monkeypatch):
    """Serves `files` on loopback; it breaks off each first answer halfway."""
    files, ranges = {}, []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            ranges.append(start)
            rest = files[self.path[1:]][start:]
            self.send_response(206 if start else 200)
            self.send_header("Content-Length", str(len(rest)))
            self.end_headers()
            self.wfile.write(rest if start or len(rest) < 1 << 18 else rest[: len(rest) // 2])

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("ALGORAY_MIRROR", f"http://127.0.0.1:{running.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield files, ranges
        running.shutdown()


def test_without_a_source_it_downloads_and_carries_on_where_it_broke_off(source, server, tmp_path):
    files, ranges = server
    files |= {path.name: path.read_bytes() for path in source.glob("[!.]*")}
    downloads = [
        Download(f"http://127.0.0.1/{name}", f"sha256:{hashlib.sha256(content).hexdigest()}")
        for name, content in files.items()
    ]
    cache = prepare(dataclasses.replace(mnist.CORPUS, downloads=downloads), tmp_path / "data")
    assert cache.rows("test") == 100 and any(ranges)


def test_a_download_with_the_wrong_checksum_is_deleted(server, tmp_path):
    server[0]["file"] = b"other"
    with pytest.raises(UsageError, match="checksum"):
        fetch(Download("http://127.0.0.1/file", "md5:0"), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.release
def test_the_real_data_prepares_on_ray_data_and_trains_on_two_workers(cluster, tmp_path):
    there = "--data-dir", tmp_path, "--address", cluster
    printed = algoray(
        "data", "prepare", "mnist", "--source", shared("samples/mnist"), *there
    ).stdout
    assert "50,000 train" in printed and "Departure" not in printed
    for framework in ("jax", "pytorch"):
        flags = (
            f"--workers 2 --framework {framework} --max-steps 600 --seed 0 --out {tmp_path} --json"
        )
        result = json.loads(algoray("run", "mnist", *flags.split(), *there).stdout)
        assert result["metrics"]["validation/accuracy"] > 0.7 and result["batch_size"] == 16


def test_commands_that_start_together_wait_for_one_preparation(source, tmp_path):
    counts = []

    def execute(tasks):
        counts.append(len(tasks))
        return [task() for task in tasks]

    def command(_):
        return prepare(mnist.CORPUS, tmp_path / "data", source, execute=execute).fingerprint

    with ThreadPoolExecutor() as array:
        assert len(set(array.map(command, range(3)))) == 1
    assert counts == [2]


def test_a_bucket_gets_each_jobs_files_as_it_ends_and_the_manifest_last(source, tmp_path):
    """A `file://` URI goes through pyarrow's file systems, as `s3://` and `gs://` do."""
    (stored := tmp_path / "bucket/mnist.cache").mkdir(parents=True)
    (stored / "left-over.arrow").touch()
    staging, counts = tmp_path / "staging", []

    def execute(tasks):
        counts.append(len(tasks))
        for task in tasks:
            yield task()
            assert not list(staging.rglob("*.arrow")) and not (stored / "manifest.json").exists()
            if len(counts) == 1:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        prepare(mnist.CORPUS, staging, source, execute=execute, bucket=stored.parent.as_uri())
    prepare(mnist.CORPUS, staging, source, execute=execute, bucket=stored.parent.as_uri())
    assert counts == [2, 1] and not (stored / "left-over.arrow").exists()
    plain = prepare(mnist.CORPUS, tmp_path / "plain", source)
    assert mnist.Mnist().open(stored.parent).fingerprint == plain.fingerprint


@pytest.mark.slow
def test_a_read_only_official_folder_gets_its_cache_elsewhere(source, tmp_path):
    # Permissions do not hold the superuser back, so that one gives up its capabilities.
    unprivileged = ["setpriv", "--bounding-set=-all", "--inh-caps=-all"] * (os.getuid() == 0)
    flags = ["--framework=pytorch", "--workload=mnist", "--tuning_ruleset=self", "--in-process"]
    flags += [f"--submission_path={ROOT}/tests/submissions/idle.py", "--max_global_steps=1"]
    flags += [f"--data_dir={source}", f"--experiment_dir={tmp_path}/runs", "--experiment_name=a"]
    command = [*unprivileged, sys.executable, "-m", "algoray", "submission-runner", *flags]
    source.chmod(0o555)
    try:
        variables = {**os.environ, "ALGORAY_DATA_DIR": str(tmp_path / "own")}
        subprocess.run([*command, "--torch_compile=false"], env=variables, check=True)
    finally:
        source.chmod(0o755)
    assert list(tmp_path.glob("own/*/mnist.cache/manifest.json"))
    assert list(tmp_path.glob("runs/a/*/trial_1/result.json"))
