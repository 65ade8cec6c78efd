"""Results and data in a bucket, against an S3 server and Google's emulator on loopback."""

import http.server
import itertools
import json
import os
import re
import select
import socket
import socketserver
import subprocess
import sys
import threading
import time
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import algoray
from algoray.cli.app import dispatch
from algoray.datasets.cache import Cache
from algoray.runner.errors import UsageError, WorkerLostError
from algoray.runner.records.result import Result
from algoray.runner.system import storage
from algoray.trials.folder import lock
from algoray.trials.folder.trial_folder import remove_trial
from benchmarks.local_gcs import LocalGcs
from benchmarks.local_s3 import PROGRAM, LocalS3
from tests.launch import steps, train
from tests.submitting import KILL, fault, submission

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["s3", "gs"])
def bucket(request, tmp_path_factory):
    if request.param == "s3" and not PROGRAM:
        pytest.skip("needs minio (conda-forge's minio-server)")
    kind = LocalS3 if request.param == "s3" else LocalGcs
    with kind(tmp_path_factory.mktemp("bucket")) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.variables.items():
            patch.setenv(name, value)
        yield server.uri


AS_ON_GPUS = """
from algoray.runner.checkpoint.checkpoints import Checkpoints

def save(self, *arguments, own=Checkpoints.save):
    self.background = True
    own(self, *arguments)

Checkpoints.save = save
"""
IN_CI = [("s3", "pytorch", True), ("gs", "pytorch", False)]


@pytest.mark.parametrize(
    ("bucket", "framework", "background"),
    [
        pytest.param(*case, marks=() if case in IN_CI else pytest.mark.release)
        for case in itertools.product(["s3", "gs"], ["jax", "pytorch"], [False, True])
    ],
    indirect=["bucket"],
)
def test_a_sharded_trial_in_a_bucket_restarts_to_the_same_weights(
    framework, background, bucket, tmp_path, capsys
):
    path = submission(tmp_path, framework, fault(KILL, 8, on_rank=1) + AS_ON_GPUS * background)
    options = {"submission": path, "shard": "full", "eval_period": 1e-6, **steps(12)}
    out = storage.join(bucket, f"my {framework} results {background}")
    result = train("digits", framework, out, 2, max_restarts=1, **options)
    unbroken = train("digits", framework, tmp_path, 2, **options)
    assert (result.weights_digest, result.preemption_count) == (unbroken.weights_digest, 1)
    assert Result.read(result.folder) == result
    with storage.opened(result.folder) as store:
        assert len([name for name in store.names() if name.startswith("checkpoint")]) == 2
        counts = [
            row.split(",")[-1] for row in store.read("eval_measurements.csv").decode().split()
        ]
    assert len(counts) == len((Path(unbroken.folder) / "eval_measurements.csv").read_text().split())
    dispatch(["score", out, "--json"])
    assert "digits" in json.loads(capsys.readouterr().out)["times"]["mine"]
    with pytest.raises(UsageError, match="--overwrite"):
        train("digits", framework, out, 2, **options)


LOGS_ITS_STEPS = """
import logging

@before("update_params")
def _(global_step, **_):
    logging.info("at step %d", global_step)
"""


def test_a_resume_in_this_process_adds_to_the_log_in_a_bucket(bucket, tmp_path):
    path = submission(tmp_path, "idle", LOGS_ITS_STEPS)
    options = {"out": storage.join(bucket, "logged"), "in_process": True, "resume": True}
    for count in (2, 4):
        result = algoray.run("digits", "pytorch", path, quiet=True, **options, **steps(count))
    with storage.opened(result.folder) as store:
        assert re.findall(r"at step (\d)", store.read("worker_0.log").decode()) == list("0123")


def test_prepared_data_is_trained_on_from_a_bucket(bucket, tmp_path, capsys, write_idx):
    data, raw = storage.join(bucket, "data"), write_idx(tmp_path / "raw")
    dispatch(["data", "prepare", "mnist", "--source", str(raw), "--data-dir", data, "--in-process"])
    dispatch(["data", "status", "--data-dir", data])
    assert "mnist        ready" in capsys.readouterr().out
    result = train(
        "mnist", "pytorch", tmp_path, 2, data_dir=data, local_cache=tmp_path / "cache", **steps(2)
    )
    assert result.metrics["test/num_examples"] == 100 and list(
        (tmp_path / "cache").rglob("*.arrow")
    )


def test_two_commands_cannot_share_a_folder_and_a_missing_bucket_is_named(bucket, monkeypatch):
    monkeypatch.setattr(lock, "_LEASE_S", 0.25)
    with (
        lock.locked(place := storage.join(bucket, "shared")),
        pytest.raises(UsageError, match="Another run"),
    ):
        lock.locked(place).__enter__()
    with pytest.raises(UsageError, match="absent/results"):
        lock.locked(bucket.replace("runs", "absent/results")).__enter__()


class Gate(socketserver.BaseRequestHandler):
    """Passes requests on to the S3 server, or fails them while its server is `down`."""

    def handle(self):
        # The emulator serves one connection at a time, so this one is made only after `before`.
        if not (data := self.take()):
            return
        with socket.create_connection(self.server.target) as target:
            target.sendall(data)
            while data:
                if select.select([self.request, target], [], [])[0][0] is target:
                    self.request.sendall(data := target.recv(1 << 16))
                else:
                    target.sendall(data := self.take())

    def take(self):
        data = self.request.recv(1 << 16)
        if data and self.server.down is not None:
            self.request.sendall(self.server.down)
            return b""
        if data:
            self.server.before(data)
        return data


@pytest.fixture
def gate(bucket):
    endpoint = urllib.parse.parse_qs(bucket.partition("?")[2])["endpoint_override"][0]
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Gate) as server:
        server.daemon_threads, server.block_on_close = True, False
        server.target, server.down, server.before = endpoint.split(":"), None, lambda _: None
        server.uri = bucket.replace(endpoint, f"127.0.0.1:{server.server_address[1]}")
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


def reads_content(request):
    """Say whether it asks for an object's bytes; Google's client also GETs an object's size."""
    line = request.partition(b"\r\n")[0]
    return line.startswith(b"GET ") and (b"/storage/v1/" not in line or b"alt=media" in line)


@pytest.mark.parametrize("new", ["a much longer text", "a", None])
def test_a_file_that_is_replaced_while_it_is_read_is_never_cut(new, bucket, gate):
    def replace(request):
        if reads_content(request):
            gate.before = lambda _: None
            direct.write("file", new) if new else direct.remove("file")

    with storage.opened(bucket) as direct, storage.opened(gate.uri) as gated:
        direct.write("file", "the old text")
        gate.before = replace
        assert gated.read("file") == (new and new.encode())


BUSY = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"


@pytest.mark.parametrize(
    "answer", [BUSY, pytest.param(b"", marks=pytest.mark.release)], ids=["busy", "silent"]
)
def test_an_outage_is_waited_out_for_a_stated_time(answer, gate, monkeypatch):
    def impatiently():
        with storage.no_retry():
            store.read("a/b")

    def end_outage(_):
        everyone.wait(60)
        gate.down = None

    # The outage ends once each call has outlasted pyarrow's own attempts, and pauses.
    everyone = threading.Barrier(6)
    monkeypatch.setattr(storage.time, "sleep", end_outage)
    with storage.opened(storage.join(gate.uri, "outage")) as store, ThreadPoolExecutor(5) as pool:
        store.write("a/b", "text")
        gate.down = answer
        calls = [pool.submit(store.write, "c", ""), pool.submit(store.remove, "d")]
        calls += [pool.submit(call, "a") for call in (store.pull, store.names)]
        calls += [pool.submit(store.read, "a/b")]
        with pytest.raises(OSError, match=r"AWS Error|google::cloud"):
            impatiently()
        end_outage(0)
        assert [call.result() for call in calls] == [None, None, None, ["b"], b"text"]
        gate.down = answer
        monkeypatch.setattr(storage, "OUTAGE_S", 0)
        with pytest.raises(WorkerLostError, match="out of service for 0 s"):
            store.read("a/b")


def test_a_trial_is_removed_from_a_bucket_without_other_files(bucket):
    for name, others in (("trial_1", []), ("trial_2", ["notes.txt"])):
        with storage.opened(place := storage.join(bucket, "removal", name)) as store:
            for file in ("config.json", "checkpoint_1/manifest.json", *others):
                store.write(file, "{}")
            remove_trial(place)
            assert store.names() == others
    with storage.opened(storage.join(bucket, "removal")) as store:
        assert store.names() == ["trial_2"]


def test_a_bucket_lists_and_removes_as_a_disk_does(bucket, tmp_path):
    def seen(location):
        with storage.opened(location) as store:
            for name in ("a", "ab/c", "a b/c/d", "a b/c/e", "a b/f", "é/.g"):
                store.write(name, name)
            before = [store.names(inside) for inside in ("", "a", "a b", "a b/c", "é", "absent")]
            for name in ("a b/c", "a", "absent"):
                store.remove(name)
            return before, store.names(), store.names("a b"), store.read("ab/c")

    assert seen(storage.join(bucket, "like a disk")) == seen(str(tmp_path))


def test_a_source_in_a_bucket_gives_the_cache_of_the_same_files_on_a_disk(
    bucket, tmp_path, write_idx, say
):
    write_idx(tmp_path / "raw files")
    storage.Bucket(bucket, tmp_path).push("raw files")
    for name, source in (("near", "raw files"), ("far", storage.join(bucket, "raw files"))):
        say(f"data prepare mnist --source '{source}' --data-dir {name} --in-process")
    near, far = (Cache.open(tmp_path / name, "mnist", 1) for name in ("near", "far"))
    assert near.fingerprint == far.fingerprint
    assert not list((tmp_path / "far/downloads").iterdir())
    with pytest.raises(UsageError, match=r"nothing.* does not exist"):
        say(f"data prepare mnist --source '{storage.join(bucket, 'nothing')}' --data-dir none")


def test_a_refused_preparation_keeps_its_copy_of_one_file_in_a_bucket(bucket, gate, tmp_path, say):
    with storage.opened(bucket) as store:
        store.write("logs/day_0", ("1" + "\t" * 39 + "\n") * 10)
    source = storage.join(gate.uri, "logs", "day_0")
    command = f"data prepare criteo1tb --source '{source}' --data-dir data --in-process"
    with pytest.raises(UsageError, match="--holdout"):
        say(command)
    requests = []
    gate.before = requests.append
    assert "8 train, 2 validation rows" in say(f"{command} --holdout 0.2")
    assert requests and not any(map(reads_content, requests))


class SlowS3(http.server.BaseHTTPRequestHandler):
    """Takes a multipart upload more slowly than a disk gives it, and keeps only its size."""

    protocol_version = "HTTP/1.1"

    def do_PUT(self):
        self.server.sizes.append(self.read_body())
        time.sleep(0.05)
        self.answer("")

    def do_POST(self):
        self.read_body()
        kind = "Initiate" if "uploads" in self.path else "Complete"
        tag = f"{kind}MultipartUploadResult"
        self.answer(f"<{tag}><UploadId>1</UploadId><ETag>1</ETag></{tag}>")

    def read_body(self):
        if self.headers["Transfer-Encoding"] != "chunked":
            return len(self.rfile.read(int(self.headers.get("Content-Length", 0))))
        while size := int(self.rfile.readline(), 16):
            self.rfile.read(size + 2)
        self.rfile.readline()
        return int(self.headers["X-Amz-Decoded-Content-Length"])

    def answer(self, text):
        self.send_response(200)
        self.send_header("ETag", '"1"')
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


UPLOAD = """
import pathlib, re, sys
from algoray.runner.system import storage
storage.Bucket(sys.argv[1], pathlib.Path(sys.argv[2])).push("large")
print(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])
"""


def test_two_gigabytes_go_to_a_slow_server_within_300_megabytes(tmp_path):
    with (tmp_path / "large").open("wb") as file:
        file.truncate(2 * 10**9)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowS3) as server:
        server.sizes = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        uri = f"s3://runs?endpoint_override=127.0.0.1:{server.server_port}&scheme=http&region=a"
        keys = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": "none"}
        command = [sys.executable, "-c", UPLOAD, uri, tmp_path]
        peak_kib = int(subprocess.check_output(command, env=os.environ | keys))
        server.shutdown()
    print(f"peak: {peak_kib * 1024 / 1e6:.0f} MB")
    assert sum(server.sizes) >= 2 * 10**9
    assert peak_kib * 1024 < 300e6
