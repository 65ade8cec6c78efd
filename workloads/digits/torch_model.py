"""`digits` in PyTorch."""

from algoray.workloads.common.torch_mlp import TorchMlp

Workload = TorchMlp
