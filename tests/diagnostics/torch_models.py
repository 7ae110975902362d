"""Small PyTorch models and helpers for the tests of `diagnose`. The models classify 8x8 digits with 64 features."""

import math
from itertools import pairwise

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Decorated(nn.Module):
    """Calls `decorator(inner)`."""

    def __init__(self, decorator, inner):
        super().__init__()
        self.decorator = decorator
        self.inner = inner

    def forward(self, x):
        return self.decorator(self.inner)(x)


def with_reentrant_checkpoint(function):
    return lambda x: checkpoint(function, x, use_reentrant=True)


def build_batch(digits, row_count):
    X, y = digits
    return torch.tensor(X[:row_count], dtype=torch.float32), torch.tensor(y[:row_count])


def build_mlp(activation, depth=2, gain=None, bias=0.0, width=64, output_count=10):
    """Build an MLP with `depth` hidden layers. `activation` is a module class or a function.

    With `gain`, the hidden weights are normal with std = gain / sqrt(fan_in), and the hidden biases equal `bias`.
    """
    layers = []
    for input_count, unit_count in pairwise([64] + [width] * depth):
        linear = nn.Linear(input_count, unit_count)
        layers += [linear, activation() if isinstance(activation, type) else Lambda(activation)]
        if gain:
            nn.init.normal_(linear.weight, std=gain / math.sqrt(input_count))
            nn.init.constant_(linear.bias, bias)
    return nn.Sequential(*layers, nn.Linear(width, output_count))


def build_conv(input_channels, output_channels, kernel_size=3, **options):
    return nn.Conv2d(input_channels, output_channels, kernel_size, padding="same", **options)


def build_cnn(*layers, output_channels=16):
    """Put `layers` between a reshape to an image and a pooled linear classifier."""
    classifier = (nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(4 * output_channels, 10))
    return nn.Sequential(nn.Unflatten(1, (1, 8, 8)), *layers, *classifier)


def train_with_adam(model, X, y, learning_rate=3e-3, step_count=40, loss=F.cross_entropy):
    optimizer = torch.optim.Adam(model.parameters(), learning_rate)
    for _ in range(step_count):
        optimizer.zero_grad()
        loss(model(X), y).backward()
        optimizer.step()
    return model


def get_finding_kinds(report):
    """Return the distinct kinds of the findings, in order."""
    return list(dict.fromkeys(finding.kind for finding in report.findings))


def get_gradient_rms_values(report):
    return [layer.gradient_rms for layer in report.layers]
