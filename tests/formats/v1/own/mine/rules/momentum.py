import torch


class Momentum:
    def __init__(self, weights, rate):
        self.weights, self.rate = list(weights), rate
        self.velocities = [torch.zeros_like(weight) for weight in self.weights]

    def step(self, scale):
        for weight, velocity in zip(self.weights, self.velocities):
            weight -= scale * self.rate * velocity.mul_(0.9).add_(weight.grad)
