"""A workload of the user's own in PyTorch."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from algoray.runner import spec
from algoray.runner.data import Batch, BatchShard
from algoray.runner.errors import UsageError
from algoray.trainers import torch_mesh, torch_sharding
from algoray.workloads.common.torch_classifier import summed_loss
from algoray.workloads.common.torch_layers import update_batch_norm_fn
from algoray.workloads.common.torch_roles import last_layers_names
from algoray.workloads.common.torch_workload import TorchWorkload
from algoray.workloads.common.workload import Pass
from algoray.workloads.custom.common import CustomBase, dropout_parameter
from algoray.workloads.custom.definition import for_each_example
from algoray.workloads.custom.loading import Origin

_DROPOUT = (
    *(nn.Dropout, nn.Dropout1d, nn.Dropout2d, nn.Dropout3d),
    *(nn.AlphaDropout, nn.FeatureAlphaDropout),
)
_WITH_DROPOUT = (nn.MultiheadAttention, nn.RNNBase)


def _dropout_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if isinstance(module, _DROPOUT + _WITH_DROPOUT)]


def _drops_by_function(module: nn.Module) -> bool:
    """Say whether its own code applies a dropout whose rate is out of our reach."""
    names = getattr(getattr(module.forward, "__code__", None), "co_names", ())
    is_ours = isinstance(module, _DROPOUT + _WITH_DROPOUT)
    return "dropout" in names and not is_ours and "dropout" not in dict(module.named_children())


class Workload(CustomBase, TorchWorkload[Origin]):
    def build(self) -> nn.Module:
        model: nn.Module = self.maker("torch_model")()
        self._rate_parameter = dropout_parameter(model.forward)
        is_asked = self.asked_dropout_rate is not None and not self._rate_parameter
        if is_asked and any(map(_drops_by_function, model.modules())):
            raise UsageError(
                f"dropout_rate={self.asked_dropout_rate:g} cannot reach the dropout that the model "
                f"of {self.facts.name} calls as a function. Give its forward a parameter "
                "dropout_rate, use nn.Dropout, or leave that hyperparameter out."
            )
        self.require_dropout(bool(self._rate_parameter or _dropout_layers(model)))
        self._has_statistics = any(hasattr(module, "running_mean") for module in model.modules())
        return model

    @functools.cached_property
    def model_params_types(self) -> spec.ParameterTypeTree:
        return self._types_by_class

    @functools.cached_property
    def _output_names(self) -> list[str]:
        """The layer that a forward pass enters last, wherever the model has made it."""
        device = torch_mesh.device()
        inputs = self.source.train_batch(0, 0, BatchShard(2))["inputs"]
        batch = self.finish_batch({"inputs": self._on_device(inputs)})
        with torch.random.fork_rng([device] if device.type == "cuda" else []), torch.no_grad():
            model = self.build().to(device).eval()
            return last_layers_names(model, lambda: self.forward(model, batch, Pass()))

    def is_output_params(self, param_key: spec.ParameterKey) -> bool:
        return param_key in self._output_names

    def finish_batch(self, batch: Batch) -> Batch:
        return {k: v.long() if v.dtype == torch.int32 else v for k, v in batch.items()}

    def forward(self, model: nn.Module, batch: Mapping[str, Any], how: Pass) -> Any:
        if how.train and self._has_statistics:
            for module in torch_sharding.bare(model).modules():
                update_batch_norm_fn(module, how.update_batch_norm)
        if not self._rate_parameter and (rate := self.layers_rate(how)) is not None:
            for layer in _dropout_layers(torch_sharding.bare(model)):
                setattr(layer, "p" if isinstance(layer, _DROPOUT) else "dropout", rate)
        return model(batch["inputs"], **self.dropout_argument(self._rate_parameter, how))

    def loss_fn(
        self,
        label_batch: Any,
        logits_batch: Any,
        mask_batch: Any = None,
        label_smoothing: Any = 0.0,
    ) -> dict[str, Any]:
        if (own := self.facts.model.definition).loss != "cross_entropy":
            return summed_loss(own.own_losses(logits_batch, label_batch), mask_batch)
        self.require_classes(logits_batch)
        losses = functional.cross_entropy(
            logits_batch.movedim(-1, 1),
            label_batch.long(),
            reduction="none",
            label_smoothing=label_smoothing,
        )
        return summed_loss(for_each_example("loss", losses, len(losses)), mask_batch)

    def predict(self, params: Any, model_state: Any, batch: Batch) -> dict[str, Any]:
        outputs, targets = self.eval_logits(params, batch), batch["targets"]
        losses = self.loss_fn(targets, outputs)["per_example"]
        return self.facts.model.definition.figures(outputs, targets, losses)
