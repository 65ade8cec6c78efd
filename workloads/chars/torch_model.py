"""`chars` in PyTorch."""

from algoray.workloads.finewebedu_lm.torch_model import Workload

__all__ = ["Workload"]
