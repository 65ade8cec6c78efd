import json
import shutil
import subprocess
from importlib import resources

import jsonschema
import pytest
from ruamel.yaml import YAML

from algoray.algorithms.registry import names
from algoray.runner.errors import TrialError, UsageError
from algoray.scoring.rank.scoring import score_folder
from algoray.scoring.show.scores_json import as_dict
from algoray.workloads.registry import base_names
from tests.shared_files import ROOT
from tests.submitting import fault, notes, submission


def test_lists_and_every_commands_help(say):
    assert all(name in say("workloads") for name in (*base_names(), "imagenet_vit_glu"))
    assert [row["name"] for row in json.loads(say("algorithms --json"))] == names()
    commands = [line.split()[0] for line in say("--help").splitlines() if line.startswith("  ")]
    for command in commands[:-1]:
        assert f"Usage: algoray {command}" in say(f"{command} --help")


def test_the_official_command_line_gives_the_official_folders_and_keys(say, tmp_path, write_idx):
    path = submission(
        tmp_path,
        "idle",
        'before("init_optimizer_state")(lambda *a: note([a[3].rate, a[4].tolist()]))',
    )
    write_idx(tmp_path / "data")
    (tmp_path / "space.json").write_text('[{"rate": 1}, {"rate": 2}, {"rate": 3}]')
    line = (
        "submission-runner --framework=pytorch --workload mnist --submission_path=mine.py "
        "--tuning_search_space=space.json --num_tuning_trials=2 --experiment_dir=runs "
        "--experiment_name=mine/study_0 --data_dir=data --max_global_steps=3 -rng_seed 7 "
        "--notorch_compile --save_checkpoints=false --in-process"
    )
    assert "Final mnist score: inf" in say(line)
    first, second = notes(path)
    assert first == [1, [1325645463, 1860839062]] and second[0] == 2 and second[1] != first[1]
    trial = tmp_path / "runs/mine/study_0/mnist_pytorch/trial_2"
    assert json.loads((trial / "meta_data_0.json").read_text())["workload.step_hint"] == 7813
    assert json.loads((trial / "flags_0.json").read_text())["tuning_ruleset"] == "external"
    assert not list(trial.glob("checkpoint_*"))
    assert "mnist" in as_dict(score_folder(tmp_path / "runs"))["times"]["mine"]
    with pytest.raises(UsageError, match="--overwrite"):
        say(line)
    say(f"{line} --resume_last_run --num_tuning_trials=3 --hparam_start_index=1")
    assert [rate for rate, _ in notes(path)] == [3]
    say(f"{line} --overwrite --num_tuning_trials=1 --skip_evals")
    assert [path.name for path in trial.parent.iterdir()] == ["trial_1"]


@pytest.mark.slow
def test_check_finds_a_fault_that_only_a_resume_would_meet(say, tmp_path):
    say("new mine --framework pytorch")
    assert "digits    ok" in say("check mine --workloads digits")
    # No checkpoint can hold the position of a generator.
    forgetful = "KEPT = (n for n in range(9))\n" + fault("next(KEPT)", 0)
    submission(tmp_path, "pytorch", forgetful)
    (verdict,) = json.loads(say("check mine.py --workloads digits --json"))
    assert "position of KEPT" in verdict["note"] and "cannot be resumed" in verdict["note"]
    again = 'if once("began") is False: raise ValueError("second start")'
    submission(
        tmp_path, "pytorch", f'@before("init_optimizer_state")\ndef _(*a, **k):\n    {again}'
    )
    with pytest.raises(TrialError, match=r"(?s)1 of 1 checks failed.*second start"):
        say("check mine.py --workloads digits")


@pytest.mark.release
@pytest.mark.parametrize(
    ("entry", "framework"),
    [(name, framework) for name in names() for framework in ("jax", "pytorch")]
    + [(ROOT / "tests/submissions/jax_pmap.py", "jax")],
    ids=lambda value: getattr(value, "stem", value),
)
def test_check_passes_on_every_workload(entry, framework, say):
    verdicts = json.loads(say(f"check {entry} --framework {framework} --json"))
    assert {verdict["workload"]: verdict["status"] for verdict in verdicts} == dict.fromkeys(
        base_names(), "ok"
    )
    assert not [
        verdict for verdict in verdicts if "NaN" in verdict["note"] or "resume" in verdict["note"]
    ]


@pytest.mark.parametrize("cloud", ["aws", "gcp"])
def test_launcher_files_suit_rays_schema_and_hide_the_dashboard(cloud, say, tmp_path):
    say(f"cluster init {cloud}")
    launcher = YAML(typ="safe").load((tmp_path / f"{cloud}.yaml").read_text())
    schema = json.loads((resources.files("ray.autoscaler") / "ray-schema.json").read_text())
    jsonschema.validate(launcher, schema)
    assert "--dashboard-host=127.0.0.1" in launcher["head_start_ray_commands"][-1]
    head, worker = (kind["node_config"] for kind in launcher["available_node_types"].values())
    if cloud == "aws":
        assert (
            "IamInstanceProfile" in head and "iam:PassRole" in (tmp_path / "aws.yaml").read_text()
        )
    else:
        assert worker["metadata"]["items"][0]["key"] == "install-nvidia-driver"
        zone = launcher["provider"]["availability_zone"]
        assert (
            worker["disks"][0]["initializeParams"]["diskType"] == f"zones/{zone}/diskTypes/pd-ssd"
        )
    assert ".*" in (tmp_path / "Dockerfile.dockerignore").read_text().splitlines()
    (tmp_path / "Dockerfile").write_text("mine")
    with pytest.raises(UsageError, match="exists already"):
        say(f"cluster init {cloud}")


def test_the_kuberay_job_has_a_token_no_ingress_and_a_command_that_parses(say, tmp_path):
    say("cluster init kuberay")
    job = YAML(typ="safe").load((tmp_path / "rayjob.yaml").read_text())["spec"]
    cluster = job["rayClusterSpec"]
    assert cluster["authOptions"] == {"mode": "token"}
    assert cluster["headGroupSpec"]["rayStartParams"]["num-gpus"] == "0"
    assert cluster["headGroupSpec"]["serviceType"] == "ClusterIP"
    pod = cluster["workerGroupSpecs"][0]["template"]["spec"]
    (worker,) = pod["containers"]
    assert 120 < int(worker["env"][0]["value"]) < pod["terminationGracePeriodSeconds"]
    assert "ephemeral-storage" in worker["resources"]["requests"]
    assert "27 trials" in say(
        job["entrypoint"].removeprefix("algoray").replace("s3://CHANGE/", "") + " --dry-run"
    )


def test_scripts_pass_shellcheck(say):
    if not shutil.which("shellcheck"):
        pytest.skip("needs shellcheck")
    say("cluster init slurm")
    assert subprocess.run(["shellcheck", "algoray.sbatch", ROOT / ".ci/run"]).returncode == 0
