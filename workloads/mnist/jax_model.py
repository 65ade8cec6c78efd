"""`mnist` in JAX."""

from algoray.workloads.common.jax_mlp import JaxMlp

Workload = JaxMlp
