"""Whole trials of the translation and speech workloads, on two workers."""

import csv
from pathlib import Path

import pytest

from algoray.datasets.corpus import find_corpus
from algoray.datasets.preparation import prepare
from algoray.runner.system.network import interface_of
from tests.launch import steps, train
from tests.shared_files import shared
from tests.workloads.parity import FRAMEWORKS


def evaluations(result):
    lines = Path(result.folder, "eval_measurements.csv").read_text().splitlines()
    return [
        {key: float(value or "nan") for key, value in row.items()} for row in csv.DictReader(lines)
    ]


@pytest.mark.release
@pytest.mark.parametrize("framework", FRAMEWORKS)
@pytest.mark.parametrize("workload", ["wmt", "librispeech_conformer", "librispeech_deepspeech"])
def test_a_sample_trains_and_evaluates(tmp_path, workload, framework):
    corpus = workload.partition("_")[0]
    options, loss, metric = (
        ({}, "loss", "bleu") if corpus == "wmt" else ({"holdout": 0.1}, "ctc_loss", "wer")
    )
    prepare(find_corpus(corpus), tmp_path / "data", shared(f"samples/{corpus}"), options)
    run = {"size": "tiny", "eval_period": 3600, "data_dir": str(tmp_path / "data"), **steps(12)}
    first, last = evaluations(train(workload, framework, str(tmp_path / "out"), 2, **run))
    assert last[f"validation/{loss}"] < first[f"validation/{loss}"]
    assert 0 < last[f"validation/{metric}"] < 100


@pytest.mark.release
def test_compiled_wmt_trains_under_ddp(tmp_path):
    run = {"size": "tiny", "synthetic": True, "eval_period": 3600, **steps(12)}
    first, last = evaluations(train("wmt", "pytorch", str(tmp_path), 2, torch_compile=True, **run))
    assert last["validation/loss"] < first["validation/loss"]


def _deepspeech_gradients(rank, workers, folder):
    import torch
    import torch.distributed as dist

    from algoray.runner.data import BatchShard
    from tests.workloads.exercises import Tiny

    dist.init_process_group("gloo", f"file://{folder}/{workers}", rank=rank, world_size=workers)
    tiny = Tiny("librispeech_deepspeech", "pytorch")
    tiny.workload.use_specaug = False
    batch = tiny.place(tiny.source.train_batch(0, 0, BatchShard(8, rank, workers)))
    loss = tiny.workload.loss_fn(batch["targets"], tiny.logits(tiny.params, batch))["summed"]
    (workers * loss).backward()  # DDP averages.
    found = [parameter.grad for parameter in tiny.params.parameters()], list(tiny.params.buffers())
    torch.save(found, f"{folder}/{rank}-of-{workers}.pt")
    dist.destroy_process_group()


@pytest.mark.release
def test_deepspeech_normalises_over_all_ranks(tmp_path, monkeypatch):
    import torch

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", interface_of("127.0.0.1"))
    for workers in (1, 2):
        torch.multiprocessing.spawn(_deepspeech_gradients, (workers, tmp_path), workers)
    alone, second = (torch.load(tmp_path / name) for name in ("0-of-1.pt", "1-of-2.pt"))
    torch.testing.assert_close(second, alone, rtol=1e-3, atol=1e-3)
