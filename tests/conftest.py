import gzip
import os
import shlex
import struct

import numpy as np
import pytest

# Tests share two cores with their own worker processes; spinning thread pools would starve them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
for name in ("RAY_ADDRESS", "ALGORAY_DATA_DIR"):
    os.environ.pop(name, None)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep tests away from the user's prepared data and compiled code."""
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module")
def cluster():
    """Connect this process to a private Ray for one module; gives its address."""
    from algoray.cluster.connection import connected

    with connected():
        import ray

        yield ray.get_runtime_context().gcs_address


@pytest.fixture
def write_idx():
    """Give the function that writes a small MNIST in the publisher's format."""

    def write(folder, train=600, test=100):
        folder.mkdir()
        rng = np.random.default_rng(0)
        for prefix, count in {"train": train, "t10k": test}.items():
            images = struct.pack(">4I", 2051, count, 28, 28) + rng.bytes(count * 784)
            labels = (
                struct.pack(">2I", 2049, count) + rng.integers(0, 10, count, np.uint8).tobytes()
            )
            (folder / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
            (folder / f"{prefix}-labels-idx1-ubyte".upper()).write_bytes(labels)
        (folder / ".DS_Store").write_text("stray")
        return folder

    return write


@pytest.fixture
def say(tmp_path, monkeypatch, capsys):
    """Give the function that runs a command line in an empty folder, and returns what it prints."""
    from algoray.cli.app import dispatch

    monkeypatch.chdir(tmp_path)

    def run(line):
        dispatch(shlex.split(line))
        return capsys.readouterr().out

    return run
