"""Conversion of a fitted network to PyTorch modules."""

import numpy as np
import torch
from torch import nn

from nonlin.array_types import FloatArray
from nonlin.sklearn.network import Network, get_learned_parameter_names
from nonlin.torch import Activation


def build_sequential(network: Network, out_activation: str, dropout: float) -> nn.Sequential:
    """Copy `network` into an `nn.Sequential` in evaluation mode. A classifier's output activation is omitted."""
    dtype = torch.float32 if network.dtype == np.float32 else torch.float64
    modules: list[nn.Module] = []
    for coef, intercept, activation in network.iterate_hidden_layers():
        modules.append(_build_linear(coef, intercept, dtype))
        modules.append(Activation(activation, learn=get_learned_parameter_names(activation), dtype=dtype))
        if dropout:
            modules.append(nn.Dropout(dropout))
    modules.append(_build_linear(network.coefs[-1], network.intercepts[-1], dtype))
    if out_activation == "exp":
        modules.append(Activation("exponential"))
    return nn.Sequential(*modules).eval()


def _build_linear(coef: FloatArray, intercept: FloatArray, dtype: torch.dtype) -> nn.Module:
    linear = nn.utils.skip_init(nn.Linear, *coef.shape, dtype=dtype)  # does not advance PyTorch's random state
    linear.load_state_dict({"weight": torch.tensor(coef.T), "bias": torch.tensor(intercept)})
    return linear
