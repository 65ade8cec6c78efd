"""A workload of the user's own in JAX."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen as nn

from algoray.runner import spec
from algoray.runner.data import Batch, BatchShard
from algoray.workloads.common import jax_roles
from algoray.workloads.common.jax_classifier import cross_entropy, summed_loss
from algoray.workloads.common.jax_workload import JaxWorkload
from algoray.workloads.common.workload import Pass
from algoray.workloads.custom.common import CustomBase, dropout_parameter
from algoray.workloads.custom.definition import accepted, for_each_example
from algoray.workloads.custom.loading import Origin

_RATE_FIELDS: dict[Any, str] = {nn.Dropout: "rate", nn.MultiHeadDotProductAttention: "dropout_rate"}


class Workload(CustomBase, JaxWorkload[Origin]):
    @functools.cached_property
    def _module(self) -> Any:
        return self.maker("jax_model")()

    def _switches(self, how: Pass) -> dict[str, Any]:
        call = self._module.__call__
        return accepted(call, train=how.train) | self.dropout_argument(dropout_parameter(call), how)

    @contextmanager
    def _dropout_layers(self, rate: float | None) -> Iterator[list[nn.Module]]:
        """Yield the dropout layers that get called, and give them this rate, unless it is None."""
        layers: list[nn.Module] = []

        def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
            for kind, field in _RATE_FIELDS.items():
                if isinstance(context.module, kind) and context.method_name == "__call__":
                    layers.append(context.module)
                    if rate is not None:
                        object.__setattr__(context.module, field, rate)  # Modules are frozen.
            return call(*args, **kwargs)

        with nn.intercept_methods(intercept):
            yield layers

    def init(self, rng: jax.Array) -> tuple[Any, Any]:
        inputs = self.source.train_batch(0, 0, BatchShard(1))["inputs"]
        with self._dropout_layers(None) as layers:
            made = self._module.init(rng, jnp.asarray(inputs), **self._switches(Pass()))
        self.require_dropout(bool(layers or dropout_parameter(self._module.__call__)))
        return made["params"], {key: made[key] for key in made if key != "params"} or None

    @functools.cached_property
    def _output_layer(self) -> str | None:
        return jax_roles.last_layer(jax_roles.by_name(self._types_by_class), self._outline[2])

    def _is_in_output_layer(self, name: str) -> bool:
        return name.rpartition("/")[0] == self._output_layer

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        return param_key == (self._output_layer or "").partition("/")[0]

    @functools.cached_property
    def model_params_types(self) -> spec.ParameterTypeTree:
        return dict(self._types_by_class)

    @functools.cached_property
    def frozen_parameters(self) -> frozenset[str]:
        """Those behind `stop_gradient`, which the one step keeps from weight decay."""
        params, state, _ = self._outline
        batch = {"inputs": self.source.train_batch(0, 0, BatchShard(2))["inputs"]}
        model_state = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), state)
        how = Pass(train=True, dropout_rate=None, rng=np.zeros(2, np.uint32))

        def outputs(point: Any) -> Any:
            return self.forward(point, jax.tree.map(jnp.asarray, batch), model_state, how)[0]

        return jax_roles.without_gradient(outputs, params)

    def forward(
        self, params: Any, batch: Mapping[str, Any], model_state: Any, how: Pass
    ) -> tuple[Any, Any]:
        takes_rate = dropout_parameter(self._module.__call__)
        with self._dropout_layers(None if takes_rate or not how.train else self.layers_rate(how)):
            outputs, updated = self._module.apply(
                {"params": params, **(model_state or {})},
                batch["inputs"],
                **self._switches(how),
                rngs={"dropout": how.rng} if how.train else None,
                mutable=list(model_state or ()),
            )
        moves = model_state and how.train and how.update_batch_norm
        return outputs, updated if moves else model_state

    def loss_fn(
        self,
        label_batch: Any,
        logits_batch: Any,
        mask_batch: Any = None,
        label_smoothing: Any = 0.0,
    ) -> dict[str, Any]:
        if (own := self.facts.model.definition).loss != "cross_entropy":
            return summed_loss(own.own_losses(logits_batch, label_batch), mask_batch)
        if label_batch.shape != logits_batch.shape[:-1]:
            # Or labels with a last axis of 1 would be taken for probabilities.
            raise ValueError(
                f"Targets {label_batch.shape} do not fit outputs {logits_batch.shape}."
            )
        self.require_classes(logits_batch)
        losses = cross_entropy(label_batch, logits_batch, label_smoothing)
        return summed_loss(for_each_example("loss", losses, len(losses)), mask_batch)

    def predict(self, params: Any, model_state: Any, batch: Batch) -> dict[str, Any]:
        outputs, targets = self.forward(params, batch, model_state, Pass())[0], batch["targets"]
        losses = self.loss_fn(targets, outputs)["per_example"]
        return self.facts.model.definition.figures(outputs, targets, losses)
