import os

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
