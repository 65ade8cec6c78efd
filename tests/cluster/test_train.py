"""Trials on one shared Ray, which has four logical GPUs."""

import concurrent.futures
import json
import os
import shutil
import time
import zipfile

import filelock
import pytest

import algoray
from algoray.cli.app import dispatch
from algoray.cluster.connection import private_ray
from algoray.cluster.train import OnRay
from algoray.datasets.corpus import find_corpus
from algoray.datasets.preparation import prepare
from algoray.runner.options.config import Options, RunConfig
from algoray.trials.driver.console import Quiet
from algoray.trials.driver.layout import choose_layout
from algoray.trials.run import run_job
from algoray.trials.sources import node_copy
from tests.launch import Transcript, steps, train
from tests.submitting import FREEZE, KILL, SCRIPTED, fault, notes, rows, submission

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


@pytest.mark.parametrize("framework", ["jax", pytest.param("pytorch", marks=pytest.mark.release)])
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
    def meet(context):
        (tmp_path / f"{context.attempt}.here").touch()
        while len(list(tmp_path.glob("*.here"))) < 2:
            time.sleep(0.1)
        granted = [gpu for own in context.peers.gather(context.gpu_ids) for gpu in own]
        return os.environ["CUDA_VISIBLE_DEVICES"].split(","), granted

    options = Options(framework=framework, device="gpu", **layout)
    chosen = choose_layout(options, OnRay().nodes(options))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        seen, granted = zip(
            *pool.map(lambda _: run_job(meet, OnRay(), chosen, options, Quiet()), "ab"), strict=True
        )
    assert seen == granted and sorted(granted[0] + granted[1]) == list("0123")


@pytest.mark.release
def test_data_is_copied_to_a_node_while_its_gpus_are_free(tmp_path, write_idx):
    import ray

    prepare(find_corpus("mnist"), tmp_path / "data", write_idx(tmp_path / "raw"))
    places = {"data_dir": str(tmp_path / "data"), "local_cache": str(tmp_path / "local")}
    options = RunConfig(workload="mnist", framework="pytorch", device="gpu", workers=1, **places)
    copies = node_copy("mnist", options).make()
    shutil.rmtree(copies / "mnist.cache")

    def find_copy(_):
        return (copies / "mnist.cache/manifest.json").exists()

    layout, view = choose_layout(options, OnRay().nodes(options)), Transcript()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        # As if another trial were copying, for long enough that this one looks for another node.
        with filelock.FileLock(copies / ".mnist.lock"):
            job = pool.submit(run_job, find_copy, OnRay(), layout, options, view)
            while not (
                job.done() or any(map(avoids_a_node, ray.util.placement_group_table().values()))
            ):
                time.sleep(0.1)
            everything = ray.util.placement_group([{"GPU": 4}])
            assert everything.wait(60) and not job.done()
            ray.util.remove_placement_group(everything)
        assert job.result()
    assert any("Copying the data" in line for line in view.said)


def avoids_a_node(group):
    """Say whether it is a request for one GPU that was given up without a node."""
    return (
        group["bundles"] == {0: {"GPU": 1}}
        and not group["bundles_to_node_id"][0]
        and group["state"] == "REMOVED"
    )


def test_gpus_that_do_not_work_are_an_error(tmp_path):
    with pytest.raises(algoray.UsageError, match="none works there"):
        run(tmp_path, device="gpu", framework="pytorch", workers=1)


def test_a_cluster_that_is_too_small_fails_at_once_or_after_the_wait_asked_for(tmp_path, capsys):
    with pytest.raises(algoray.UsageError, match=r"8 GPUs.*only 4 GPUs"):
        run(tmp_path, device="gpu", gpus_per_node=8)
    with pytest.raises(algoray.UsageError, match="Waited 6 s for 1 worker with 8 GPUs"):
        run(tmp_path, device="gpu", gpus_per_node=8, wait_for_nodes=6)
    assert "Waiting up to 6 s" in capsys.readouterr().err and not (tmp_path / "ray").exists()


@pytest.mark.release
def test_a_sweep_that_gets_no_nodes_stops_and_fails_no_trial(tmp_path):
    with pytest.raises(algoray.AlgorayError, match=r"No trial could get.*--resume"):
        algoray.sweep("digits", gpus_per_node=8, wait_for_nodes=2, out=tmp_path)
    assert not list(tmp_path.rglob("trial_*/result.json"))


@pytest.mark.release
def test_a_step_that_hangs_past_the_budget_is_given_up(tmp_path):
    path = submission(tmp_path, "pytorch", fault("time.sleep(600)", 5))
    with pytest.raises(algoray.AlgorayError, match=r"training at step 5, in .*mine.py"):
        run(tmp_path, submission=path, budget=3, frozen_after=3, max_restarts=0)


@pytest.mark.parametrize(
    "name",
    ["median", *(pytest.param(name, marks=pytest.mark.release) for name in ("pausing", "asha"))],
)
def test_tunes_schedulers_stop_a_laggard_and_its_tools_open_the_experiment(name, tmp_path):
    from ray import tune

    class PausesOnce(tune.schedulers.FIFOScheduler):
        def on_trial_result(self, tune_controller, trial, result):
            pauses = trial.config["trial"] == 1 and result["training_iteration"] == 3
            return self.PAUSE if pauses else self.CONTINUE

    rules = {"time_attr": "score", "grace_period": 0.5, "min_samples_required": 1}
    scheduler = {
        "asha": "asha",
        "median": tune.schedulers.MedianStoppingRule(**rules),
        "pausing": PausesOnce(),
    }[name]
    # Schedulers compare metrics, so the slow point must look worse while neither has arrived.
    added = SCRIPTED.replace(
        "global_step + 1 >= hyperparameters.steps", "0.9 / hyperparameters.steps"
    )
    path, space = submission(tmp_path, "idle", added), [{"steps": 1}, {"steps": 2}]
    options = {"studies": 1, "budget": 6, "eval_period": 0.3, "max_concurrent": 1, "device": "cpu"}
    found = algoray.sweep(
        "digits",
        "pytorch",
        path,
        search_space=space,
        scheduler=scheduler,
        seed=0,
        out=tmp_path,
        **options,
    )
    best, laggard = found.trials
    if name == "pausing":
        assert [(t.preemption_count, t.ended_by) for t in found.trials] == [
            (1, "budget"),
            (0, "budget"),
        ]
    else:
        assert [(t.config["hparams"]["steps"], t.ended_by) for t in found.trials] == [
            (1, "budget"),
            (2, "scheduler"),
        ]
    assert any(text.startswith("scheduler:") for text in laggard.departures)
    (experiment,) = (tmp_path / ".tune").iterdir()
    tables = tune.ExperimentAnalysis(str(experiment)).trial_dataframes.values()
    told = {table["config/trial"][0]: list(table["global_step"]) for table in tables}
    written = {t.config["trial"]: [row["global_step"] for row in rows(t)] for t in found.trials}
    assert told[1] == written[1][: len(told[1])] and told[2] == written[2][: len(told[2])] != []
    assert best.ended_by != "budget" or told[1] == written[1]


@pytest.mark.release
@pytest.mark.parametrize("kind", ["mode", "metric", "misspelt", "bohb"])
def test_half_configured_schedulers_run_or_say_what_they_lack(kind, tmp_path, capsys):
    from ray.tune import schedulers

    scheduler = {
        "mode": schedulers.ASHAScheduler(mode="max"),
        "metric": schedulers.ASHAScheduler(metric="validation/loss"),
        "misspelt": schedulers.ASHAScheduler(metric="val_loss", mode="min"),
        "bohb": schedulers.HyperBandForBOHB(max_t=4, reduction_factor=2),
    }[kind]
    space = [{"learning_rate": rate} for rate in (1e-2, 1e-3, 1e-4)][: 1 + 2 * (kind == "bohb")]
    options = {"studies": 1, "device": "cpu", "max_steps": 40, "eval_every_steps": 10, "seed": 0}
    found = algoray.sweep(
        "digits", "pytorch", search_space=space, scheduler=scheduler, out=tmp_path, **options
    )
    assert len(found.trials) == len(space) and all(t.steps and not t.error for t in found.trials)
    assert ("goes by 'val_loss'" in capsys.readouterr().err) == (kind == "misspelt")


def test_doctor_does_not_pass_a_cluster_without_the_gpus_that_were_asked_for(tmp_path):
    with pytest.raises(algoray.UsageError, match="only 0 A100 GPUs"):
        dispatch(f"doctor --accelerator A100 --framework pytorch --out {tmp_path}".split())


@pytest.mark.release
def test_doctor_names_the_fault_and_measures_a_collective(tmp_path, capsys):
    with pytest.raises(algoray.AlgorayError, match="Ray offers 4 GPUs, and nvidia-smi finds 0"):
        dispatch(f"doctor --framework pytorch --out {tmp_path} --json".split())
    found = json.loads(capsys.readouterr().out)
    assert found["failures"][1:] == [] and found["nodes"][0]["storage"] == "shared"
    assert found["collectives"]["pytorch"]["layout"].startswith("4 workers with 4 GPUs")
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


@pytest.mark.release
def test_a_comparison_adds_its_trials_to_a_running_tuner(tmp_path):
    options = {"framework": "pytorch", "step_hint": 10, "device": "cpu", "workers": 1, "seed": 1}
    options |= {"submission": "nesterov", "objective": "validation/loss", "trials": 1, "seeds": 2}
    on_ray = algoray.compare("digits", out=tmp_path / "ray", quiet=True, **options)
    here = algoray.compare("digits", out=tmp_path / "here", quiet=True, in_process=True, **options)
    assert on_ray["complete"] and not on_ray["failed"]
    assert on_ray["differences"]["nesterov"] == pytest.approx(here["differences"]["nesterov"])
