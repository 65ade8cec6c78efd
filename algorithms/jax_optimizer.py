"""The built-in step around an optimizer of Optax's kind."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from algoray.algorithms.algorithm import Coefficients
from algoray.algorithms.jax_step import BaseStep
from algoray.algorithms.optimizer import ALGORITHM, checked_arguments, rate_in_state
from algoray.trainers import sharding


class Step(BaseStep):
    def __init__(self, make: Any) -> None:
        super().__init__(ALGORITHM)
        self._make = make

    def init_optimizer_state(
        self, workload: Any, params: Any, model_state: Any, hyperparameters: Any, rng: Any
    ) -> Any:
        self._begin(workload, hyperparameters)
        self._rate_name, self._peak, self._arguments = checked_arguments(
            self._make, hyperparameters
        )
        if self._stores_its_rate(params):
            raise rate_in_state(getattr(self._make, "__name__", str(self._make)))
        state = sharding.init(self._optimizer(1.0).init, params)
        if "ScheduleFreeState" in str(jax.tree.structure(state)):
            workload.warn(
                "Optax's schedule-free optimizers are evaluated at their training point here, "
                "not at the average. Use --submission schedule_free_adamw, or a submission "
                "with prepare_for_eval."
            )
        return state

    def _stores_its_rate(self, params: Any) -> bool:
        @jax.jit
        def scalars(params: Any, share: Any) -> list[Any]:
            leaves = jax.tree.leaves(self._optimizer(share).init(params))
            return [
                x
                for x in map(jnp.asarray, leaves)
                if x.ndim == 0 and jnp.issubdtype(x.dtype, jnp.floating)
            ]

        whole, half = (jax.device_get(scalars(params, share)) for share in (1.0, 0.5))
        return not np.array_equal(np.float32(whole), np.float32(half), equal_nan=True)

    def _optimizer(self, share: Any) -> Any:
        """Return it at this share of the peak rate: a number, so that it needs no schedules."""
        made = self._make(**self._arguments, **{self._rate_name: self._peak * share})
        return optax.with_extra_args_support(made)

    def _update(self, c: Coefficients, state: Any, batch: Any, rng: Any) -> Any:
        slots, params, model_state = state
        loss, model_state, grads = self._gradients(params, batch, model_state, rng)
        updates, slots = self._optimizer(c["share"]).update(grads, slots, params, value=loss)
        return (slots, optax.apply_updates(params, updates), model_state), loss
