"""Softmax classification in PyTorch."""

from typing import Any

import torch
from torch.nn import functional

from algoray.runner.data import Batch
from algoray.runner.facts import Model
from algoray.workloads.common.torch_workload import TorchWorkload


def summed_loss(per_example: torch.Tensor, mask: torch.Tensor | None) -> dict[str, Any]:
    """Return the dict that `loss_fn` gives."""
    if mask is None:
        # `torch.tensor` would copy from the host, and so wait for the device.
        count = torch.full((), per_example.numel(), device=per_example.device)
    else:
        per_example, count = per_example * mask, mask.sum()
    return {"summed": per_example.sum(), "n_valid_examples": count, "per_example": per_example}


class TorchClassifier(TorchWorkload[Model]):
    """Supplies the loss, and the predictions for `Means`."""

    def loss_fn(
        self,
        label_batch: Any,
        logits_batch: Any,
        mask_batch: Any = None,
        label_smoothing: Any = 0.0,
    ) -> dict[str, Any]:
        losses_B = functional.cross_entropy(
            logits_batch, label_batch, reduction="none", label_smoothing=label_smoothing
        )
        return summed_loss(losses_B, mask_batch)

    def predict(self, params: Any, model_state: Any, batch: Batch) -> dict[str, Any]:
        logits_BC = self.eval_logits(params, batch)
        return {
            "accuracy": logits_BC.argmax(-1) == batch["targets"],
            "loss": functional.cross_entropy(logits_BC, batch["targets"], reduction="none"),
        }
