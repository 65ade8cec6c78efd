"""What every PyTorch workload does alike; a subclass supplies `build`, `forward` and the loss."""

import abc
import contextlib
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from algoray.runner import spec
from algoray.runner.facts import Facts, Model, Setup
from algoray.trainers import torch_mesh, torch_sharding
from algoray.workloads.common.parameter_types import pytorch_type, role_of
from algoray.workloads.common.torch_roles import types_by_class
from algoray.workloads.common.workload import BaseWorkload, Pass


def shapes_of(model: nn.Module) -> dict[str, spec.ShapeTuple]:
    """Return each parameter's shape by name."""
    return {name: spec.ShapeTuple(tuple(p.shape)) for name, p in model.named_parameters()}


def types_of(shapes: Mapping[str, Any]) -> dict[str, spec.ParameterType]:
    """Return each parameter's type by name."""
    return {name: pytorch_type(name) for name in shapes}


class TorchWorkload(BaseWorkload[Model]):
    """A workload in PyTorch."""

    # The names of the output layer's parameters.
    output_names: Sequence[str]
    # Whether only the submission's own `train()` ends the mode that an evaluation leaves.
    stays_in_eval_mode = False
    # The beginnings of the names of embedding tables that are bare parameters, not layers.
    bare_tables: tuple[str, ...] = ()
    # For the one step, which imports nothing of ours.
    sharding = torch_sharding

    def __init__(self, facts: Facts[Model], setup: Setup) -> None:
        super().__init__(facts, setup)
        if setup.torch_compile and facts.kernels.compile_loss:
            vars(self)["loss_fn"] = torch.compile(self.loss_fn)

    @abc.abstractmethod
    def build(self) -> nn.Module:
        """Return a new module, initialised from the global generator."""

    @abc.abstractmethod
    def forward(self, model: nn.Module, batch: Mapping[str, Any], how: Pass) -> Any:
        """Return the logits; `model` may be wrapped, so only call it."""

    def _on_device(self, array: Any) -> Any:
        return torch.tensor(array, device=torch_mesh.device())

    def shard_units(self, model: nn.Module) -> Sequence[nn.Module]:
        """Return the blocks that FSDP gathers one at a time; the rest is gathered together."""
        return ()

    def align_buffers(self, model: nn.Module) -> None:
        """Give all ranks the same statistics before an evaluation: rank 0's, as DDP does."""
        for buffer in model.buffers():
            torch.distributed.broadcast(buffer, 0)

    @functools.cached_property
    def param_shapes(self) -> spec.ParameterShapeTree:
        with torch.random.fork_rng(devices=[]):
            return shapes_of(self.build())

    @functools.cached_property
    def model_params_types(self) -> spec.ParameterTypeTree:
        return types_of(self.param_shapes)

    @functools.cached_property
    def _types_by_class(self) -> dict[str, spec.ParameterType]:
        with torch.random.fork_rng(devices=[]):
            return types_by_class(self.build())

    @functools.cached_property
    def parameter_roles(self) -> Mapping[str, str]:
        return {
            name: "embedding"
            if name.startswith(self.bare_tables)
            else role_of(kind, self.is_output_params(name))
            for name, kind in self._types_by_class.items()
        }

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        return param_key in self.output_names

    def init_model_fn(
        self,
        rng: spec.RandomState,
        dropout_rate: float | None = None,
        aux_dropout_rate: float | None = None,
    ) -> spec.ModelInitState:
        if dropout_rate is not None:
            self.default_dropout_rate = dropout_rate
        torch.manual_seed(int(rng[0]))
        model = self.build().to(torch_mesh.device())
        vars(self).setdefault("param_shapes", shapes_of(model))
        vars(self).setdefault("_types_by_class", types_by_class(model))
        container: Any = torch_sharding.distribute(model, self.shard_units(model))
        if self.setup.torch_compile and self.facts.kernels.compile_model:
            container = torch.compile(container)
        return container, None

    def model_fn(
        self,
        params: spec.ParameterContainer,
        augmented_and_preprocessed_input_batch: Mapping[str, spec.Tensor],
        model_state: spec.ModelAuxiliaryState,
        mode: spec.ForwardPassMode,
        rng: spec.RandomState,
        update_batch_norm: bool,
        dropout_rate: spec.Tensor = None,
    ) -> tuple[spec.Tensor, spec.ModelAuxiliaryState]:
        train = mode == spec.ForwardPassMode.TRAIN
        differs = params.training != train or torch_sharding.bare(params).training != train
        if differs and not (train and self.stays_in_eval_mode):
            params.train(train)
        rate = self.default_dropout_rate if dropout_rate is None else dropout_rate
        how = Pass(train, update_batch_norm, rate)
        batch = augmented_and_preprocessed_input_batch
        self._note_pass(batch, how)
        with contextlib.nullcontext() if train else torch.no_grad():
            if self.setup.precision != "bf16":
                return self.forward(params, batch, how), None
            with torch.autocast(torch_mesh.device().type, torch.bfloat16):
                return self.forward(params, batch, how).float(), None

    def eval_logits(self, model: nn.Module, batch: Mapping[str, Any]) -> Any:
        """Return the logits of an evaluation pass."""
        return self.model_fn(model, batch, None, spec.ForwardPassMode.EVAL, None, False)[0]

    def output_activation_fn(self, logits_batch: Any, framework: str = "pytorch") -> Any:
        if self.loss_type in (spec.LossType.SOFTMAX_CROSS_ENTROPY, spec.LossType.CTC_LOSS):
            return logits_batch.softmax(-1)
        sigmoid = self.loss_type == spec.LossType.SIGMOID_CROSS_ENTROPY
        return logits_batch.sigmoid() if sigmoid else logits_batch
