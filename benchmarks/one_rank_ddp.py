"""Trains as PyTorch does on several GPUs, compiled and inside DDP, but with one rank.

That takes the gradients through NCCL on a single card. The loss must be that of a plain trial.
"""

import argparse
import csv
import json
import math
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from torch._dynamo.utils import counters
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

import algoray
from algoray.runner.system.patches import patched
from algoray.trainers import torch_mesh, torch_sharding

STEPS = 30


def losses(device: str, *, compiled: bool) -> list[float]:
    """Return the first and last validation loss of a model that has no dropout."""
    with tempfile.TemporaryDirectory() as out:
        result = algoray.run(
            "finewebedu_lm",
            "pytorch",
            size="tiny",
            synthetic=True,
            in_process=True,
            workers=1,
            device=device,
            precision="float32",
            torch_compile=compiled,
            compile_cache=False,
            seed=0,
            max_steps=STEPS,
            eval_every_steps=STEPS,
            budget=3600,
            stop_at_target=False,
            out=out,
            quiet=True,
        )
        with Path(result.folder, "eval_measurements.csv").open() as file:
            return [float(row["validation/loss"]) for row in csv.DictReader(file)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["gpu", "cpu"], default="gpu")
    device = parser.parse_args().device
    reduced_on = set()

    def reduce(
        group: Any, bucket: torch.distributed.GradBucket
    ) -> torch.futures.Future[torch.Tensor]:
        reduced_on.add(bucket.buffer().device.type)
        return allreduce_hook(group, bucket)

    def in_ddp(model: torch.nn.Module, _: Any) -> torch.nn.Module:
        cards = [torch_mesh.device()] if device == "gpu" else None
        wrapped = torch.nn.parallel.DistributedDataParallel(model, device_ids=cards)
        wrapped.register_comm_hook(None, reduce)
        return wrapped

    first, plain = losses(device, compiled=False)
    with patched(torch_sharding, "distribute", in_ddp):
        _, wrapped = losses(device, compiled=True)
    graphs = counters["stats"]["unique_graphs"]
    if not graphs or reduced_on != {"cuda" if device == "gpu" else "cpu"}:
        sys.exit(
            f"{graphs} graphs were compiled, and gradients reduced on {reduced_on or 'nothing'}."
        )
    if not math.isclose(first - wrapped, first - plain, rel_tol=0.01):
        sys.exit(f"From a loss of {first}, it trained to {wrapped}, and a plain trial to {plain}.")
    print(json.dumps({"backend": "NCCL" if device == "gpu" else "Gloo", "graphs": graphs}))


if __name__ == "__main__":
    main()
