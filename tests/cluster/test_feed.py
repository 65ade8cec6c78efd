import os
import re
from pathlib import Path

import pytest

from algoray.trials.worker.loaders import run_ahead
from tests.datasets import imagenet_files
from tests.launch import steps
from tests.trials import loader_sources

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def impatient_ray_data():
    """Set before Ray starts: a feed must outlast this, as it must the default of 30 minutes."""
    os.environ["RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S"] = "1"
    yield
    del os.environ["RAY_DATA_EXECUTION_NO_PROGRESS_TIMEOUT_S"]


def test_loaders_run_while_trainers_hold_every_cpu_and_survive_a_kill(cluster, tmp_path):
    import ray

    from algoray.cluster.feed import on_ray_data

    held = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    ray.get(held.ready())
    try:
        loader_sources.check_order_and_run_ahead(tmp_path, on_ray_data, pause_s=2)
    finally:
        ray.util.remove_placement_group(held)


def test_a_trial_on_ray_data_is_the_trial_without_loaders(cluster, tmp_path):
    import algoray

    data_dir = imagenet_files.prepared(tmp_path)
    options = {"size": "tiny", "seed": 3, "data_dir": data_dir, "quiet": True, **steps(5)}
    on_ray, alone = (
        algoray.run("imagenet_resnet", "pytorch", out=tmp_path / name, **options, **how)
        for name, how in {"ray": {"loader_workers": 2}, "alone": {"in_process": True}}.items()
    )
    assert [result.hardware["loader_workers"] for result in (on_ray, alone)] == [2, 0]
    assert on_ray.weights_digest == alone.weights_digest
    log = (Path(on_ray.folder) / "worker_0.log").read_text()
    blocks = int(re.search(r"MakeBatch\): \d+ tasks executed, (\d+) blocks", log)[1])
    assert on_ray.steps <= blocks <= on_ray.steps + run_ahead(2)
