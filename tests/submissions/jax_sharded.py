"""AdamW that supports every `--shard` mode in JAX."""

import jax
import optax
from algoperf import spec

from algoray import sharding

SHARD_MODES = ("optimizer", "full")


def get_batch_size(workload_name):
    return 64


def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    optimizer = optax.adamw(1e-2)

    def step(state, batch, rng):
        slots, params, model_state = state

        def mean_loss(params):
            mode = spec.ForwardPassMode.TRAIN
            logits, new_state = workload.model_fn(params, batch, model_state, mode, rng, True)
            losses = workload.loss_fn(batch["targets"], logits, batch.get("weights"))
            return losses["summed"] / losses["n_valid_examples"], new_state

        (loss, model_state), grads = jax.value_and_grad(mean_loss, has_aux=True)(params)
        updates, slots = optimizer.update(grads, slots, params)
        return (slots, optax.apply_updates(params, updates), model_state), loss

    return sharding.init(optimizer.init, model_params), sharding.jit(step)


def data_selection(workload, input_queue, *_):
    return next(input_queue)


def update_params(optimizer_state, current_param_container, model_state, batch, rng, **_):
    slots, step = optimizer_state
    (slots, params, model_state), _loss = step(
        (slots, current_param_container, model_state), batch, rng
    )
    return (slots, step), params, model_state
