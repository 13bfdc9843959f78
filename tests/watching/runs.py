"""Small training runs to watch."""

import torch
import torch.nn.functional as F
from torch import nn


class Frozen(nn.Module):
    """As detectors have it, with eps in its code."""

    def __init__(self, width):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(width) + 0.01)

    def forward(self, x):
        weight, bias, mean, var = (t.reshape(1, -1, 1, 1) for t in self.buffers())
        scale = weight * (var + 1e-3).rsqrt()
        return x * scale + (bias - mean * scale)


class ByHand(nn.Module):
    """With the textbook's names, and a one-pass variance."""

    def __init__(self, width, after=lambda y: y):
        super().__init__()
        self.gamma, self.beta = (nn.Parameter(torch.rand(1, width, 1, 1)) for _ in range(2))
        self.register_buffer("moving_mean", torch.zeros(1, width, 1, 1))
        self.register_buffer("moving_var", torch.ones(1, width, 1, 1))
        self.eps, self.after = 1e-5, after

    def forward(self, x):
        mean, var = self.moving_mean, self.moving_var
        if self.training:
            mean = x.mean((0, 2, 3), keepdim=True)
            var = (x * x).mean((0, 2, 3), keepdim=True) - mean * mean
            self.moving_mean.mul_(0.9).add_(0.1 * mean.detach())
            self.moving_var.mul_(0.9).add_(0.1 * var.detach())
        return self.after((x - mean) * (var + self.eps).rsqrt() * self.gamma + self.beta)


def network(norm=nn.BatchNorm2d):
    torch.manual_seed(0)
    blocks = {
        "conv0": nn.Conv2d(3, 6, 3), "bn0": norm(6), "relu": nn.ReLU(inplace=True), "drop": nn.Dropout(0.1),
        "conv1": nn.Conv2d(6, 40, 1), "bn1": norm(40),
        "pool": nn.AdaptiveMaxPool2d(1), "flat": nn.Flatten(), "head": nn.Linear(40, 3),
    }  # fmt: skip
    model = nn.Sequential()
    for name, block in blocks.items():
        model.add_module(name, block)
    return model


def train(model, steps=6, *, forward=None, autocast=None, scaler=None, before=lambda step, x: x):
    optimiser = torch.optim.SGD(model.parameters(), 0.01)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    for step in range(steps):
        x, labels = before(step, torch.randn(4, 3, 8, 8)), torch.randint(3, (4,))
        with torch.autocast("cpu", autocast, enabled=bool(autocast)):
            loss = F.cross_entropy((forward or model)(x).float(), labels)
        optimiser.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
    return model
