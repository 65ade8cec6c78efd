"""`mnist` in PyTorch."""

import torch

from algoray.runner.data import Batch
from algoray.workloads.common.torch_mlp import TorchMlp


class Workload(TorchMlp):
    def finish_batch(self, batch: Batch) -> Batch:
        targets, weights = batch["targets"].long(), batch.get("weights")
        inputs_BHWC = batch["inputs"]
        return {
            "inputs": inputs_BHWC.view(-1, 1, *inputs_BHWC.shape[1:3]),
            "targets": targets,
            "weights": torch.ones_like(targets, dtype=torch.bool)
            if weights is None
            else weights > 0,
        }
