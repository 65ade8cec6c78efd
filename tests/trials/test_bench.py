import json

import pytest

from algoray.cli.app import dispatch
from algoray.runner.errors import AlgorayError, UsageError
from algoray.workloads.registry import base_names
from tests.datasets import imagenet_files

QUICK = ["--synthetic", "--size", "tiny", "--in-process"]


def bench(capfd, *arguments):
    dispatch(["bench", *map(str, arguments)])
    return capfd.readouterr().out


@pytest.mark.parametrize("workload", base_names())
def test_every_workloads_data_can_be_timed(workload, capfd):
    out = bench(capfd, "data", workload, *QUICK, "--loader-workers", 0, "--seconds", 0.01, "--json")
    first, *_ = json.loads(out)["caches"]
    assert first["examples_per_s"]["0"] > 0
    assert first["auto"] == 0 and first["cores_for_four_a100s"] == {}


def test_imagenet_is_timed_by_count_and_cache_against_four_a100s(tmp_path, capfd):
    given = ["--data-dir", imagenet_files.prepared(tmp_path), "--batch-size", 32, "--in-process"]
    given = ["data", "imagenet_resnet", *given, "--seconds", 0.01, "--loader-workers", 0]
    figures = json.loads(bench(capfd, *given, 1, "--json"))
    assert [form["cache"] for form in figures["caches"]] == ["jpeg", "decoded (a sample)"]
    for form in figures["caches"]:
        assert list(form["examples_per_s"]) == ["0", "1"]
        cores = form["cpu_ms_per_example"] / 1e3 * 1024 / 0.259
        assert form["cores_for_four_a100s"]["jax"] == pytest.approx(cores)
    assert "cores that feed four A100s (pytorch: 3,413 examples/s)" in bench(capfd, *given)


@pytest.mark.slow
def test_the_check_fails_beyond_the_tolerance_and_still_prints_the_figures(capfd):
    with pytest.raises(AlgorayError, match=r"not within .* digits \d"):
        bench(capfd, "step", "digits", *QUICK, "--check", "--tolerance", 1e-9, "--json")
    figures = json.loads(capfd.readouterr().out)
    in_jax, in_pytorch = figures["steps"]
    assert figures["pytorch_over_jax"] == {"digits": in_pytorch["step_s"] / in_jax["step_s"]}
    assert in_jax["steps"] == 90 and 0 < in_jax["data_wait_s"] < in_jax["step_s"]
    assert in_jax["projected_hours"] == in_jax["step_s"] * in_jax["step_hint"] / 3600


@pytest.mark.release
@pytest.mark.parametrize("workload", base_names())
def test_every_workloads_step_can_be_timed(workload, capfd):
    out = bench(capfd, "step", workload, *QUICK, "--steps", 3, "--check", "--tolerance", 1e9)
    assert f"{workload}: PyTorch takes" in out


@pytest.mark.release
def test_steps_are_timed_on_ray_workers(capfd):
    given = ["--synthetic", "--size", "tiny", "--workers", 2, "--framework", "pytorch", "--json"]
    (row,) = json.loads(bench(capfd, "step", "cifar", *given))["steps"]
    assert row["devices"] == ["cpu", "cpu"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("data imagenet_resnet", "not prepared"),
        ("data imagenet_resnt", "Did you mean"),
        ("data mnist --seconds 0", "--seconds cannot be 0"),
        ("data mnist --loader-workers 1000", "from 0 to 256"),
        ("data mnist --local-cache s3://bucket/x", "a node's own folder"),
        ("step", "No workload"),
        ("step digits cifar", "not prepared"),
        ("step digits --check --framework jax", "compares two frameworks"),
        ("step digits --steps 0", "--steps cannot be 0"),
    ],
)
def test_a_bad_request_is_explained_before_anything_starts(arguments, message, capfd):
    with pytest.raises(UsageError, match=message):
        bench(capfd, *arguments.split())
