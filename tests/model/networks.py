"""Small networks, some with a planted fault. The command's tests load them as FILE.py:NAME."""

import torch
from torch import nn
from torch.nn import functional

SHAPE = (3, 8, 8)
CLASSES = 10


def inputs(samples=8, seed=1):
    return torch.randn(samples, *SHAPE, generator=torch.Generator().manual_seed(seed))


def seeded(build):
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        return build()


def calibrate(model):
    """Give each batch norm the statistics of its input, as training would."""
    norms = [module for module in model.modules() if isinstance(module, nn.BatchNorm2d)]
    for norm in norms:
        norm.momentum = 1.0
    with torch.no_grad():
        model.train()(inputs(32, seed=2))
    for norm in norms:
        norm.momentum = 0.1
    return model.eval()


def plain(blocks=3):
    def build():
        model = nn.Sequential()
        for index in range(blocks):
            model.add_module(f"conv{index}", nn.Conv2d(6 if index else 3, 6, 3, padding=1))
            model.add_module(f"bn{index}", nn.BatchNorm2d(6))
            model.add_module(f"relu{index}", nn.ReLU(inplace=True))
        model.add_module("head", nn.Sequential(nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(24, CLASSES)))
        return model

    return calibrate(seeded(build))


def overflowing():
    """bn1's input fits fp16, but its variance does not."""
    model = plain()
    model.conv1.weight.data *= 2000
    return calibrate(model)


def underflowing(eps=1e-12):
    """bn1's variance rounds to zero in fp16."""
    model = plain()
    model.conv1.weight.data *= 3e-4
    model.conv1.bias.data.zero_()
    model.bn1.eps = eps
    return calibrate(model)


def offset():
    """bn1's input has lost its digits before bn1 sees it."""
    model = plain()
    model.conv1.bias.data += 1000
    return calibrate(model)


def no_batch_norm():
    return seeded(lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.GroupNorm(2, 4)))


class Functional(nn.Module):
    """A batch norm with no module of its own, and a variance that fp16 cannot hold."""

    def __init__(self):
        super().__init__()
        self.conv = seeded(lambda: nn.Conv2d(3, 4, 1))
        self.gain = nn.Parameter(torch.full((4, 1, 1), 1000.0))
        self.gamma = nn.Parameter(torch.linspace(0.5, 1.5, 4))
        self.register_buffer("mu", torch.zeros(4))
        self.register_buffer("sigma2", torch.full((4,), 3e5))

    def forward(self, x):
        return functional.batch_norm(
            self.conv(x) * self.gain, self.mu, self.sigma2, self.gamma, None, self.training
        )


class WithActivation(nn.BatchNorm2d):
    def __init__(self, channels):
        super().__init__(channels)
        self.act = nn.PReLU()

    def forward(self, x):
        return self.act(super().forward(x))


class Frozen(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.register_buffer("running_mean", torch.full((channels,), 0.1))
        self.register_buffer("running_var", torch.full((channels,), 1.1))

    def forward(self, x):
        return (x - self.running_mean[:, None, None]) * self.running_var[:, None, None].rsqrt()


class Custom(nn.Module):
    """Layers by keyword, and a forward pass that is given the module and x."""

    def __init__(self, forward, **layers):
        super().__init__()
        self.function = forward
        for name, layer in layers.items():
            self.add_module(name, layer)

    def forward(self, x):
        return self.function(self, x)
