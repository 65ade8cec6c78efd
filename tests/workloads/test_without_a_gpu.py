"""What a CPU can prove of the code paths that only GPUs take, at the full size."""

import json
import os
import subprocess
import sys

import pytest

from algoray.workloads.registry import all_facts, find_facts
from tests.shared_files import ROOT

SCORED = [facts.name for facts in all_facts() if facts.kind == "scored"]
# Its packed LSTM reads the lengths' values, which fake tensors lack.
FAKEABLE = [name for name in SCORED if name != "librispeech_deepspeech"]
# An A100's 40 GB, less what the driver and the libraries take.
USABLE_GIB = 38


def one_in_ci(names, chosen):
    return [
        pytest.param(name, marks=pytest.mark.slow if name == chosen else pytest.mark.release)
        for name in names
    ]


def a100(*arguments):
    if not (plugin := ROOT / ".venv/xla-cuda").exists():
        pytest.skip("needs XLA's compiler for GPUs, which `make .venv/xla-cuda` installs")
    return proof("a100", *arguments, PYTHONPATH=f"{plugin}{os.pathsep}{ROOT}")


def proof(script, *arguments, **variables):
    command = [sys.executable, ROOT / f"benchmarks/cpu_proofs/{script}.py", *arguments]
    return json.loads(subprocess.check_output(command, cwd=ROOT, env=os.environ | variables))


@pytest.mark.parametrize("name", one_in_ci(FAKEABLE, "ogbg"))
def test_every_tensor_of_a_step_and_an_evaluation_is_on_the_gpu(name):
    import torch

    if not torch.backends.cuda.is_built():
        pytest.skip("needs a build of PyTorch for CUDA")
    found = proof("fake_cuda", name, "--device", "cuda")
    assert 0 < max(found["step_gib"], found["evaluation_gib"]) < USABLE_GIB


@pytest.mark.parametrize("name", one_in_ci(FAKEABLE, "criteo1tb"))
def test_the_official_batch_fits_one_card_with_auto(name):
    found = proof("fake_cuda", name, "--cards", "1")
    assert found["micro_batches"] == (1 if name == "ogbg" else 4)
    assert 0 < max(found["step_gib"], found["evaluation_gib"]) < USABLE_GIB


@pytest.mark.release
@pytest.mark.parametrize("name", [n for n in SCORED if find_facts(n).kernels.compile_model])
def test_a_model_compiles_once_around_ddp(name):
    found = proof("compile_ddp", name)
    assert set(found["graphs_after_each_step"]) == {1 + find_facts(name).kernels.compile_loss}
    assert found["without_gradient"] == []


@pytest.mark.release
@pytest.mark.parametrize("cards", [4, 1])
@pytest.mark.parametrize("name", SCORED)
def test_jax_fits_an_a100_and_only_adds_across_cards(name, cards):
    found = a100(name, "--cards", str(cards))
    step, evaluation = found["step"], found["evaluation"]
    assert found["micro_batches"] == (4 if cards == 1 and name != "ogbg" else 1)
    assert 0 < max(step["gib"], evaluation["gib"]) < found["pool_gib"]
    assert set(step["collectives"]) == ({"all-reduce"} if cards > 1 else set())
    assert not evaluation["collectives"]


@pytest.mark.release
def test_micro_batches_move_no_rows_between_cards():
    found = a100("criteo1tb", "--cards", "2")
    assert (found["micro_batches"], set(found["step"]["collectives"])) == (2, {"all-reduce"})
