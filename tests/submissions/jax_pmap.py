"""Momentum SGD in the style of 2023: pmap, a leading device axis, and names since removed."""

import functools

import jax
import jax.numpy as jnp
import optax
from algorithmic_efficiency import spec
from flax import jax_utils


def get_batch_size(workload_name):
    if workload_name != "mnist":
        raise ValueError(f"Unsupported workload name: {workload_name}.")
    return 16


def init_optimizer_state(workload, model_params, model_state, hyperparameters, rng):
    zeros = jax.tree_map(lambda shape: jnp.zeros(shape.shape_tuple), workload.param_shapes)
    init, update = optax.sgd(0.01, momentum=0.9)
    return jax_utils.replicate(init(zeros)), update


@functools.partial(
    jax.pmap, axis_name="batch", static_broadcasted_argnums=(0, 1), donate_argnums=(2, 3, 4)
)
def step(workload, update, model_state, state, params, batch, rng):
    def summed(params):
        logits, new_state = workload.model_fn(
            params, batch, model_state, spec.ForwardPassMode.TRAIN, rng, update_batch_norm=True
        )
        losses = workload.loss_fn(
            label_batch=batch["targets"], logits_batch=logits, mask_batch=batch.get("weights")
        )
        return losses["summed"], (losses["n_valid_examples"], new_state)

    (total, (count, model_state)), grads = jax.value_and_grad(summed, has_aux=True)(params)
    total, count, grads = jax.lax.psum((total, count, grads), axis_name="batch")
    grads = jax.tree_map(lambda g: jnp.clip(g / count, a_min=-10, a_max=10), grads)
    updates, state = update(grads, state, params)
    return state, optax.apply_updates(params, updates), model_state, total / count


def update_params(
    workload,
    current_param_container,
    current_params_types,
    model_state,
    hyperparameters,
    batch,
    loss_type,
    optimizer_state,
    eval_results,
    global_step,
    rng,
):
    state, update = optimizer_state
    keys = jax.random.split(rng, jax.local_device_count())
    state, params, model_state, loss = step(
        workload, update, model_state, state, current_param_container, batch, keys
    )
    if workload.metrics_logger is not None:
        logged = {"loss": loss[0], "dropout": workload.default_dropout_rate}
        workload.metrics_logger.append_scalar_metrics(logged, global_step)
    return (state, update), params, model_state


def data_selection(workload, input_queue, *_):
    return next(input_queue)
