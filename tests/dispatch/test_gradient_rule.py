"""Where a derivative is 0 by construction, the gradient is 0 even for an inf or NaN cotangent, in every mode."""

from functools import partial
from math import inf, nan

import jax
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import nonlin as nl
from nonlin import ops

# Each activation, with points at which it is locally constant.
CONSTANT_REGIONS = [
    (nl.relu, [-inf, -2, 0]),
    (nl.relu6, [-1, 0, 6, 7]),
    (nl.relu_squared, [-2, 0]),
    (nl.step, [-1, 0, 1]),
    (nl.threshold, [-1, 0]),
    (nl.hardtanh, [-2, -1, 1, inf]),
    (nl.hardsigmoid, [-4, 3]),
    (nl.hardswish, [-4, -3]),
    (nl.sparse_sigmoid, [-2, 1]),
    (nl.sparse_plus, [-2, -1]),
    (nl.hardshrink, [-0.5, 0.25]),
    (nl.softshrink, [-0.25, 0.5]),
    (nl.leaky_relu.bind(0), [-1]),
    (nl.elu.bind(0), [-1]),
    (nl.linear.bind(0), [-1, 1]),
    (nl.activation(lambda x: x * nl.hardsigmoid(x)), [-4]),
    (nl.activation(lambda x: nl.relu(x - 1) + nl.relu(-1 - x)), [-0.5, 0.5]),
    (nl.activation(lambda x: ops.tanh(ops.clip(x, -1, 1)) ** 3), [-2, 2]),
    (nl.activation(lambda x: x * (x > 0)), [-1]),
    (nl.activation(lambda x, a=0.0: ops.maximum(x, 0) + a * ops.sin(x)), [-1]),
]


def iter_jacobian_products(activation, x, vector):
    """Yield the vjp and the jvp of `vector`, from nonlin's methods, PyTorch and JAX."""
    x_tensor = torch.tensor(x, requires_grad=True)
    vector_tensor = torch.tensor(vector)
    yield activation.vjp(x, vector)
    yield activation.jvp(x, vector)
    yield torch.autograd.grad(activation(x_tensor), x_tensor, vector_tensor)[0]
    yield torch.func.vjp(activation, x_tensor.detach())[1](vector_tensor)[0]
    yield torch.func.jvp(activation, (x_tensor.detach(),), (vector_tensor,))[1]

    def compute_jax_products(x, vector):
        _, vjp_function = jax.vjp(activation, x)
        return *vjp_function(vector), jax.jvp(activation, (x,), (vector,))[1]

    yield from jax.jit(compute_jax_products)(x, vector)


@pytest.mark.parametrize(("activation", "points"), CONSTANT_REGIONS, ids=str)
def test_gradient_is_zero_in_constant_regions(activation, points):
    x, grad = map(np.ravel, np.meshgrid(np.float32([*points, nan]), np.float32([inf, -inf, nan])))
    expected = np.where(np.isnan(x), nan, 0)
    for gradient in iter_jacobian_products(activation, x, grad):
        assert_array_equal(gradient, expected)
    if activation.name in nl.catalog() and activation is not nl.hardswish:
        assert_array_equal(activation.vjp(activation(x), grad, from_output=True), expected)


@pytest.mark.parametrize(
    "activation", [nl.sigmoid, nl.tanh, nl.gelu, nl.silu, nl.lisht, nl.logcosh, nl.tanhshrink], ids=str
)
def test_nan_propagates_through_underflowing_derivative(activation):
    for gradient in iter_jacobian_products(activation, np.float32([-200, 0, 200]), np.float32([nan] * 3)):
        assert np.isnan(np.asarray(gradient)).all()


def test_gradient_of_sqrt_of_relu_is_finite():
    x = torch.tensor([-1.0, 0.0, 4.0], requires_grad=True)
    for _ in range(3):
        assert torch.autograd.grad(nl.relu(x).sqrt().sum(), x)[0].tolist() == [0, 0, 0.25]


def test_zero_gate_and_unused_parameter_ignore_infinite_cotangent():
    gate = np.array([-1.0, 2])
    up = np.array([3.0, 3])
    grad = np.array([inf, 1])
    assert_array_equal(nl.reglu.vjp(gate, up, grad), [[0, 3], [0, 2]])
    assert_array_equal(nl.reglu.jvp(gate, up, grad, grad), [0, 5])
    assert nl.prelu.vjp(-gate, grad, wrt="weight") == -2


@pytest.mark.parametrize("activation", [nl.softmax, nl.sparsemax, nl.entmax15, nl.entmax.bind(alpha=1.25)], ids=str)
def test_negative_infinite_logit_has_zero_gradient(activation):
    x = np.float32([[0, -inf, 0], [-inf] * 3])
    vector = np.float32([[1, inf, 1], [nan] * 3])
    for gradient in iter_jacobian_products(activation, x, vector):
        assert_allclose(gradient, 0, atol=1e-7)
    assert activation.vjp(x, np.full_like(x, nan))[0, 1] == 0


@pytest.mark.parametrize("activation", [nl.softmax, nl.log_softmax, nl.logsumexp, nl.sparsemax], ids=str)
def test_masked_element_has_zero_gradient(activation):
    x = torch.tensor([[0, nan, 1], [1, 2, 3]], requires_grad=True)
    mask = np.array([[1, 0, 1], [0, 0, 0]], bool)
    y = activation(x, where=mask)
    grad = torch.full_like(y, inf)
    jax_x = x.detach().numpy().astype("f4") + jax.numpy.zeros(())
    _, jax_vjp_function = jax.vjp(partial(activation, where=mask), jax_x)
    gradients = [
        torch.autograd.grad(y, x, grad)[0],
        activation.vjp(x.detach(), grad, where=mask),
        *jax_vjp_function(grad.numpy()),
    ]
    for gradient in gradients:
        assert_array_equal(np.asarray(gradient)[~mask], 0)


def test_ignored_rows_and_zero_weights_have_zero_gradient():
    x = torch.tensor([[nan, 1.0], [0.0, -inf], [0.0, 1.0]], requires_grad=True)
    loss = nl.cross_entropy(x, torch.tensor([-100, 0, 1]), weight=torch.tensor([1.0, 0.0]), reduction="none")
    assert torch.autograd.grad(loss, x, torch.tensor([inf, 1, inf]))[0].tolist() == [[0, 0]] * 3
    loss = nl.mse(x[2], torch.ones(2) * 3, weight=torch.tensor([0.0, 1.0]))
    assert torch.autograd.grad(loss, x, torch.tensor(inf))[0][2].tolist() == [0, -inf]
