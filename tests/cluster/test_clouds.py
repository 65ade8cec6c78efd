"""The documented ways to a cluster, on Ray's real autoscaler and a real Slurm."""

import json
import os
import re
import shlex
import shutil
import socket
import time

import pytest

from algoray.cli.app import dispatch
from algoray.runner.records.result import Result
from benchmarks import local_s3
from tests.cluster.namespaces import HEAD, network
from tests.shared_files import ROOT, shared
from tests.submitting import fault, submission

pytestmark = [pytest.mark.release, pytest.mark.timeout(1800)]
FAKE = "ray.autoscaler._private.fake_multi_node.node_provider"
ALIVE = "import ray; ray.init('auto'); print('alive', sum(n['Alive'] for n in ray.nodes()))"


@pytest.fixture
def machine():
    with network([HEAD]) as nodes:
        yield nodes


def start_autoscaler(nodes, *, described):
    """Start a head without CPUs, whose workers are local processes that come and go."""
    from ray.autoscaler._private.fake_multi_node.node_provider import FAKE_HEAD_NODE_ID as head

    small = {"object_store_memory": 200_000_000}
    kinds = {
        "ray.head.default": ({"CPU": 0}, 0),
        "cpu": ({"CPU": 2, **small}, 1),
        "a100": ({"CPU": 0, "GPU": 4, "accelerator_type:A100": 1, **small}, 2),
    }
    lists = "initialization setup head_setup worker_setup head_start_ray worker_start_ray"
    config = {
        "cluster_name": "fake",
        "max_workers": 3,
        "head_node_type": "ray.head.default",
        "idle_timeout_minutes": 0.4,
        "upscaling_speed": 1.0,
        "auth": {},
        "docker": {},
        "file_mounts": {},
        "cluster_synced_files": [],
        "provider": {
            "type": "external",
            "module": f"{FAKE}.FakeMultiNodeProvider",
            "head_node_id": head,
            **dict.fromkeys(
                (
                    "use_node_id_as_ip",
                    "disable_node_updaters",
                    "disable_launch_config_check",
                    "launch_multiple",
                ),
                True,
            ),
        },
        "available_node_types": {
            name: {"resources": has, "node_config": {}, "max_workers": most}
            for name, (has, most) in kinds.items()
        },
        **{f"{name}_commands": [] for name in lists.split()},
    }
    # Ray's launcher leaves its file in the head's home, and KubeRay leaves none.
    path = nodes.root / ("home/ray_bootstrap_config.yaml" if described else "autoscaler.yaml")
    path.write_text(json.dumps(config))
    nodes.variables |= {
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "RAY_FAKE_CLUSTER": "1",
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": head,
        "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head,
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    nodes.start(HEAD, 0, f"--autoscaling-config={path}", "--node-ip-address=127.0.0.1")


def finish(job, succeeds=True):
    printed = job.communicate(timeout=900)[0]
    assert (job.returncode == 0) == succeeds, printed
    return printed


def alive(nodes):
    return int(re.search(r"alive (\d+)", finish(nodes.popen("python", "-c", ALIVE)))[1])


def test_the_manual_leads_from_a_head_without_cpus_to_a_score(machine, tmp_path):
    if not local_s3.PROGRAM:
        pytest.skip("needs minio (conda-forge's minio-server)")
    source, page = shared("samples/mnist"), (ROOT / "docs/clusters.md").read_text()
    steps = page[page.index("\n3. ") : page.index("\n## ", page.index("\n3. "))]
    lines = "\n".join(re.findall(r"```sh\n(.*?)```", steps, re.DOTALL)).replace("\\\n", " ")
    dispatch(["new", str(tmp_path / "my_optimizer"), "--framework", "pytorch"])
    with local_s3.LocalS3(machine.root / "s3", lambda *words: machine.on(HEAD, *words)) as s3:
        machine.variables |= s3.variables
        start_autoscaler(machine, described=True)
        # The nodes have no real GPUs, and the benchmark's data is too large.
        swaps = {
            r"s3://lab/(\w+)": rf"'s3://runs/\1{s3.query}'",
            "prepare ogbg": f"prepare mnist --source {source}",
            "sweep all": "sweep mnist --studies 2 --target 0.2 --eval-period 1",
            "--accelerator A100": "--device cpu",
            "algoray doctor": "algoray doctor --device cpu --framework pytorch",
            "--against leaderboard": "--studies 2 --json",
        }
        for old, new in swaps.items():
            lines, count = re.subn(old, new, lines)
            assert count, old
        for line in filter(str.strip, lines.splitlines()):
            printed = finish(machine.popen(*shlex.split(line), cwd=tmp_path))
        scored = json.JSONDecoder().raw_decode(printed[printed.index("{") :])[0]
        assert scored["times"]["my_optimizer"]["mnist"] > 0
        deadline = time.monotonic() + 300
        while alive(machine) > 1:
            assert time.monotonic() < deadline


def test_a_sweep_asks_an_unknown_autoscaler_for_four_gpus_a_trial(machine, tmp_path):
    start_autoscaler(machine, described=False)
    flags = "sweep digits --framework jax --studies 2 --accelerator a100 --address auto"
    flags += f" --out {tmp_path}"
    printed = finish(machine.popen("algoray", *flags.split()), succeeds=False)
    assert "up to 2 at once, each on 1 worker with 4 a100 GPUs" in printed
    assert printed.count("Ray granted GPUs") == 2 and "none works there" in printed


def test_data_prepared_by_one_job_on_a_head_without_cpus_is_found_by_the_next(
    machine, write_idx, tmp_path
):
    machine.start(HEAD, 0)
    source, project = write_idx(tmp_path / "raw"), tmp_path / "project"
    project.mkdir()
    (project / "notes.txt").write_text("mine")
    flags = f"data prepare mnist --source {source} --data-dir data"
    finish(machine.submit(project, "algoray", *flags.split()))
    assert list((machine.root / "home/data").rglob("*.arrow"))
    flags = "run mnist --framework pytorch --in-process --max-steps 2 --data-dir data"
    finish(machine.submit(project, "algoray", *flags.split()))
    (path,) = machine.root.glob("home/results/*/*/*/*/result.json")
    assert Result.read(path.parent).steps == 2


SLURM = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={root}/munge.socket,cred_expire=10
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
KillWait=5
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
NodeName={host} NodeAddr=127.0.0.1 CPUs=1
PartitionName=main Nodes={host} Default=YES
"""


def test_the_slurm_job_checkpoints_at_the_warning_requeues_itself_and_resumes(machine, tmp_path):
    if not all(map(shutil.which, ("slurmctld", "slurmd", "munged"))):
        pytest.skip("needs Debian's slurmctld, slurmd, slurm-client and munge")
    root = machine.root
    (root / "slurm.conf").write_text(SLURM.format(host=socket.gethostname(), root=root))
    (root / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
    (root / "munge.key").write_bytes(os.urandom(128))
    machine.variables |= {
        "SLURM_CONF": str(root / "slurm.conf"),
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    files = " ".join(f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "log", "seed"))
    daemons = (
        f"munged -f --socket={root}/munge.socket {files} && slurmctld && echo ready && slurmd -D"
    )
    machine.run(HEAD, "sh", "-c", daemons, until="ready")
    dispatch(["cluster", "init", "slurm", "--out", str(tmp_path)])
    script = tmp_path / "algoray.sbatch"
    script.write_text(re.sub(r"#SBATCH --(gpus|partition).*\n", "", script.read_text()))
    first = '"SLURM_RESTART_COUNT" not in os.environ'
    slow = f'before("update_params")(lambda **_: time.sleep(0.1 * ({first})))'
    path = submission(tmp_path, "pytorch", slow + fault("once('there')", 20))
    flags = f"run digits --submission {path} --max-steps 900 --no-stop-at-target"
    flags += " --budget 999 --eval-period 999 --overwrite"
    job = finish(
        machine.popen("sbatch", "--parsable", "--nodes=1", script, *flags.split(), cwd=tmp_path)
    ).split()[-1]

    def wait_for(pattern):
        deadline = time.monotonic() + 600
        while not (found := list(tmp_path.glob(pattern))):
            assert time.monotonic() < deadline, [log.read_text() for log in tmp_path.glob("*.out")]
            time.sleep(0.5)
        return found[0]

    wait_for("there")
    # What Slurm itself sends five minutes before the limit.
    finish(machine.popen("scancel", "--batch", "--signal=USR1", job))
    result = Result.read(wait_for("results/*/*/*/*/result.json").parent)
    assert (result.steps, result.preemption_count) == (900, 1)
    assert int(re.search(r"checkpoint at step (\d+)", wait_for("*.out").read_text())[1]) > 20
