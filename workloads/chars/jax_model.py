"""`chars` in JAX."""

from algoray.workloads.finewebedu_lm.jax_model import Workload

__all__ = ["Workload"]
