"""ResNet-18 on CIFAR-10, a development workload."""
