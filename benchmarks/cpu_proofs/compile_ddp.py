"""Trains full-size PyTorch models under `torch.compile` around DDP, as on several GPUs.

Only a model of over 25 MB reaches the splitting of graphs that DDP brings. No code is generated.
"""

import argparse
import functools
import json
import types
from typing import Any

import torch
from torch._dynamo.utils import counters

from algoray.algorithms.registry import built_in
from algoray.runner.data import each_array
from algoray.runner.facts import Setup
from algoray.runner.system.patches import patched
from algoray.trainers import torch_mesh, torch_sharding
from algoray.workloads.registry import build_workload, find_facts

STEPS = 3
TOKENS = 32

_UNUSED = (
    "current_params_types",
    "model_state",
    "hyperparameters",
    "loss_type",
    "eval_results",
    "rng",
)


def measure(name: str) -> dict[str, Any]:
    torch.compiler.reset()
    counters.clear()
    workload = build_workload(find_facts(name), "pytorch", Setup(torch_compile=True))
    model, _ = workload.init_model_fn([0])
    functions, graphs, reached = built_in("heavy_ball", "pytorch"), [], set()
    point = types.SimpleNamespace(dropout_rate=0.1, label_smoothing=0.1)
    state = functions.init_optimizer_state(workload, model, None, point, None)
    for weight in model.parameters():
        weight.register_post_accumulate_grad_hook(reached.add)
    for step, batch in zip(
        range(STEPS), workload.batches("train", 1, synthetic=True), strict=False
    ):
        if name.startswith(("wmt", "finewebedu_lm")):
            batch = each_array(lambda ids: ids[:, :TOKENS].contiguous(), batch)
        functions.update_params(
            workload=workload,
            current_param_container=model,
            optimizer_state=state,
            batch=batch,
            global_step=step,
            **dict.fromkeys(_UNUSED),
        )
        graphs.append(counters["stats"]["unique_graphs"])
    return {
        "graphs_after_each_step": graphs,
        "without_gradient": [key for key, w in model.named_parameters() if w not in reached],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="+")
    names = parser.parse_args().workloads
    torch.set_num_threads(1)
    torch_mesh.ensure_group()
    ddp = torch.nn.parallel.DistributedDataParallel
    with (
        patched(torch_sharding, "distribute", lambda model, _: ddp(model)),
        patched(torch, "compile", functools.partial(torch.compile, backend="aot_eager")),
    ):
        for name in names:
            print(json.dumps({"workload": name, **measure(name)}), flush=True)


if __name__ == "__main__":
    main()
