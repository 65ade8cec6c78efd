"""`cifar` in PyTorch."""

from algoray.workloads.common.torch_resnet import TorchResNet


class Workload(TorchResNet):
    pixel_unit = 255.0
