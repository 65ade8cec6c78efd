"""Noisy SGD with momentum, in several files."""

import json
import os

import torch
from algoperf import spec

from rules.momentum import Momentum


def get_batch_size(workload_name):
    with open(os.path.join(os.path.dirname(__file__), "settings.json")) as file:
        return json.load(file)["batch_size"]


def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    return {"rule": Momentum(model_params.parameters(), hyperparameters.rate)}


def data_selection(workload, input_queue, *_):
    return next(input_queue)


def update_params(workload, optimizer_state, current_param_container, batch, rng, **_):
    model = current_param_container
    model.zero_grad()
    logits, _ = workload.model_fn(model, batch, None, spec.ForwardPassMode.TRAIN, None, True)
    losses = workload.loss_fn(batch["targets"], logits, batch.get("weights"))
    (losses["summed"] / losses["n_valid_examples"]).backward()
    with torch.no_grad():
        optimizer_state["rule"].step(scale=1 + int(rng[0]) % 100 / 100)
    return optimizer_state, model, None
