"""Custom gated and row-wise formulas and vector parameters, against the same formulas in float64 PyTorch."""

import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from torch.autograd import gradcheck, gradgradcheck

import nonlin as nl
from nonlin import ops
from tests.published_formulas import PUBLISHED_ACTIVATIONS, PUBLISHED_FORMULAS, TORCH_OPS
from tests.support import sample_normal, seeds

for_each_formula = pytest.mark.parametrize("name", PUBLISHED_ACTIVATIONS)


def get_parameter_arrays(activation):
    return {name: np.array(value) for name, value in activation.parameters.items() if name not in ("axis", "keepdims")}


def make_operands(name, *shape):
    """Return random inputs followed by the default parameters, by name."""
    activation = PUBLISHED_ACTIVATIONS[name]
    inputs = {key: sample_normal(*shape, seed=index) for index, key in enumerate(activation.operation.data)}
    return inputs | get_parameter_arrays(activation)


def compute_reference(name, operands, grad):
    """Return PyTorch's value, and its gradient for each of `operands`."""
    tensors = [torch.tensor(value, dtype=torch.float64, requires_grad=True) for value in operands.values()]
    y = PUBLISHED_FORMULAS[name](TORCH_OPS, *tensors).reshape(grad.shape)
    return y.detach(), torch.autograd.grad(y, tensors, torch.tensor(grad, dtype=torch.float64))


def assert_close_in_max_norm(actual, expected, tolerance):
    scale = max(abs(expected).max().item(), 1)
    assert_allclose(actual, expected, rtol=0, atol=tolerance * scale)


def test_kind_is_inferred_from_formula():
    kinds = {
        name: activation.kind for name, activation in PUBLISHED_ACTIVATIONS.items() if activation.kind != "rowwise"
    }
    assert kinds == {"pade": "elementwise", "quantise": "elementwise", "squashed_gate": "gated"}


@for_each_formula
@pytest.mark.parametrize("shape", [(3, 7), (40, 200), (2, 300_000)], ids=str)
def test_values_and_gradients_match_pytorch(name, shape):
    activation = PUBLISHED_ACTIVATIONS[name]
    operands = make_operands(name, *shape)
    inputs = [operands[key] for key in activation.operation.data]
    parameters = get_parameter_arrays(activation)
    y = activation(*inputs, **parameters)
    grad = sample_normal(*y.shape, seed=9)
    expected_y, expected_gradients = compute_reference(name, operands, grad)
    assert_close_in_max_norm(y, expected_y, 1e-12)
    assert_close_in_max_norm(activation(*inputs), expected_y, 1e-12)  # with the defaults compiled in

    gradients = activation.vjp(*inputs, grad, wrt=tuple(operands), **parameters)
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        assert gradient.shape == expected_gradient.shape
        assert_close_in_max_norm(gradient, expected_gradient, 1e-9)


@pytest.mark.parametrize("name", ["softpick", "poly_norm", "pade", "squashed_gate"])
def test_forward_mode_and_second_derivatives_pass_gradcheck(name):
    tensors = [torch.tensor(value, requires_grad=True) for value in make_operands(name, 2, 3).values()]
    assert gradcheck(PUBLISHED_ACTIVATIONS[name], tensors, check_forward_ad=True)
    assert gradgradcheck(PUBLISHED_ACTIVATIONS[name], tensors)


@pytest.mark.parametrize("name", ["softpick", "poly_norm", "min_max", "soft_mean"])
@pytest.mark.parametrize("axis", [0, 1])
def test_jacobian_matches_pytorch(name, axis):
    x = sample_normal(4, 4)
    rows = torch.tensor(np.moveaxis(x, axis, -1))
    expected = torch.func.vmap(torch.func.jacrev(lambda row: PUBLISHED_FORMULAS[name](TORCH_OPS, row).squeeze()))(rows)
    assert_close_in_max_norm(PUBLISHED_ACTIVATIONS[name].jacobian(x, axis=axis), expected, 1e-12)


@given(st.sampled_from(["softpick", "poly_norm", "taylor_softmax", "min_max"]), seeds)
def test_masked_elements_are_excluded(name, seed):
    activation = PUBLISHED_ACTIVATIONS[name]
    x = sample_normal(9, seed=seed)
    grad = sample_normal(9, seed=seed + 1)
    mask = np.random.default_rng(seed).permutation(9) < 5
    x[~mask] = np.nan
    grad[~mask] = np.inf

    y = activation(x, where=mask)
    gradient = activation.vjp(x, grad, where=mask)
    assert not y[~mask].any()
    assert not gradient[~mask].any()
    expected_y, expected_gradients = compute_reference(name, {"x": x[mask]}, grad[mask])
    assert_close_in_max_norm(y[mask], expected_y, 1e-12)
    assert_close_in_max_norm(gradient[mask], expected_gradients[0], 1e-10)


def test_gradient_of_max_is_split_among_ties():
    peak_to_peak = nl.activation(lambda x: ops.max(x) - ops.min(x))
    assert_array_equal(peak_to_peak.jacobian([3.0, 1, 3, 0]), [0.5, 0, 0.5, -1])
    assert np.isnan(peak_to_peak([1, np.nan, 2]))


def test_vector_parameter_can_vary_by_channel():
    pade = PUBLISHED_ACTIVATIONS["pade"]
    x = sample_normal(5, 3)
    grad = sample_normal(5, 3, seed=1)
    coefficients = np.outer(pade.parameters["a"], [1, 2, 3])
    expected_y, (_, expected_gradient) = compute_reference("pade", {"x": x, "a": coefficients}, grad)
    assert_close_in_max_norm(pade(x, a=coefficients), expected_y, 1e-12)
    assert_close_in_max_norm(pade.vjp(x, grad, a=coefficients, wrt="a"), expected_gradient, 1e-12)
    with pytest.raises(ValueError, match="6 coefficients"):
        pade(x, a=[1, 2, 3])


def test_constant_branch_adds_no_nan_to_coefficient_gradients():
    @nl.activation
    def cubic(x, c=(1.0, 2.0, 3.0, 4.0)):
        return nl.relu(c[0] + c[1] * x + c[2] * x**2 + c[3] * x**3)

    x = np.float32([-1e12, -2, 1] * 40)
    grad = np.float32([np.inf, np.nan, 1] * 40)
    x_gradient, coefficient_gradient = cubic.vjp(x, grad, wrt=("x", "c"))
    assert_array_equal(x_gradient, [0, 0, 20] * 40)
    assert_array_equal(coefficient_gradient, [40] * 4)


def test_parameter_can_be_optional_or_named_bias():
    @nl.activation
    def capped(x, bias=0.0, cap=None):
        return ops.where(ops.is_given(cap), ops.minimum(x, cap), x) * 2 + bias

    assert capped(3.0, bias=1) == 7
    assert capped(3.0, cap=1) == 2
    with pytest.raises(TypeError, match="is_given"):
        nl.activation(lambda x, cap=None: x * cap)


@for_each_formula
def test_pickle_round_trip(name):
    activation = PUBLISHED_ACTIVATIONS[name]
    inputs = [sample_normal(2, 5, seed=index) for index in range(len(activation.operation.data))]
    restored = pickle.loads(pickle.dumps(activation))
    assert restored == activation
    assert restored.derivative_formula == activation.derivative_formula
    assert_array_equal(restored(*inputs), activation(*inputs))


def test_format_2_pickle_loads():
    path = Path(__file__).parents[1] / "stored" / "format_2.pickle"
    activations = pickle.loads(path.read_bytes())
    assert activations.keys() == PUBLISHED_ACTIVATIONS.keys()
    for name, activation in activations.items():
        operands = make_operands(name, 2, 5)
        y = activation(*operands.values())
        expected_y, _ = compute_reference(name, operands, y)
        assert_close_in_max_norm(y, expected_y, 1e-12)
