"""Which activation a PyTorch function computes. Both `patch` and the diagnostics use these tables."""

import inspect

import torch
from torch import nn

from nonlin.core import registry
from nonlin.core.activation import Activation

# PyTorch's activation functions, by the name that `get_function_name` returns.
ELEMENTWISE_FUNCTION_NAMES = frozenset(
    {
        *("celu", "elu", "expit", "gelu", "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu"),
        *("log_sigmoid", "mish", "prelu", "relu", "relu6", "rrelu", "selu", "sigmoid", "silu", "softplus"),
        *("softshrink", "softsign", "tanh", "tanhshrink", "threshold"),
    }
)
ROWWISE_FUNCTION_NAMES = frozenset({"glu", "log_softmax", "softmax", "softmin"})

# `patch` can also replace `torch.logit`, which the diagnostics do not measure as an activation.
_REPLACEABLE_FUNCTION_NAMES = ELEMENTWISE_FUNCTION_NAMES | {"logit"}

# In PyTorch code these mean a matrix product, a random distribution and an optimizer step.
_AMBIGUOUS_CATALOG_NAMES = ("linear", "exponential", "step")


def get_function_name(function: object) -> str:
    """Return the name that all variants of a PyTorch function share: "relu" for `F.relu` and for `Tensor.relu_`."""
    return getattr(function, "__name__", "").strip("_").removeprefix("special_")


def find_activation_by_name(name: str) -> Activation | None:
    """Return the catalog activation that the identifier `name` denotes in PyTorch code, or None."""
    try:
        activation = registry.get(name)
    except ValueError:
        return None
    return None if activation.name in _AMBIGUOUS_CATALOG_NAMES else activation


def identify_elementwise_function(function: object) -> Activation | None:
    """Return the elementwise activation that `function` computes, or None.

    It recognizes nonlin's activations, and the out-of-place functions of `torch` and `torch.nn.functional`.
    """
    if isinstance(function, Activation):
        return function if function.kind == "elementwise" else None
    if not inspect.isroutine(function) or function.__name__.endswith("_"):
        return None
    name = get_function_name(function)
    is_from_torch = any(function is getattr(namespace, function.__name__, None) for namespace in (torch, nn.functional))
    return find_activation_by_name(name) if is_from_torch and name in _REPLACEABLE_FUNCTION_NAMES else None
