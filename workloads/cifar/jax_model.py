"""`cifar` in JAX."""

from algoray.workloads.common.jax_resnet import JaxResNet


class Workload(JaxResNet):
    pixel_unit = 255.0
