"""Results and data in a bucket, against an S3 server on loopback."""

import json
import re
import select
import socket
import socketserver
import threading
import urllib.parse
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import algoray
from algoray.cli.app import dispatch
from algoray.runner.errors import UsageError, WorkerLostError
from algoray.runner.records.result import Result
from algoray.runner.system import storage
from algoray.trials.folder import lock
from algoray.trials.folder.trial_folder import remove_trial
from benchmarks.local_s3 import PROGRAM, LocalS3
from tests.launch import steps, train
from tests.submitting import KILL, fault, submission

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    if not PROGRAM:
        pytest.skip("needs minio (conda-forge's minio-server)")
    with LocalS3(tmp_path_factory.mktemp("s3")) as server, pytest.MonkeyPatch.context() as patch:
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


@pytest.mark.parametrize(
    ("framework", "background"),
    [
        ("pytorch", True),
        ("jax", False),
        pytest.param("pytorch", False, marks=pytest.mark.release),
        pytest.param("jax", True, marks=pytest.mark.release),
    ],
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
    with pytest.raises(UsageError, match="s3://absent"):
        lock.locked(bucket.replace("runs", "absent/results")).__enter__()


class Gate(socketserver.BaseRequestHandler):
    """Passes requests on to the S3 server, or fails them while its server is `down`."""

    def handle(self):
        with socket.create_connection(self.server.target) as target:
            while ready := select.select([self.request, target], [], [])[0]:
                if not (data := ready[0].recv(1 << 16)):
                    return
                if ready[0] is target:
                    self.request.sendall(data)
                elif self.server.down is not None:
                    self.request.sendall(self.server.down)
                    return
                else:
                    self.server.before(data)
                    target.sendall(data)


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


@pytest.mark.parametrize("new", ["a much longer text", "a", None])
def test_a_file_that_is_replaced_while_it_is_read_is_never_cut(new, bucket, gate):
    def replace(request):
        if request.startswith(b"GET "):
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
        with pytest.raises(OSError, match="AWS Error"):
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
