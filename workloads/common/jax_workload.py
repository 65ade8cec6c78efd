"""What every JAX workload does alike; a subclass supplies `init`, `forward` and the loss."""

import abc
import functools
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np

from algoray.runner import spec
from algoray.runner.facts import Model
from algoray.trainers import jax_mesh, jax_sharding, sharding
from algoray.workloads.common import jax_roles
from algoray.workloads.common.parameter_types import flax_type, role_of
from algoray.workloads.common.workload import BaseWorkload, Pass

_SMALL_MODEL = 2_000_000


def shapes_of(params: Any) -> Any:
    """Return the tree with a `ShapeTuple` for each array."""
    return jax.tree.map(lambda leaf: spec.ShapeTuple(tuple(leaf.shape)), params)


def types_of(shapes: Any) -> Any:
    """Return the tree with a `ParameterType` for each leaf."""
    return jax.tree.map_with_path(lambda path, _: flax_type([key.key for key in path]), shapes)


class JaxWorkload(BaseWorkload[Model]):
    """A workload in JAX."""

    # The top-level key of the output layer.
    output_key: str
    # The names of embedding tables that are bare parameters, not layers.
    bare_tables: tuple[str, ...] = ()
    # For the one step, which imports nothing of ours.
    sharding = sharding

    @abc.abstractmethod
    def init(self, rng: jax.Array) -> tuple[Any, Any]:
        """Return new parameters and model state as plain dicts; it runs inside `jit`."""

    @abc.abstractmethod
    def forward(
        self, params: Any, batch: Mapping[str, Any], model_state: Any, how: Pass
    ) -> tuple[Any, Any]:
        """Return float32 logits and the new state: eagerly, in `jit` or in a submission's map."""

    def _on_device(self, array: Any) -> Any:
        return jnp.array(array)

    @property
    def dtype(self) -> Any:
        """The type in which layers compute; parameters stay float32."""
        return jnp.bfloat16 if self.setup.precision == "bf16" else jnp.float32

    @functools.cached_property
    def _outline(self) -> tuple[Any, Any, jax_roles.Layers]:
        """The shapes of the parameters and of the model state, and the layers' classes."""
        with jax_roles.recorded_layers() as layers:
            # A new function, since JAX would not run one that it has traced before.
            params, state = jax.eval_shape(lambda key: self.init(key), np.zeros(2, np.uint32))
        return params, state, layers

    @functools.cached_property
    def _types_by_class(self) -> Any:
        params, _, layers = self._outline
        return jax_roles.types_by_class(params, layers)

    def _is_in_output_layer(self, name: str) -> bool:
        return self.is_output_params(name.partition("/")[0])

    @functools.cached_property
    def parameter_roles(self) -> Mapping[str, str]:
        return {
            name: "embedding"
            if name in self.bare_tables
            else role_of(kind, self._is_in_output_layer(name))
            for name, kind in jax_roles.by_name(self._types_by_class).items()
        }

    @functools.cached_property
    def param_shapes(self) -> spec.ParameterShapeTree:
        return dict(shapes_of(self._outline[0]))

    @functools.cached_property
    def model_params_types(self) -> spec.ParameterTypeTree:
        return dict(types_of(self.param_shapes))

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        return param_key == self.output_key

    def init_model_fn(
        self,
        rng: spec.RandomState,
        dropout_rate: float | None = None,
        aux_dropout_rate: float | None = None,
    ) -> spec.ModelInitState:
        if dropout_rate is not None:
            self.default_dropout_rate = dropout_rate
        # A key on the host suits any placement of the result.
        key = np.asarray(jax.random.key_data(rng))
        # Optimising code that runs once takes longer than running it, unless the model is large.
        small = sum(leaf.size for leaf in jax.tree.leaves(self._outline[0])) < _SMALL_MODEL
        plain = small and jax.default_backend() == "cpu"
        options = {"xla_backend_optimization_level": 0} if plain else None
        if self.setup.pmap:
            made: spec.ModelInitState = jax.jit(self.init, compiler_options=options)(key)
            return cast(spec.ModelInitState, jax_mesh.copy_per_device(made))
        layout = (jax_sharding.parameter_layout(self._outline[0]), jax_mesh.replicated())
        made = jax.jit(self.init, out_shardings=layout, compiler_options=options)(key)
        return made

    def model_fn(
        self,
        params: spec.ParameterContainer,
        augmented_and_preprocessed_input_batch: Mapping[str, spec.Tensor],
        model_state: spec.ModelAuxiliaryState,
        mode: spec.ForwardPassMode,
        rng: spec.RandomState,
        update_batch_norm: bool,
        dropout_rate: spec.Tensor = None,
        *,
        use_running_average_bn: bool | None = None,
    ) -> tuple[spec.Tensor, spec.ModelAuxiliaryState]:
        if isinstance(dropout_rate, bool):
            # The seventh argument of the official image and speech models.
            use_running_average_bn, dropout_rate = dropout_rate, None
        how = Pass(
            train=mode == spec.ForwardPassMode.TRAIN,
            update_batch_norm=update_batch_norm,
            dropout_rate=self.default_dropout_rate if dropout_rate is None else dropout_rate,
            rng=rng,
            use_running_average_bn=use_running_average_bn,
        )
        self._note_pass(augmented_and_preprocessed_input_batch, how)
        return self.forward(params, augmented_and_preprocessed_input_batch, model_state, how)

    def output_activation_fn(self, logits_batch: Any, framework: str = "jax") -> Any:
        if self.loss_type in (spec.LossType.SOFTMAX_CROSS_ENTROPY, spec.LossType.CTC_LOSS):
            return jax.nn.softmax(logits_batch)
        sigmoid = self.loss_type == spec.LossType.SIGMOID_CROSS_ENTROPY
        return jax.nn.sigmoid(logits_batch) if sigmoid else logits_batch
