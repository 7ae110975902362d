"""PyTorch's functions under their Array API names."""

import operator
from functools import partial

import torch
from torch import Tensor


class TorchNamespace:
    """The `torch` module for one device, with the few functions that the Array API names differently."""

    def __init__(self, device: torch.device) -> None:
        self.arange = partial(torch.arange, device=device)
        self.astype = Tensor.to
        self.broadcast_to = Tensor.expand
        self.max = torch.amax
        self.take = operator.getitem

    def __getattr__(self, name: str) -> object:
        return getattr(torch, name)
