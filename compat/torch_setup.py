"""What submissions import as `pytorch_utils`."""

import torch
import torch.distributed as dist

from algoray.trainers import torch_mesh
from algoray.workloads.common.torch_layers import (
    CustomDropout,
    CustomDropout2d,
    SequentialWithDropout,
    update_batch_norm_fn,
)

__all__ = [
    "CustomDropout",
    "CustomDropout2d",
    "SequentialWithDropout",
    "pytorch_setup",
    "update_batch_norm_fn",
]


def pytorch_setup() -> tuple[bool, int, torch.device, int]:
    """Return whether there are several ranks, the global rank, the device and the GPUs in all.

    The official function also turns TF32 on, which would undo `--precision float32`.
    """
    workers, device = torch_mesh.workers(), torch_mesh.device()
    rank = dist.get_rank() if dist.is_initialized() else 0
    return workers > 1, rank, device, workers if device.type == "cuda" else 0
