"""Trials on one shared Ray, which has four logical GPUs."""

import concurrent.futures
import json
import zipfile

import pytest

import algoray
from algoray.cli.app import dispatch
from algoray.cluster.connection import private_ray
from tests.launch import steps, train
from tests.submitting import FRAMEWORKS, FREEZE, KILL, fault, notes, submission
from tests.trials.test_sweep import SCRIPTED

pytestmark = pytest.mark.slow
QUICK_XLA = "--xla_backend_optimization_level=0"


@pytest.fixture(scope="module", autouse=True)
def ray_with_gpus():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_FLAGS", QUICK_XLA)
        patch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")
        with private_ray(num_gpus=4):
            yield


def run(tmp_path, **options):
    return algoray.run("digits", **{"out": tmp_path / "ray", "seed": 1, "device": "cpu", **options})


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_killed_and_frozen_workers_restart_and_a_busy_one_does_not(framework, tmp_path, capsys):
    # The last holds Python's lock without a break, as a compiler may, for over twice the limit.
    busy = "start = time.time(); sum(range(10**7)); sum(range(int(5e7 / (time.time() - start))))"
    added = "".join(
        fault(what, step, rank).replace('"fault"', f'"fault{step}"')
        for what, step, rank in ((KILL, 5, 0), (FREEZE, 11, 1), (busy, 15, 1))
    )
    options = {
        "submission": submission(tmp_path, framework, added),
        "eval_period": 1e-6,
        **steps(20),
    }
    result = run(tmp_path, workers=2, frozen_after=2, **options)
    said = [line for line in capsys.readouterr().err.splitlines() if "Restarting" in line]
    assert result.preemption_count == len(said) == 2 and "frozen" in said[1]
    assert (
        result.weights_digest == train("digits", framework, tmp_path, 2, **options).weights_digest
    )


def test_a_bug_shows_once_without_ray_and_is_not_retried(tmp_path):
    path = submission(tmp_path, "pytorch", "note(1)\n" + fault("1 / 0", 2, on_rank=1))
    with pytest.raises(algoray.TrialError) as caught:
        run(tmp_path, submission=path, workers=2)
    assert str(caught.value).count("ZeroDivisionError") == 1 and "/ray/" not in str(caught.value)
    assert notes(path) == [1]


@pytest.mark.parametrize(
    ("framework", "layout"), [("jax", {"devices_per_worker": 2}), ("pytorch", {"workers": 2})]
)
def test_concurrent_trials_never_share_a_gpu(framework, layout, tmp_path):
    meeting = """
    note(os.environ["CUDA_VISIBLE_DEVICES"].split(","))
    (NOTES.parent / f"{NOTES.name}.here").touch()
    while len(list(NOTES.parent.glob("*.here"))) < 2:
        time.sleep(0.1)
    """
    paths = [submission(tmp_path / name, "idle", meeting) for name in "ab"]
    options = {"framework": framework, "device": "gpu", "quiet": True, **layout, **steps(1)}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        results = list(pool.map(lambda path: run(path.parent, submission=path, **options), paths))
    seen = [notes(path)[0] for path in paths]
    granted = [
        [gpu for w in result.hardware["workers"] for gpu in w["gpu_ids"]] for result in results
    ]
    assert seen == granted and sorted(granted[0] + granted[1]) == list("0123")


def test_a_cluster_that_is_too_small_fails_at_once_or_after_the_wait_asked_for(tmp_path, capsys):
    with pytest.raises(algoray.UsageError, match=r"8 GPUs.*only 4 GPUs"):
        run(tmp_path, device="gpu", gpus_per_node=8)
    with pytest.raises(algoray.UsageError, match="Waited 6 s for 1 worker with 8 GPUs"):
        run(tmp_path, device="gpu", gpus_per_node=8, wait_for_nodes=6)
    assert "Waiting up to 6 s" in capsys.readouterr().err and not (tmp_path / "ray").exists()


def test_a_sweep_that_gets_no_nodes_stops_and_fails_no_trial(tmp_path):
    with pytest.raises(algoray.AlgorayError, match=r"No trial could get.*--resume"):
        algoray.sweep("digits", gpus_per_node=8, wait_for_nodes=2, out=tmp_path)
    assert not list(tmp_path.rglob("result.json"))


def test_a_step_that_hangs_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr("algoray.cluster.health._STEP_S", 2)
    path = submission(tmp_path, "pytorch", fault("time.sleep(600)", 2))
    with pytest.raises(algoray.AlgorayError, match="Step 2 has hung"):
        run(tmp_path, submission=path, frozen_after=3, max_restarts=0)


def test_an_autoscaling_cluster_is_waited_for(tmp_path):
    import ray
    from ray.core.generated.autoscaler_pb2 import ClusterConfig

    from algoray.cluster import nodes

    promise = ClusterConfig()
    resources = {"CPU": 48, "GPU": 4, "accelerator_type:A100": 1}
    promise.node_group_configs.add(name="a100", max_count=2, resources=resources)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ray._private.state.state, "get_cluster_config", lambda: promise)
        patch.setattr(nodes, "WAIT_S", 1)
        with pytest.raises(algoray.UsageError, match=r"Waited 1 s for 2 workers with 8 A100 GPUs"):
            run(tmp_path, device="gpu", nodes=2, gpus_per_node=4, accelerator="A100")
        with pytest.raises(algoray.UsageError, match="only 8 GPUs"):
            run(tmp_path, device="gpu", nodes=4, gpus_per_node=4)


def test_asha_stops_a_laggard(tmp_path):
    # ASHA compares metrics, so the slow point must look worse before either reaches the target.
    added = SCRIPTED.replace(
        "global_step + 1 >= hyperparameters.steps", "0.9 / hyperparameters.steps"
    )
    space = [{"steps": 1}, {"steps": 2}]
    options = {"studies": 1, "budget": 4, "eval_period": 0.3, "max_concurrent": 1, "device": "cpu"}
    path = submission(tmp_path, "idle", added)
    found = algoray.sweep(
        "digits",
        "pytorch",
        path,
        search_space=space,
        scheduler="asha",
        seed=0,
        out=tmp_path,
        **options,
    )
    assert [(t.config["hparams"]["steps"], t.status) for t in found.trials] == [
        (1, "missed"),
        (2, "pruned"),
    ]
    assert "scheduler: asha" in found.trials[1].departures


def test_doctor_names_the_fault_and_measures_a_collective(tmp_path, capsys):
    with pytest.raises(algoray.AlgorayError, match="Ray offers 4 GPUs, and nvidia-smi finds 0"):
        dispatch(f"doctor --framework pytorch --out {tmp_path} --json".split())
    found = json.loads(capsys.readouterr().out)
    assert len(found["failures"]) == 1 and found["nodes"][0]["storage"] == "shared"
    assert found["collectives"]["pytorch"]["megabytes_per_s"] > 0


@pytest.mark.release
def test_requirements_are_installed_on_request(tmp_path):
    wheel = tmp_path / "made_up-1-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr("made_up.py", "ANSWER = 42")
        archive.writestr(
            "made_up-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: made-up\nVersion: 1"
        )
        archive.writestr(
            "made_up-1.dist-info/WHEEL",
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
        )
        archive.writestr("made_up-1.dist-info/RECORD", "")
    (tmp_path / "requirements.txt").write_text(f"# ours\r\n--no-index\r\n{wheel}\r\n")
    path = submission(tmp_path, "pytorch", "import made_up\nnote(made_up.ANSWER)")
    with pytest.raises(algoray.UsageError, match="--install-requirements"):
        run(tmp_path, submission=path, **steps(1))
    run(tmp_path, submission=path, install_requirements=True, **steps(1))
    assert notes(path) == [42]
