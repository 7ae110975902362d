"""Comparisons and operands that several suites use."""

from functools import partial
from typing import Any

import numpy as np
from scipy import special

import nonlin as nl
from benchmarks import peers
from benchmarks.cases import Comparison, Shape, sample_normal
from benchmarks.peer_expressions import EXPRESSIONS, TORCH_BACKWARD


def compare_forward(name: str, shape: Shape, dtype: Any = np.float32, axis: int | None = None) -> Comparison:
    """Compare the forward pass of a function in the catalog."""
    function = nl.get(name)
    arrays = make_operands(name, shape, dtype)
    if axis is None:
        return Comparison(
            partial(function, *arrays), peers.build_forward_calls(name, *arrays, axis=peers.get_default_axis(name))
        )
    return Comparison(partial(function, *arrays, axis=axis), peers.build_forward_calls(name, *arrays, axis=axis))


def compare_value_and_vjp(name: str, shape: Shape, dtype: Any = np.float32) -> Comparison:
    """Compare a forward and a backward pass, without an autograd engine on any side."""
    function = nl.get(name)
    x, grad = sample_normal(shape, dtype), sample_normal(shape, dtype, seed=1)
    torch_forward = peers.get_unary_function(name, "torch")
    torch_backward = TORCH_BACKWARD[name]
    x_tensor, grad_tensor = peers.as_tensor(x), peers.as_tensor(grad)
    peer_calls = {
        "PyTorch": lambda: (y := torch_forward(x_tensor), torch_backward(grad_tensor, x_tensor, y)),
        "JAX": peers.build_jax_vjp_call(peers.get_unary_function(name, "jax"), x, grad=grad),
    }
    return Comparison(lambda: (function(x), function.vjp(x, grad)), peer_calls)


def compare_with_bias(name: str, shape: Shape) -> Comparison:
    x, bias = sample_normal(shape), sample_normal(shape[-1:], seed=1)
    return Comparison(partial(nl.get(name), x, bias=bias), peers.build_forward_calls(f"{name}(x + u)", x, bias))


def build_gradient_calls(name: str, *arrays: np.ndarray, grad: np.ndarray) -> dict[str, Any]:
    """Return the peers' calls for the value and gradients of a function that has no single backward kernel."""
    expressions = EXPRESSIONS[name]
    return {
        "PyTorch": peers.build_autograd_call(expressions.torch, *arrays, grad=grad),
        "JAX": peers.build_jax_vjp_call(expressions.jax, *arrays, grad=grad),
    }


def make_operands(name: str, shape: Shape, dtype: Any = np.float32) -> tuple[np.ndarray, ...]:
    """Return x, and the second operand of a gated unit or a loss."""
    x = sample_normal(shape, dtype)
    if name == "logit":
        return (special.expit(x),)
    if nl.get(name).kind in ("elementwise", "rowwise"):
        return (x,)
    if name == "cross_entropy":
        return x, np.random.default_rng(0).integers(shape[-1], size=shape[:-1])
    second = sample_normal(shape, dtype, seed=1)
    return x, (second > 0).astype(dtype) if name == "binary_cross_entropy" else second


def prepare_training_step(
    name: str, shape: Shape, library: str, dtype: Any = np.float32
) -> tuple[list[Any], list[np.ndarray], np.ndarray]:
    """Return nonlin's and the library's functions of the float operands, those operands, and the upstream gradient."""
    functions = [nl.get(name), peers.get_unary_function(name, library)]
    arrays = list(make_operands(name, shape, dtype))
    if name != "cross_entropy":
        return functions, arrays, sample_normal(shape, dtype, seed=2)
    logits, target = arrays
    if library == "torch":
        target = peers.as_tensor(target)
    return [lambda x, loss=loss: loss(x, target) for loss in functions], [logits], np.ones((), dtype)
