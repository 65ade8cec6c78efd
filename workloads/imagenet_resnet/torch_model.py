"""`imagenet_resnet` in PyTorch."""

from algoray.workloads.common.torch_resnet import TorchResNet

Workload = TorchResNet
