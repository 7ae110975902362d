"""A function as a module, which `torch.export` requires."""

from torch import nn


class FunctionModule(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
