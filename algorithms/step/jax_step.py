"""The training step in JAX."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy

from algoray.algorithms.step.arguments import report_setup, trials_point
from algoray.algorithms.step.jax_averaging import (
    evaluates_elsewhere,
    has_statistics,
    optimizers_own_point,
    refreshed_statistics,
)
from algoray.algorithms.step.jax_gradients import (
    first_micro_batch,
    leaf_norms,
    loss_and_gradients,
    mean_loss,
    on_all_devices,
)
from algoray.algorithms.step.jax_optimizers import OptaxCaller, leaf_name
from algoray.algorithms.step.passes import end_at_step_hint, report_step, training_losses
from algoray.algorithms.step.recipe import share_of_newest, share_of_peak


def _copied(tree: Any) -> Any:
    return jax.tree.map(jnp.copy, tree)


def _logged_norms(grad_norms: jax.Array, before: Any, after: Any) -> Any:
    moves = leaf_norms(jax.tree.map(jnp.subtract, after, before))
    return jnp.linalg.norm(grad_norms), jnp.linalg.norm(moves), jnp.stack([grad_norms, moves])


class JaxStep:
    """One trial's compiled functions. It never changes: all state passes through it.

    That state has the Optax state under `optimizer`, and whatever else evaluation needs.
    """

    def __init__(
        self, make: Any, point: Mapping[str, Any], workload: Any, params: Any, model_state: Any
    ) -> None:
        self.workload = workload
        self.caller = OptaxCaller(make, point, workload, params)
        self.recipe = self.caller.recipe
        self.names = [leaf_name(path) for path, _ in jax.tree.leaves_with_path(params)]
        self._parts = getattr(workload, "micro_batches", 1)
        self._frozen = getattr(workload, "frozen_parameters", ())
        outline = jax.eval_shape(self._first_state, params)
        self._swaps = bool({"average", "slow"} & outline.keys()) or evaluates_elsewhere(outline)
        refreshes = self._swaps and has_statistics(model_state)
        self._kept_batches = self.recipe["refresh_batches"] if refreshes else 0
        if sharding := getattr(workload, "sharding", None):
            self._compiled = sharding.jit(self._step)
        else:
            everywhere = on_all_devices()
            self._compiled = jax.jit(self._step, donate_argnums=0, out_shardings=everywhere)
        self._copy = jax.jit(_copied)
        self._norms = jax.jit(_logged_norms, out_shardings=on_all_devices())
        self._evaluated_weights = jax.jit(self._weights_to_evaluate)
        self._statistics = jax.jit(self._statistics_after, out_shardings=on_all_devices())

    def first_state(self, params: Any) -> dict[str, Any]:
        if sharding := getattr(self.workload, "sharding", None):
            trained = sharding.init(self._first_state, params)
        else:
            trained = jax.jit(self._first_state, out_shardings=on_all_devices())(params)
        return {**trained, "recent_batches": [], "training": None}

    def _first_state(self, params: Any) -> dict[str, Any]:
        state = self.caller.init(params)
        if self.recipe["weight_ema_decay"]:
            state["average"] = params
        # The step gives its arrays away, so none may be the model's own.
        return dict(_copied(state))

    def __call__(
        self, state: dict[str, Any], params: Any, model_state: Any, batch: Any, rng: Any, step: int
    ) -> tuple[dict[str, Any], Any, Any]:
        recipe, trained = self.recipe, dict(state)
        end_at_step_hint(self.workload, recipe, step)
        recent_batches = trained.pop("recent_batches")
        params, model_state = trained.pop("training") or (params, model_state)
        is_logged = step % recipe["log_every"] == 0
        share = share_of_peak(recipe, step, self.workload.step_hint)
        refreshes = recipe["refresh_every"] and step % recipe["refresh_every"] == 0
        # One array crosses to the devices faster than several scalars.
        numbers = numpy.array([share, share_of_newest(recipe, step), is_logged, refreshes], "f4")
        before = self._copy(params) if is_logged else None
        (trained, params, model_state), (loss, grad_norms) = self._compiled(
            (trained, params, model_state), batch, rng, numbers
        )
        norms = self._norms(grad_norms, before, params) if is_logged else None
        rate = self.caller.peak * float(share) if recipe["schedule"] and self.caller.peak else None
        report_step(self.workload, step, loss, rate, self.names, norms)
        if self._kept_batches:
            recent_batches = [*recent_batches, batch][-self._kept_batches :]
        return {**trained, "recent_batches": recent_batches, "training": None}, params, model_state

    def _step(self, arrays: Any, batch: Any, rng: Any, numbers: jax.Array) -> Any:
        state, params, model_state = arrays
        share, newest, is_logged, refreshes = numbers
        recipe, parts = self.recipe, self._parts

        def losses(point: Any, rows: Any, key: Any) -> Any:
            return training_losses(self.workload, recipe, point, rows, model_state, key, True)

        point = self.caller.gradient_point(state, params, share)
        loss, statistics, grads = loss_and_gradients(point, batch, rng, losses, parts)
        if not jax.tree.leaves(model_state):
            statistics = model_state  # An empty dict comes back as None, which would recompile.
        elif recipe["refresh_every"]:
            statistics = jax.lax.cond(
                refreshes > 0,
                lambda: self._statistics_after(params, model_state, batch, rng),
                lambda: model_state,
            )
        clipped = grads
        if recipe["grad_clip"] is None and jax.default_backend() == "cpu":
            # A GPU would wait longer for the branch than it takes for the sums.
            unknown = jnp.zeros(len(self.names))
            norms = jax.lax.cond(is_logged > 0, lambda: leaf_norms(grads), lambda: unknown)
        else:
            norms = leaf_norms(grads)
        if recipe["grad_clip"] is not None:
            scale = jnp.minimum(1.0, recipe["grad_clip"] / (jnp.linalg.norm(norms) + 1e-6))
            clipped = jax.tree.map(lambda g: (g * scale).astype(g.dtype), grads)

        def loss_at(point: Any) -> Any:
            return mean_loss(point, batch, rng, losses, parts)

        state, moved = self.caller.update(state, params, clipped, share, loss, grads, loss_at)
        params = self._keeping_frozen(params, moved)
        if "average" in state:
            state["average"] = jax.tree.map(
                lambda mean, w: mean + (newest * (w - mean)).astype(w.dtype),
                state["average"],
                params,
            )
        return (state, params, statistics), (loss, norms)

    def _keeping_frozen(self, params: Any, moved: Any) -> Any:
        return jax.tree.map_with_path(
            lambda path, old, new: old if leaf_name(path) in self._frozen else new, params, moved
        )

    def _statistics_after(self, params: Any, model_state: Any, batch: Any, rng: Any) -> Any:
        rows = first_micro_batch(batch, self._parts)
        return training_losses(self.workload, self.recipe, params, rows, model_state, rng, True)[1]

    def _weights_to_evaluate(self, state: Mapping[str, Any], params: Any) -> Any:
        if "average" in state:
            found = state["average"]
        else:
            found = state["slow"] if "slow" in state else optimizers_own_point(state, params)
        return _copied(self._keeping_frozen(params, found))

    def for_evaluation(
        self, state: dict[str, Any], params: Any, model_state: Any, rng: Any
    ) -> tuple[dict[str, Any], Any, Any]:
        """Return the weights that are to be evaluated, and keep those that train in the state."""
        if not self._swaps or state["training"] is not None:
            return state, params, model_state
        trained = {name: state[name] for name in state.keys() & {"optimizer", "average", "slow"}}
        evaluated, statistics = self._evaluated_weights(trained, params), model_state
        if state["recent_batches"]:
            statistics = refreshed_statistics(
                model_state,
                state["recent_batches"],
                lambda earlier, batch: self._statistics(evaluated, earlier, batch, rng),
            )
        return {**state, "training": (params, model_state)}, evaluated, statistics


def initial_state(
    make: Any,
    defaults: Mapping[str, Any],
    workload: Any,
    model_params: Any,
    model_state: Any,
    hyperparameters: Any,
) -> tuple[dict[str, Any], JaxStep]:
    """Return the `optimizer_state` of a new trial; the official runner saves its first item."""
    point = trials_point(workload, make, defaults, hyperparameters)
    step = JaxStep(make, point, workload, model_params, model_state)
    report_setup(workload, step.caller.in_effect, step.caller.note)
    return step.first_state(model_params), step


def update_params(
    workload: Any,
    current_param_container: Any,
    current_params_types: Any,
    model_state: Any,
    hyperparameters: Any,
    batch: Any,
    loss_type: Any,
    optimizer_state: tuple[dict[str, Any], JaxStep],
    eval_results: Any,
    global_step: int,
    rng: Any,
) -> tuple[Any, Any, Any]:
    state, step = optimizer_state
    params = current_param_container
    state, params, model_state = step(state, params, model_state, batch, rng, global_step)
    return (state, step), params, model_state


def prepare_for_eval(
    workload: Any,
    current_param_container: Any,
    current_params_types: Any,
    model_state: Any,
    hyperparameters: Any,
    loss_type: Any,
    optimizer_state: tuple[dict[str, Any], JaxStep],
    eval_results: Any,
    global_step: int,
    rng: Any,
) -> tuple[Any, Any, Any]:
    state, step = optimizer_state
    params = current_param_container
    state, params, model_state = step.for_evaluation(state, params, model_state, rng)
    return (state, step), params, model_state
