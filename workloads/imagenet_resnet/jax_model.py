"""`imagenet_resnet` in JAX."""

from algoray.workloads.common.jax_resnet import JaxResNet

Workload = JaxResNet
