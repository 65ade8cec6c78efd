"""Results and data in a bucket, against an S3 server on loopback."""

import json
import secrets
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
from pyarrow import fs

from algoray.cli.app import dispatch
from algoray.runner.errors import UsageError
from algoray.runner.records.result import Result
from algoray.runner.system import storage
from algoray.runner.system.network import free_port
from algoray.trials.driver import lock
from tests.datasets.test_mnist import write_idx
from tests.launch import steps, train
from tests.submitting import KILL, fault, submission

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    if not (
        program := shutil.which("minio") or shutil.which("minio", path=Path(sys.prefix) / "s3/bin")
    ):
        pytest.skip("needs minio (conda-forge's minio-server)")
    port, console, secret = free_port("127.0.0.1"), free_port("127.0.0.1"), secrets.token_hex(8)
    home = tmp_path_factory.mktemp("s3")
    variables = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": secret, "HOME": str(home)}
    variables |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
    places = f"--address=127.0.0.1:{port}", f"--console-address=127.0.0.1:{console}"
    with (
        subprocess.Popen(
            [program, "server", "--quiet", *places, home / "data"], env=variables
        ) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            patch.setenv("AWS_ACCESS_KEY_ID", "tester")
            patch.setenv("AWS_SECRET_ACCESS_KEY", secret)
            query = f"?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
            for attempt in range(100):
                try:
                    socket.create_connection(("127.0.0.1", port)).close()
                    fs.FileSystem.from_uri(f"s3://runs{query}&allow_bucket_creation=1")[
                        0
                    ].create_dir("runs")
                    break
                except OSError:
                    assert attempt < 99
                    time.sleep(0.3)
            yield f"s3://runs{query}"
        finally:
            server.kill()


@pytest.mark.parametrize("framework", ["jax", "pytorch"])
def test_a_sharded_trial_in_a_bucket_restarts_to_the_same_weights(
    framework, bucket, tmp_path, capsys
):
    path = submission(tmp_path, framework, fault(KILL, 8, on_rank=1))
    options = {"submission": path, "shard": "full", "eval_period": 1e-6, **steps(12)}
    out = storage.join(bucket, f"my {framework} results")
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


def test_data_is_prepared_into_a_bucket_and_trained_on_from_there(bucket, tmp_path, capsys):
    data = storage.join(bucket, "data")
    dispatch(
        [
            "data",
            "prepare",
            "mnist",
            "--source",
            str(write_idx(tmp_path / "raw")),
            "--data-dir",
            data,
            "--in-process",
        ]
    )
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
