"""All dispatch paths give the same results, also for special values. Paths that share a kernel agree bit for bit."""

from math import inf, nan

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin import ops


@nl.activation
def serf(x, scale=1.0):
    return x * ops.erf(scale * ops.softplus(x))


@nl.activation(derivative=lambda x: nl.sigmoid.derivative(x))
def spike(x):
    return x >= 0


ACTIVATIONS = [
    *nl.catalog().values(),
    nl.elu.bind(0.5),
    nl.hardtanh.bind(0, 3),
    nl.softmax.bind(temperature=0.5),
    nl.entmax.bind(alpha=1.25),
    serf,
    serf.bind(2),
    spike,
    nl.gated(serf),
    nl.activation(lambda x: ops.where(x > 0, ops.sqrt(x), 0)),
]

FINITE_ROW = [-6, -3, -1, -0.5, -0.0, 0, 0.25, 1, 3, 6]
NON_FINITE_ROWS = [[-inf, -30, -1, 0, 0.5, 1, 2, 3, 30, 4], [*FINITE_ROW[1:], inf], [nan, *FINITE_ROW[1:]], [-inf] * 10]
X = np.array([FINITE_ROW] * 4 + NON_FINITE_ROWS * 2)
SECOND_INPUT = np.sin(np.arange(X.size)).reshape(X.shape) ** 2  # `up`, or a target

GRAD = np.cos(np.arange(X.size)).reshape(X.shape)
GRAD[1] = inf
GRAD[2, ::3] = nan
GRAD[3] = 0
GRAD[8:, ::2] = -inf


def make_strided(array):
    return np.repeat(array, 2, -1)[..., ::2]


class UnaryFunction:
    """An activation as a function of x alone. Losses are not reduced, and `convert` is applied to the other arrays."""

    def __init__(self, activation):
        self.activation = activation
        self.kind = activation.kind
        self.other_inputs = [SECOND_INPUT] if self.kind in ("gated", "loss") else []
        self.options = {"reduction": "none"} if self.kind == "loss" else {}
        self.grad = GRAD if self.compute_value(X).ndim == 2 else GRAD[:, 0].copy()

    def compute_value(self, x, convert=lambda array: array, **options):
        return self.activation(x, *map(convert, self.other_inputs), **self.options, **options)

    def compute_gradient(self, x, convert=lambda array: array, **options):
        if self.kind == "loss":
            return self.activation.value_and_grad(x, *map(convert, self.other_inputs), **self.options)[1]
        gradient = self.activation.vjp(x, *map(convert, [*self.other_inputs, self.grad]), **options)
        return gradient[0] if self.kind == "gated" else gradient

    @property
    def cotangent(self):
        """The cotangent that `compute_gradient` uses."""
        return np.ones_like(self.grad) if self.kind == "loss" else self.grad


@pytest.fixture(params=ACTIVATIONS, ids=str)
def function(request):
    return UnaryFunction(request.param)


def test_array_types_layouts_and_cached_calls_agree(function):
    for method in (function.compute_value, function.compute_gradient):
        expected = method(X.tolist(), np.ndarray.tolist)
        for convert in (np.array, make_strided, torch.tensor, lambda array: torch.from_numpy(make_strided(array))):
            for _ in range(3):
                assert_array_equal(method(convert(X), convert), expected, strict=False)
        if function.kind in ("elementwise", "gated"):
            for bias in (0.5, np.full(10, 0.5), torch.tensor(0.5, dtype=torch.float64)):
                assert_array_equal(method(X - 0.5, bias=bias), expected)


def test_autograd_and_torch_func_match_vjp(function):
    expected = function.compute_gradient(X)
    cotangent = torch.tensor(function.cotangent)
    _, vjp_function = torch.func.vjp(lambda x: function.compute_value(x, torch.tensor), torch.tensor(X))
    gradients = [vjp_function(cotangent)[0]]

    contiguous_x = torch.tensor(X, requires_grad=True)
    strided_x = torch.from_numpy(make_strided(X)).requires_grad_()
    for x in [contiguous_x] * 3 + [strided_x]:
        y = function.compute_value(x, torch.tensor)
        assert_array_equal(y.detach(), function.compute_value(X))
        gradients += torch.autograd.grad(y, x, cotangent)

    # A row's gradient is rounded differently when it is computed from the saved output.
    rtol = 0 if function.kind == "elementwise" else 1e-12
    for gradient in gradients:
        assert_allclose(gradient, expected, rtol=rtol, atol=1e-15)


def test_torch_forward_mode_matches_jvp(function):
    if function.kind == "loss":
        x = X[:1].repeat(len(X), 0)
        tangent = SECOND_INPUT
        expected = function.compute_gradient(x) * tangent
        if function.grad.ndim == 1:
            expected = expected.sum(1)
    else:
        x = X
        tangent = GRAD
        zero_tangents = [np.zeros_like(X)] * len(function.other_inputs)
        expected = function.activation.jvp(x, *function.other_inputs, tangent, *zero_tangents)
        if zero_tangents:
            # A zero tangent of `up` times an infinite activation is NaN. PyTorch omits that term.
            expected = np.where(np.isinf(function.compute_value(x)), function.compute_gradient(x), expected)
    _, output_tangent = torch.func.jvp(
        lambda x: function.compute_value(x, torch.tensor), (torch.tensor(x),), (torch.tensor(tangent),)
    )
    assert_allclose(output_tangent, expected, rtol=1e-12, atol=1e-15)


def test_jax_matches_numpy(function):
    def compute_value_and_gradients(x):
        y, vjp_function = jax.vjp(function.compute_value, x)
        return y, *vjp_function(function.cotangent), function.compute_gradient(x)

    with jax.enable_x64():
        results = jax.jit(compute_value_and_gradients)(X)
    gradient = function.compute_gradient(X)
    for actual, expected in zip(results, (function.compute_value(X), gradient, gradient), strict=True):
        assert_allclose(actual, expected, rtol=1e-11, atol=1e-14)
