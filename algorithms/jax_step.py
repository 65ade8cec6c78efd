"""The training step of every built-in algorithm in JAX."""

import abc
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from algoray.algorithms.algorithm import LOG_EVERY, Algorithm, Coefficients
from algoray.algorithms.jax_gradients import gradients, in_turn
from algoray.runner import spec
from algoray.trainers import sharding


class BaseRule(abc.ABC):
    """An update rule, one parameter at a time; all its methods run inside `jit`."""

    # Whether gradients are taken elsewhere than at the parameters that are evaluated.
    probes = False

    @abc.abstractmethod
    def init(self, name: str, w: jax.Array) -> dict[str, jax.Array]:
        """Return the parameter's state."""

    @abc.abstractmethod
    def update(
        self, c: Coefficients, name: str, w: jax.Array, g: jax.Array, state: dict[str, jax.Array]
    ) -> tuple[jax.Array, dict[str, jax.Array]]:
        """Return the parameter and its state after the step."""

    def probe(self, c: Coefficients, w: jax.Array, state: dict[str, jax.Array]) -> jax.Array:
        """Return the point at which the gradient is taken."""
        return w


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


class BaseStep(abc.ABC):
    """Compilation, gradients, clipping and logging; a subclass updates."""

    def __init__(self, algorithm: Algorithm) -> None:
        self._algorithm = algorithm

    def _begin(self, workload: Any, hyperparameters: Any) -> None:
        self._workload = workload
        self._settings = self._algorithm.settings(hyperparameters)
        self._names = list(self._coefficients(0))
        self._compiled = sharding.jit(self._step)

    def _coefficients(self, step: int) -> Coefficients:
        return self._algorithm.coefficients(self._settings, step, self._workload.step_hint)

    def update_params(
        self,
        *,
        current_param_container: Any,
        model_state: Any,
        optimizer_state: Any,
        batch: Any,
        global_step: int,
        rng: Any,
        **_: Any,
    ) -> spec.UpdateReturn:
        # One array crosses to the devices faster than many scalars.
        numbers = np.array(list(self._coefficients(global_step).values()), np.float32)
        state = optimizer_state, current_param_container, model_state
        (slots, params, statistics), loss = self._compiled(state, batch, rng, numbers)
        if global_step % LOG_EVERY == 0 and self._workload.metrics_logger is not None:
            self._workload.metrics_logger.append_scalar_metrics({"loss": loss}, global_step)
        return slots, params, statistics

    def _forward(self, params: Any, batch: Any, model_state: Any, rng: Any) -> Any:
        mode, rate = spec.ForwardPassMode.TRAIN, self._settings["dropout_rate"]
        return self._workload.model_fn(params, batch, model_state, mode, rng, True, rate)

    def _gradients(self, point: Any, batch: Any, model_state: Any, rng: Any) -> Any:
        """Return the mean loss, the new model state and the clipped gradients."""
        settings = self._settings

        def losses(params: Any, rows: Any, key: Any) -> Any:
            logits, statistics = self._forward(params, rows, model_state, key)
            smoothing = settings["label_smoothing"]
            return self._workload.loss_fn(
                rows["targets"], logits, rows.get("weights"), smoothing
            ), statistics

        loss, statistics, grads = gradients(point, batch, rng, losses, self._workload.micro_batches)
        if not jax.tree.leaves(model_state):
            statistics = model_state  # An empty dict comes back as None, which would recompile.
        if settings["grad_clip"] is not None:
            norm = jnp.sqrt(sum(jnp.sum(g * g) for g in jax.tree.leaves(grads)))
            scale = jnp.minimum(1.0, settings["grad_clip"] / (norm + 1e-6))
            grads = jax.tree.map(lambda g: g * scale, grads)
        return loss, statistics, grads

    def _step(self, state: Any, batch: Any, rng: Any, numbers: jax.Array) -> Any:
        return self._update(dict(zip(self._names, numbers, strict=True)), state, batch, rng)

    @abc.abstractmethod
    def _update(self, c: Coefficients, state: Any, batch: Any, rng: Any) -> Any:
        """Return the new optimizer state, parameters and model state, and the loss."""


class Step(BaseStep):
    def __init__(self, algorithm: Algorithm, rule: BaseRule) -> None:
        super().__init__(algorithm)
        self._rule = rule

    def init_optimizer_state(
        self, workload: Any, params: Any, model_state: Any, hyperparameters: Any, rng: Any
    ) -> Any:
        self._begin(workload, hyperparameters)
        return sharding.init(
            lambda tree: jax.tree.map_with_path(lambda p, w: self._rule.init(_name(p), w), tree),
            params,
        )

    def _update(self, c: Coefficients, state: Any, batch: Any, rng: Any) -> Any:
        slots, params, model_state = state
        rule, parts = self._rule, self._workload.micro_batches
        point = jax.tree.map(lambda w, slot: rule.probe(c, w, slot), params, slots)
        loss, statistics, grads = self._gradients(point, batch, model_state, rng)
        if rule.probes and jax.tree.leaves(model_state):
            first = jax.tree.map(lambda a: a[0], in_turn(batch, parts)) if parts > 1 else batch
            # Running averages belong to the parameters that are evaluated.
            statistics = jax.lax.cond(
                c["refresh_statistics"] > 0,
                lambda: self._forward(params, first, model_state, rng)[1],
                lambda: model_state,
            )
        pairs = jax.tree.map_with_path(
            lambda path, w, g, slot: rule.update(c, _name(path), w, g, slot), params, grads, slots
        )
        new_params = jax.tree.map(lambda _, pair: pair[0], params, pairs)
        new_slots = jax.tree.map(lambda _, pair: pair[1], params, pairs)
        return (new_slots, new_params, statistics), loss
