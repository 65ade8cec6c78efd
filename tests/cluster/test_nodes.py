"""A head and two worker nodes, used through the real `ray job submit`."""

import shutil
import subprocess
import time

import pytest

from algoray.runner.records.result import Result
from tests.cluster.namespaces import address, three_nodes
from tests.launch import steps, train
from tests.shared_files import ROOT
from tests.submitting import FREEZE, fault, notes, submission

STEPS = "--seed 1 --max-steps 20 --no-stop-at-target --budget 3600"
# The step at which the test does its harm waits until it has been done.
WAITING = "while not (NOTES / 'harmed').exists(): time.sleep(0.1)"


@pytest.fixture(scope="module")
def nodes():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")
        with three_nodes() as made:
            yield made


@pytest.fixture
def home(tmp_path):
    """The user's own folder, which is sent with a job."""
    (tmp_path / "home").mkdir()
    (tmp_path / "home/notes.txt").write_text("mine")
    return tmp_path / "home"


def finish(job, *, succeeds=True):
    printed = job.communicate(timeout=600)[0]
    assert (job.returncode == 0) == succeeds, printed
    return printed


def only_result(out):
    (path,) = out.glob("*/*/*/trial_*/result.json")
    return Result.read(path.parent)


def hosts(result):
    return [worker["node"] for worker in result.hardware["workers"]]


def wait_for(path, job):
    while not path.exists():
        assert job.poll() is None, job.stdout.read()
        time.sleep(0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("framework", "shard"),
    [("jax", "full"), pytest.param("pytorch", "none", marks=pytest.mark.release)],
)
def test_two_nodes_match_one_with_a_submission_of_several_files(
    framework, shard, nodes, home, tmp_path
):
    path = submission(home / "mine", framework, "from .helper import NAME", "submission.py")
    path.with_name("helper.py").write_text("NAME = 1")
    flags = f"--submission mine --nodes 2 --shard {shard} {STEPS} --out {tmp_path}/out"
    printed = finish(nodes.submit(home, "algoray", "run", "digits", *flags.split()))
    result = only_result(tmp_path / "out")
    assert sorted(hosts(result)) == [address(2), address(3)]
    alone = train("digits", framework, tmp_path, submission=path, **steps(20))
    assert result.metrics["validation/loss"] == pytest.approx(
        alone.metrics["validation/loss"], abs=1e-5
    )
    written = b"".join(
        file.read_bytes() for file in (tmp_path / "out").rglob("*") if file.is_file()
    )
    assert nodes.variables["RAY_AUTH_TOKEN"] not in printed + written.decode("latin-1")


@pytest.mark.slow
def test_storage_that_is_not_shared_fails_before_the_first_step_naming_the_node(
    nodes, home, tmp_path
):
    path = submission(tmp_path, "pytorch", 'once("imported")')
    flags = f"--submission {path} --out {nodes.private}/out"
    printed = finish(nodes.submit(home, "algoray", "run", "digits", *flags.split()), succeeds=False)
    assert "is not shared" in printed and (address(2) in printed or address(3) in printed)
    assert not (tmp_path / "imported").exists()


@pytest.mark.slow
def test_a_fixed_cluster_that_is_too_small_fails_at_once(nodes):
    flags = f"--address {address(1)}:6379 --workers 8 --out {nodes.root}/out"
    printed = finish(nodes.popen("algoray", "run", "digits", *flags.split()), succeeds=False)
    assert "8 workers" in printed and "only 4 CPUs on 2 nodes" in printed


@pytest.mark.release
def test_tiny_imagenet_is_prepared_on_the_cluster_and_loaded_on_another_node_through_a_kill(
    nodes, home, tmp_path
):
    from tests.datasets.imagenet_files import write_tree

    write_tree(tmp_path / "raw")
    data = "--data-dir", tmp_path / "data"
    finish(
        nodes.submit(
            home, "algoray", "data", "prepare", "imagenet", "--source", tmp_path / "raw", *data
        )
    )
    killing = "[p.kill() for p in psutil.process_iter() if 'MakeBatch' in ''.join(p.cmdline()[:1])]"
    path = submission(tmp_path, "pytorch", fault(f"once('there')\n        {WAITING}", 3))
    # The trainer holds one of the four CPUs, so not all three loaders fit beside it.
    flags = f"--submission {path} --size tiny --loader-workers 3 --loader-placement any {STEPS}"
    flags += f" --out {tmp_path}/out --local-cache {nodes.private}/cache"
    job = nodes.submit(home, "algoray", "run", "imagenet_resnet", *flags.split(), *data)
    wait_for(tmp_path / "there", job)
    (other,) = (node for node in (2, 3) if "TrainWorker" not in nodes.processes(node))
    assert "MakeBatch" in nodes.processes(other)
    finish(nodes.popen("python", "-c", f"import psutil; {killing}", node=other))
    (tmp_path / "harmed").touch()
    finish(job)
    assert all(list(nodes.root.glob(f"n{node}/cache/**/*.arrow")) for node in (2, 3))
    options = {"submission": path, "size": "tiny", "data_dir": tmp_path / "data", **steps(20)}
    alone, result = (
        train("imagenet_resnet", "pytorch", tmp_path, loader_workers=0, **options),
        only_result(tmp_path / "out"),
    )
    assert (result.weights_digest, result.preemption_count) == (alone.weights_digest, 0)


@pytest.mark.release
def test_a_sweep_from_a_bare_checkout_spreads_over_the_nodes(nodes, tmp_path):
    listed = subprocess.check_output(
        ["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True
    )
    for name in (name for name in listed.splitlines() if not name.startswith("tests/")):
        (tmp_path / "checkout" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, tmp_path / "checkout" / name, follow_symlinks=False)
    meeting = """
    import algoray
    assert "runtime_resources" in algoray.__file__
    (NOTES / f"{os.stat(os.environ['RAY_TMPDIR']).st_ino}.here").touch()
    while len(list(NOTES.glob("*.here"))) < 2:
        time.sleep(0.1)
    """
    path = submission(tmp_path, "idle", meeting)
    flags = f"--framework pytorch --submission {path} --workers 2 --studies 2 --max-steps 2"
    flags += f" --out {tmp_path}/out"
    finish(
        nodes.submit(
            tmp_path / "checkout", "python", "-m", "algoray", "sweep", "digits", *flags.split()
        )
    )
    placed = sorted(hosts(Result.read(p.parent)) for p in tmp_path.glob("out/*/*/*/*/result.json"))
    assert placed == [[address(2)] * 2, [address(3)] * 2]


@pytest.mark.release
def test_a_sweep_ends_a_frozen_worker_on_another_node(nodes, home, tmp_path):
    path = submission(tmp_path, "pytorch", fault(f"note(os.getpid()); {FREEZE}"))
    flags = f"--submission {path} --studies 1 --frozen-after 4 {STEPS} --out {tmp_path}/out"
    finish(nodes.submit(home, "algoray", "sweep", "digits", *flags.split()))
    result = only_result(tmp_path / "out")
    assert (result.steps, result.preemption_count) == (20, 1) and hosts(result) != [address(1)]
    gone = f"import psutil; assert not psutil.pid_exists({notes(path)[0]})"
    for node in (2, 3):
        finish(nodes.popen("python", "-c", gone, node=node))


@pytest.mark.release
def test_nothing_is_left_after_ray_job_stop(nodes, home, tmp_path):
    path = submission(tmp_path, "pytorch", fault("time.sleep(600)", 3))
    job = nodes.submit(
        home, "algoray", "run", "digits", "--submission", path, "--out", tmp_path, name="stopped"
    )
    wait_for(tmp_path / "fault", job)

    def left():
        return any(
            word in nodes.processes(node)
            for node in (1, 2, 3)
            for word in ("TrainWorker", "TrainController", "algoray run")
        )

    assert left()
    finish(nodes.popen("ray", "job", "stop", "stopped"))
    job.communicate(timeout=120)
    deadline = time.monotonic() + 60
    while left():
        assert time.monotonic() < deadline
        time.sleep(0.5)


def harmed(nodes, home, tmp_path, framework, layout, harm):
    """Run with `harm(node of rank 0)` at step 11, and check the weights against an unbroken run."""
    whose = "(NOTES / 'node').write_text(__import__('ray').util.get_node_ip_address()); "
    path = submission(tmp_path, framework, fault(f"{whose}once('there')\n        {WAITING}"))
    flags = f"--submission {path} {layout} --eval-period 1e-6 --frozen-after 4 {STEPS}"
    flags += f" --out {tmp_path}/out"
    job = nodes.submit(home, "algoray", "run", "digits", *flags.split())
    wait_for(tmp_path / "there", job)
    node = int((tmp_path / "node").read_text().rpartition(".")[2])
    harm(node)
    (tmp_path / "harmed").touch()
    finish(job)
    result = only_result(tmp_path / "out")
    unbroken = train("digits", framework, tmp_path, 2, submission=path, **steps(20))
    assert result.weights_digest == unbroken.weights_digest and result.preemption_count >= 1
    return node, result


@pytest.mark.release
@pytest.mark.parametrize("framework", ["jax", "pytorch"])
def test_a_link_cut_and_restored(framework, nodes, home, tmp_path):
    def cut(node):
        nodes.link(node, "nomaster")
        time.sleep(9)
        nodes.link(node, "master br0")

    harmed(nodes, home, tmp_path, framework, "--nodes 2", cut)


@pytest.mark.release
@pytest.mark.parametrize("framework", ["jax", "pytorch"])
def test_a_whole_node_killed(framework, nodes, home, tmp_path):
    node, result = harmed(nodes, home, tmp_path, framework, "--workers 2", nodes.kill)
    nodes.start(node, 2)
    assert address(node) not in hosts(result)


@pytest.mark.release
def test_a_draining_node_gets_a_checkpoint_first(nodes, home, tmp_path):
    def drain(node):
        script = """import ray; ray.init("auto")
print({node["NodeManagerAddress"]: node["NodeID"] for node in ray.nodes() if node["Alive"]})"""
        listed = finish(nodes.popen("python", "-c", script))
        node_id = listed.partition(f"'{address(node)}': '")[2].partition("'")[0]
        why = "--reason", "DRAIN_NODE_REASON_PREEMPTION", "--reason-message", "test"
        finish(
            nodes.popen(
                "ray", "drain-node", f"--address={address(1)}:6379", "--node-id", node_id, *why
            )
        )
        time.sleep(4)

    node, result = harmed(nodes, home, tmp_path, "pytorch", "--workers 2", drain)
    nodes.kill(node)
    nodes.start(node, 2)
    assert address(node) not in hosts(result) and result.preemption_count == 1
