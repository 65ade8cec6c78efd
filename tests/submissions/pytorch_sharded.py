"""AdamW that supports every `--shard` mode in PyTorch."""

import torch
from algoperf import spec

from algoray import sharding

SHARD_MODES = ("optimizer", "full")


def get_batch_size(workload_name):
    return 64


def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    return {"optimizer": sharding.optimizer(torch.optim.AdamW, model_params, lr=1e-2)}


def data_selection(workload, input_queue, *_):
    return next(input_queue)


def update_params(workload, optimizer_state, current_param_container, batch, rng, **_):
    model, optimizer = current_param_container, optimizer_state["optimizer"]
    optimizer.zero_grad()
    logits, _state = workload.model_fn(model, batch, None, spec.ForwardPassMode.TRAIN, rng, True)
    losses = workload.loss_fn(batch["targets"], logits, batch.get("weights"))
    (losses["summed"] / losses["n_valid_examples"]).backward()
    optimizer.step()
    return optimizer_state, model, None
