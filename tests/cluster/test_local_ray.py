"""The command with a private Ray of its own, as a newcomer runs it."""

import contextlib
import json
import os
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from algoray.cluster import connection
from algoray.cluster.connection import private_ray
from algoray.runner.errors import UsageError
from algoray.runner.records.result import Result
from tests.launch import algoray, steps, train
from tests.shared_files import ROOT
from tests.submitting import notes, rows, submission

SLOW_STEPS = 'before("update_params")(lambda **_: time.sleep(0.05))'


@contextlib.contextmanager
def started(*arguments, cwd):
    command = [sys.executable, "-m", "algoray", *map(str, arguments)]
    with subprocess.Popen(
        command, cwd=cwd, stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as running:
        try:
            yield running
        finally:
            running.kill()


def wait_for(condition, running):
    deadline = time.monotonic() + 300
    while not condition():
        assert running.poll() is None and time.monotonic() < deadline, running.stderr.read()
        time.sleep(0.05)


def assert_gone(processes):
    _, left = psutil.wait_procs(processes, timeout=30)
    assert not [process.cmdline() for process in left if process.status() != psutil.STATUS_ZOMBIE]


@pytest.mark.slow
def test_digits_reaches_its_target_on_two_workers_that_inherit_the_environment(tmp_path):
    listener = socket.create_server(("127.0.0.1", 0))
    proxy = f"http://127.0.0.1:{listener.getsockname()[1]}"
    path = submission(
        tmp_path, "jax", 'print("hello"); note([os.environ["MINE"], os.environ["HOME"]])'
    )
    done = algoray(
        *f"run digits --workers 2 --device cpu --submission {path} --json".split(),
        cwd=tmp_path,
        env={
            **os.environ,
            "MINE": "yes",
            "no_proxy": "",
            "http_proxy": proxy,
            "https_proxy": proxy,
        },
    )
    assert not select.select([listener], [], [], 0)[0], "loopback traffic went to the proxy"
    result = json.loads(done.stdout)
    assert (result["status"], result["hardware"]["devices"]) == ("reached", ["cpu", "cpu"])
    assert notes(path, 1) == [["yes", str(Path.home())]]
    assert all(
        line.startswith(("Training", "step", "hello", "Starting", "Warning: A step takes"))
        for line in done.stderr.splitlines()
    )
    assert "hello" in done.stderr and "Ray" in (Path(result["folder"]) / "ray.log").read_text()


@pytest.mark.parametrize(
    ("framework", "number"),
    [
        pytest.param("pytorch", signal.SIGINT, marks=pytest.mark.slow),
        pytest.param("jax", signal.SIGKILL, marks=pytest.mark.release),
    ],
)
def test_ray_stays_on_loopback_ends_with_its_driver_and_the_run_resumes(
    framework, number, tmp_path, monkeypatch
):
    monkeypatch.setenv("XLA_FLAGS", "--xla_backend_optimization_level=0")
    path = submission(tmp_path, framework, SLOW_STEPS)
    options = {"submission": path, "eval_period": 0.5, "seed": 1, **steps(80)}
    flags = f"--submission {path} --eval-period 0.5 --seed 1 --max-steps 80"
    flags += " --no-stop-at-target --budget 3600"
    with started(
        "run", "digits", "--workers", 2, "--device", "cpu", *flags.split(), cwd=tmp_path
    ) as running:
        wait_for(lambda: len(list(tmp_path.glob("results/*/*/*/*/*/manifest.json"))) > 1, running)
        family = psutil.Process(running.pid).children(recursive=True)
        ends = set()
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                ends |= {
                    end.ip for c in process.net_connections() for end in (c.laddr, c.raddr) if end
                }
        # Ctrl-C reaches the whole process group.
        (os.killpg if number == signal.SIGINT else os.kill)(running.pid, number)
        assert running.wait(120) in (130, -signal.SIGKILL)
    assert ends and ends <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
    assert_gone(family)
    resumed = train("digits", framework, tmp_path / "results", 2, resume=True, **options)
    assert resumed.preemption_count == 1
    assert (
        resumed.weights_digest == train("digits", framework, tmp_path, 2, **options).weights_digest
    )


@pytest.mark.parametrize(
    "framework",
    [
        pytest.param("pytorch", marks=pytest.mark.slow),
        pytest.param("jax", marks=pytest.mark.release),
    ],
)
def test_a_sweep_on_tune_runs_side_by_side_survives_a_kill_and_scores(framework, tmp_path):
    flags = f"sweep digits --ruleset external --studies 2 --trials 2 --framework {framework}"
    flags += " --device cpu"

    def results():
        return {path: path.read_bytes() for path in tmp_path.glob("results/*/*/*/*/result.json")}

    def owners():
        return len(list(tmp_path.glob("results/*/*/*/trial_*/.owner")))

    with started(*flags.split(), "--max-concurrent", 2, cwd=tmp_path) as running:
        wait_for(lambda: len(results()) >= 1 and owners() == 2, running)
        family = psutil.Process(running.pid).children(recursive=True)
    assert_gone(family)
    finished = results()
    assert "best hyperparameters" in algoray(*flags.split(), "--resume", cwd=tmp_path).stdout
    assert len(results()) == 4 and finished.items() <= results().items()
    assert {Result.read(path.parent).status for path in results()} <= {
        "reached",
        "pruned",
        "missed",
    }
    from ray.tune import ExperimentAnalysis

    tables = ExperimentAnalysis(
        str(next(tmp_path.glob("results/.tune/*")))
    ).trial_dataframes.values()
    told = {table["config/folder"][0]: list(table["score"]) for table in tables if len(table)}
    ran = [result for path in results() if (result := Result.read(path.parent)).metrics]
    assert told == {r.folder: pytest.approx([row["score"] for row in rows(r)]) for r in ran}
    scored = json.loads(algoray("score", "results", "--json", cwd=tmp_path).stdout)
    assert scored["times"]["nadamw"]["digits"] > 0
    algoray("report", "results", cwd=tmp_path)
    assert "digits" in (tmp_path / "results/report.html").read_text()


def test_a_ray_that_lacks_a_guard_is_not_started(monkeypatch):
    from ray._private.node import Node

    monkeypatch.delattr(Node, "start_api_server")
    with pytest.raises(UsageError, match="starts no local Ray"), private_ray():
        pytest.fail("Ray began")


@pytest.mark.release
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("version", ["2.60"])
def test_another_minor_version_of_ray_runs_a_sweep(version, tmp_path):
    install = f"-m pip install --quiet --no-deps --target {tmp_path}/ray ray=={version}.*"
    subprocess.run([sys.executable, *install.split()], check=True)
    flags = "sweep digits --framework pytorch --studies 1 --workers 2"
    flags += " --loader-workers 1 --max-steps 5 --json"
    path = os.pathsep.join([f"{tmp_path}/ray", str(ROOT)])
    done = algoray(*flags.split(), cwd=tmp_path, env={**os.environ, "PYTHONPATH": path})
    (trial,) = json.loads(done.stdout)["trials"]
    assert trial["steps"] == 5 and trial["versions"]["ray"].startswith(version)


def test_the_address_that_stands_for_no_dashboard_is_never_contacted(monkeypatch):
    from ray.util import state

    for name, value in connection._NO_DASHBOARD.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("socket.getaddrinfo", lambda *_: pytest.fail("a name was looked up"))
    with pytest.raises(RuntimeError, match="does not exist"):
        state.get_actor("0" * 32)
